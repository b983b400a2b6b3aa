// The second kernel of layer/attend. It follows that template's constants.
//
// Algorithm  A cluster owns one head, and each of its blocks 64 latent channels. A block lists every part of every
//            sequence, and loads its W_UV, while attention still runs. Then it asks for all the parts at once, merges
//            them in shared memory, and multiplies. The cluster adds the products in rank order.
// Warps      In the merge, each has 8 channels, and its lanes are dealt out to the sequences. In the product, each has
//            16 of every 128 outputs.
//
// Memory idles meanwhile, but sending o_proj to L2 from here delays attention and the merge by as much as it saves.
#pragma once
#include "layer/fragments.cuh"
#include "qkv_a_gemm/epilogue.cuh"

constexpr int kSlices = 8, kProjectWarps = 8;
constexpr int kMostListed = kMostParts + 32;  // a boundary between two workers splits at most one sequence
constexpr int kOwnTiles = kValue / 16 / kProjectWarps, kSequenceTiles = cdiv(kTileM, 8);
constexpr int kMergeLanes = 32 / kTileM;

struct Projection {
  uint4 parts[kMostListed][8 + 1];  // both pitches spread a warp's reads over the banks
  uint4 merged[8 * kSequenceTiles][8 + 4];
  Tally tallies[kMostListed];
  const uint4* sources[kMostListed];
  Sharing sharings[32];
  SplitSum<kValue / 16, kSequenceTiles, 1, kSlices, kProjectWarps> sum;
};
static_assert(sizeof(Projection) == kProjectionBytes, "projection_bytes in the search space disagrees with this");
static_assert(32 % kTileM == 0 && kValue % 128 == 0, "each sequence has lanes of its own, and each warp whole tiles");

// Each warp's copy of the list of all parts: lane b knows where those of sequence b lie in it.
struct PartList {
  int first, count;

  // From the whole block. Attention has published its slots before it lets this kernel start.
  __device__ PartList(Projection& shared, const Call& call) {
    const int sequence = threadIdx.x;
    if (sequence < call.batch) {
      shared.sharings[sequence] = kBalanced ? Sharing{sequence, 0, 1} : dealt_sharing<kL2>(call, sequence);
    }
    if constexpr (kBalanced) {
      const Sharing begun = threadIdx.x < call.workers ? Scratch{call}.sharing(2 * threadIdx.x + 1) : Sharing{};
      __syncthreads();
      if (begun.parts > 1) shared.sharings[begun.job] = begun;
    }
    __syncthreads();
    count = lane_index() < call.batch ? shared.sharings[lane_index()].parts : 0;
    first = running_sum(count) - count;
  }

  __device__ int size() const { return __shfl_sync(kAllLanes, first + count, 31); }

  // Notes where this thread's part lies. Gives its tally's address, or none if it is a whole sequence's output.
  __device__ const Tally* locate(Projection& shared, const Call& call, int head, int slice) const {
    const int entry = threadIdx.x;
    int sequence = 0;
#pragma unroll
    for (int step = 16; step; step /= 2) {
      sequence += __shfl_sync(kAllLanes, first, sequence + step) <= entry ? step : 0;
    }
    const int part = entry - __shfl_sync(kAllLanes, first, sequence);
    if (entry >= size()) return nullptr;
    const Sharing sharing = shared.sharings[sequence];
    const bool is_whole = sharing.parts == 1;
    const uint4* row = is_whole ? call.out_row(sequence, head) : Scratch{call}.output(sharing.slot(part), head);
    shared.sources[entry] = row + 8 * slice;
    return is_whole ? nullptr : Scratch{call}.tallies(head) + sharing.slot(part);
  }
};

__device__ inline void merge_listed(Projection& shared, const PartList& list, int warp, float scale) {
  const int sequence = lane_index() / kMergeLanes, own = lane_index() % kMergeLanes;
  const int first = __shfl_sync(kAllLanes, list.first, sequence);
  const int end = first + __shfl_sync(kAllLanes, list.count, sequence);
  float top = kMinusInfinity, sum = 0.f;
#pragma unroll 2
  for (int entry = first + own; entry < end; entry += kMergeLanes) top = fmaxf(top, shared.tallies[entry].top);
  top = finite_top(max_of_lanes<1, kMergeLanes>(top));
  float2 merged[4] = {};
#pragma unroll 2
  for (int entry = first + own; entry < end; entry += kMergeLanes) {
    const Tally tally = shared.tallies[entry];
    const Words<4> part = __builtin_bit_cast(Words<4>, shared.parts[entry][warp]);
    const float weight = softmax_weight(tally.top, top, scale) * tally.sum;
    sum += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = unpack<kDtype>(part.at[i]);
      merged[i].x += weight * values.x, merged[i].y += weight * values.y;
    }
  }
  const float inverse = divide_or_zero(1.f, sum_of_lanes<1, kMergeLanes>(sum));
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 total = {sum_of_lanes<1, kMergeLanes>(merged[i].x), sum_of_lanes<1, kMergeLanes>(merged[i].y)};
    words[i] = pack<kDtype>(total.x * inverse, total.y * inverse);
  }
  if (own == 0) shared.merged[sequence][warp] = {words[0], words[1], words[2], words[3]};
}

