// The first half of layer/queries: the norm and q_b_proj. It follows that template's constants and Shared.
#pragma once

// A lane's part of q_b_proj. No earlier kernel writes it.
struct Weights {
  Words<2 * kWeightBytes> rows[2 * kRowTiles][kSteps];
  float scales[kRowTiles];

  __device__ Weights(const Call& call, int first_row, int warp) {
    const i64 corner = (first_row + lane_index() / 4) * call.weight_stride + warp * kBlock + lane_index() % 4 * 8;
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        rows[r][step].load(call.weight + (corner + 8 * r * call.weight_stride + 32 * step) * kWeightBytes);
      }
    }
#pragma unroll
    for (int r = 0; r < kRowTiles && kWeightBytes == 1; ++r) {
      const float* scale = call.weight_scale + (first_row + 16 * r) / kBlock * call.scale_stride + warp;
      scales[r] = __uint_as_float(load_word(scale, true));
    }
  }

  // The first or the second four of a lane's 8 columns.
  __device__ uint4 operand(int row_tile, int step, int half) const {
    const u32 *upper = rows[2 * row_tile][step].at, *lower = rows[2 * row_tile + 1][step].at;
    const int left = kWeightBytes * half, right = left + kWeightBytes - 1;
    if constexpr (kWeightBytes == 2) return {upper[left], lower[left], upper[right], lower[right]};
    const uint4 pairs = widen(upper[left], lower[left]);
    return {pairs.x, pairs.z, pairs.y, pairs.w};
  }
};

__device__ inline void copy_constants(Shared& shared, const Call& call, int warp) {
  const int lane = lane_index();
  copy_async(shared_address(&shared.norm[warp][lane]), call.q_norm + warp * kBlock + 4 * lane, call.q_norm, true);
  copy_async(shared_address(shared.frequencies + 4 * lane), call.frequencies + 4 * lane, threadIdx.x < kRope / 4, true);
}

__device__ inline uint4& token_vector(Shared& shared, int warp, int token, int vector) {
  return shared.tokens[warp][token][vector ^ token % 2 * 4];
}

// Tokens past the last keep old bytes. They reach only sums that are never stored.
__device__ inline void copy_tokens(Shared& shared, const Call& call, int warp) {
  const int vector = lane_index() % 16;
#pragma unroll
  for (int first = 0; first < kTileM; first += 2) {
    const int token = first + lane_index() / 16;
    const Element* from = call.x + token * call.x_stride + warp * kBlock + 8 * vector;
    copy_async(shared_address(&token_vector(shared, warp, token, vector)), from, token < call.tokens, true);
  }
}

// A lane's columns of its token, as runs of four.
struct Columns {
  uint2 fours[2 * kSteps];

  __device__ Columns(Shared& shared, int warp, int token) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 vector = token_vector(shared, warp, token, 4 * step + lane_index() % 4);
      fours[2 * step] = {vector.x, vector.y}, fours[2 * step + 1] = {vector.z, vector.w};
    }
  }

  __device__ float squares() const {
    float2 sums = {};
#pragma unroll
    for (const uint2 four : fours) {
      const float2 low = unpack<kDtype>(four.x), high = unpack<kDtype>(four.y);
      sums = {fmaf(low.x, low.x, fmaf(low.y, low.y, sums.x)), fmaf(high.x, high.x, fmaf(high.y, high.y, sums.y))};
    }
    return sums.x + sums.y;
  }

  __device__ void scale(float factor, const float4 (&norm)[kBlock / 4]) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float4 by = norm[i / 2 * 8 + lane_index() % 4 * 2 + i % 2];
      const float2 low = unpack<kDtype>(fours[i].x), high = unpack<kDtype>(fours[i].y);
      fours[i] = {pack<kDtype>(low.x * factor * by.x, low.y * factor * by.y),
                  pack<kDtype>(high.x * factor * by.z, high.y * factor * by.w)};
    }
  }

  // Leaves the e4m3 values, as fp16. Gives the scales of the two tokens in this lane's sums.
  __device__ float2 quantize(bool ue8m0) {
    u32 codes[2 * kSteps];
    const float scale = quantize_block<kDtype>(fours, codes, ue8m0);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) fours[i] = widen(codes[i]);
    const int holder = lane_index() % 4 * 8;
    return {__shfl_sync(kAllLanes, scale, holder), __shfl_sync(kAllLanes, scale, holder + 4)};
  }
};

// From the whole block.
__device__ inline void add_squares(Shared& shared, int warp) {
#pragma unroll
  for (int first = 0; first < kTileM; first += 8) {
    const int token = first + lane_index() / 4;
    const float sum = sum_of_lanes<1, 4>(Columns(shared, warp, token).squares());
    if (lane_index() % 4 == 0) shared.squares[warp][token] = sum;
  }
  __syncthreads();
}

// Where a warp leaves one fragment of its sums.
__device__ inline float4& share(Shared& shared, int warp, int token_tile, int row_tile) {
  return reinterpret_cast<float4*>(shared.tokens[warp][8 * token_tile])[32 * row_tile + lane_index()];
}

__device__ inline void multiply(Shared& shared, const Call& call, const Weights& weights, int warp, int token_tile) {
  constexpr Dtype kMath = kWeightBytes == 1 ? Dtype::fp16 : kDtype;
  const int token = 8 * token_tile + lane_index() / 4;
  Columns columns(shared, warp, token);
  if (call.q_norm) {
    float squares = 0.f;
#pragma unroll
    for (const auto& of_warp : shared.squares) squares += of_warp[token];
    columns.scale(rsqrtf(squares * (1.f / (kWarps * kBlock)) + call.eps), shared.norm[warp]);
  }
  const float2 token_scales = kWeightBytes == 1 ? columns.quantize(call.ue8m0) : float2{};
  __syncwarp();
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    float4 chains[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      mma<kMath>(chains[i % 2], weights.operand(r, i / 2, i % 2), columns.fours[i].x, columns.fours[i].y);
    }
    const float4 block = chains[0] + chains[1];
    float4 sums = kWeightBytes == 1 ? float4{} : block;
    if constexpr (kWeightBytes == 1) promote(sums, block, token_scales, weights.scales[r]);
    share(shared, warp, token_tile, r) = sums;
  }
}

// Adds the warps' sums in order, and gives them to every block of the cluster.
__device__ inline void send_sums(Shared& shared, int warp, int rank) {
#pragma unroll 1
  for (int fragment = warp; fragment < kTokenTiles * kRowTiles; fragment += kWarps) {
    const int t = fragment / kRowTiles, r = fragment % kRowTiles;
    float4 total = share(shared, 0, t, r);
#pragma unroll
    for (int from = 1; from < kWarps; ++from) total = total + share(shared, from, t, r);
    const uint2 matrices = by_token<kDtype>(total);
    const u32* to = &shared.head[t][2 * (rank * kRowTiles + r)][lane_index()];
#pragma unroll
    for (int block = 0; block < kSplit; ++block) {
      const u32 address = address_in_block(to, block), gathered = address_in_block(&shared.gathered, block);
      send(address, matrices.x, gathered);
      send(address + sizeof(shared.head[0][0]), matrices.y, gathered);
    }
  }
}