// One head's part of the output, whose rows are the packed tokens.
struct HeadOutput {
  u32* words;
  int stride;
  int token;  // of the lane's sequence, or -1

  __device__ void store(int tile, int sequence_tile, float4 sums) const {
    const int row = __shfl_sync(kAllLanes, token, 8 * sequence_tile + lane_index() / 4);
    const uint2 pairs = by_token<kDtype>(sums);
    u32* to = words + row * stride + 8 * tile + lane_index() % 4;
    if (row >= 0) to[0] = pairs.x, to[4] = pairs.y;
  }
};

// The grid is (kSlices, heads). Its registers leave room for it to wait beside a block of the first kernel.
extern "C" __global__ void __launch_bounds__(32 * kProjectWarps, 4) __cluster_dims__(kSlices)
project(DECODE_PARAMETERS, const Element* w_uv, i64 w_uv_stride, const int* cu_seqlens, u32* result, int tokens) {
  Projection& shared = dynamic_shared<Projection>();
  const Call call = DECODE_CALL;
  const int warp = warp_index(), lane = lane_index(), slice = blockIdx.x, head = blockIdx.y;
  let_next_kernel_start();
  const PartList list(shared, call);
  const int sequence = min(lane, call.batch - 1);
  const int first = read<kL2>(cu_seqlens + sequence), end = read<kL2>(cu_seqlens + sequence + 1);
  const int stated_length = read<kL2>(call.lengths + sequence);
  const float scale = call.score_scale<kL2>();
  Words<4> weights[2 * kOwnTiles][2];  // of each 32 channels, a lane has the 8 from 8 * (lane % 4) on
  w_uv += head * w_uv_stride + (16 * warp + lane / 4) * 8 * kRowVectors + 64 * slice + lane % 4 * 8;
#pragma unroll
  for (int r = 0; r < 2 * kOwnTiles; ++r) {
    const Element* row = w_uv + (r / 2 * 16 * kProjectWarps + r % 2 * 8) * 8 * kRowVectors;
    for (int step = 0; step < 2; ++step) weights[r][step].load(reinterpret_cast<const char*>(row + 32 * step));
  }
  const Tally* tally = list.locate(shared, call, head, slice);
  const int listed = list.size(), newest = held(lane < call.batch && end > first && end <= tokens ? end - 1 : -1);
  // After a broken promise, a row that looks like padding may be a token.
  const u32 padding = held(__any_sync(kAllLanes, stated_length > call.kv_len) ? kNaNBits : 0);
  const HeadOutput output = {held(result + head * kValue / 2), int(call.heads * kValue / 2), newest};
  shared.sum.open();
  __syncthreads();

  wait_for_previous_kernel();
#pragma unroll 2
  for (int entry = threadIdx.x / 8; entry < listed; entry += 4 * kProjectWarps) {
    gather_async(shared_address(&shared.parts[entry][lane % 8]), shared.sources[entry] + lane % 8, true);
  }
  commit_copies();
  const Tally own = tally ? __builtin_bit_cast(Tally, Words<2>::load_in_order(tally)) : Tally{0.f, 1.f};
#pragma unroll 1
  for (int token = slice; token < tokens; token += kSlices) {
    const bool is_padding = !__any_sync(kAllLanes, newest == token);
    if (is_padding && threadIdx.x < kValue / 2) output.words[token * output.stride + threadIdx.x] = padding;
  }
  if (threadIdx.x < listed) shared.tallies[threadIdx.x] = own;
  wait_for_copies<0>();
  __syncthreads();
  merge_listed(shared, list, warp, scale);
  __syncthreads();

  shared.sum.begin();
#pragma unroll
  for (int t = 0; t < kSequenceTiles; ++t) {
#pragma unroll
    for (int r = 0; r < kOwnTiles; ++r) {
      float4 steps[2] = {};
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint4 b = shared.merged[8 * t + lane / 4][4 * step + lane % 4];
        const u32 *upper = weights[2 * r][step].at, *lower = weights[2 * r + 1][step].at;
        mma<kDtype>(steps[step], {upper[0], lower[0], upper[1], lower[1]}, b.x, b.y);
        mma<kDtype>(steps[step], {upper[2], lower[2], upper[3], lower[3]}, b.z, b.w);
      }
      shared.sum.send(r * kProjectWarps + warp, t, 0, steps[0] + steps[1]);
    }
  }
  shared.sum.finish(warp, output);
}
