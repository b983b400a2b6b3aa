// One job of gather.cu.j2, from its list to its output. It follows queries.cuh.
#pragma once
#include "sparse_gqa/gather/layout.cuh"
#include "sparse_gqa/gather/loads.cuh"
#include "sparse_gqa/gather/merge.cuh"

// The heads' scores for the warp's 16 keys, as two fragments. Padding gets minus infinity.
__device__ inline void score(const CacheRows& keys, const uint4 (&q)[kQueryParts][kSlices], u32 marks, float4 (&s)[2]) {
  float4 sums[2][2] = {};  // two chains of products for each fragment
#pragma unroll
  for (int i = 0; i < kRowVectors / 2 && marks; ++i) {
    const uint4 m = load_matrices(keys.address(threadIdx.x / 32 * 16 + threadIdx.x % 16, 2 * i + lane_index() / 16));
    const u32 words[2][2] = {{m.x, m.z}, {m.y, m.w}};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      if constexpr (!kCodes) mma<kMath>(sums[n][i % 2], q[0][i], words[n][0], words[n][1]);
#pragma unroll
      for (int j = 0; kCodes && j < 2; ++j) {
        const u32 evens = even_codes(words[n][j]), odds = odd_codes(words[n][j]);
        for (int part = 0; part < kQueryParts; ++part) mma<kMath>(sums[n][part], q[part][2 * i + j], evens, odds);
      }
    }
  }
  marks >>= threadIdx.x % 4 * 2;
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const auto kept = [&](float sum, int key) { return marks >> (8 * n + key) & 1 ? sum : kMinusInfinity; };
    const float4 a = sums[n][0], b = sums[n][1];
    s[n] = {kept(a.x + b.x, 0), kept(a.y + b.y, 1), kept(a.z + b.z, 0), kept(a.w + b.w, 1)};
  }
}

// Turns the warp's scores into weights in shared memory, once every warp has put its tops there.
__device__ inline void weigh(Shared& shared, const float4 (&s)[2], float2 units, Tally (&tallies)[2],
                             float4 (&o)[kWarpSlices][2]) {
  float rescales[2];
  u32 pairs[2][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Tally& tally = tallies[half];
    const float unit = half ? units.y : units.x, old = tally.top;
    for (float of_warp : shared.tops[lane_index() / 4 + 8 * half]) tally.top = fmaxf(tally.top, of_warp);
    const auto weight = [&](float score) { return softmax_weight(score, finite_top(tally.top), unit); };
    tally.sum *= rescales[half] = weight(old);
    for (int n = 0; n < 2; ++n) {
      const float first = weight(half ? s[n].z : s[n].x), second = weight(half ? s[n].w : s[n].y);
      tally.sum += first + second;
      pairs[n][half] = pack<kMath>(first, second);
    }
  }
  shared.weights[threadIdx.x / 32][lane_index()] = {pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]};
  for (auto& fragments : o) {
    for (float4& f : fragments) f = {f.x * rescales[0], f.y * rescales[0], f.z * rescales[1], f.w * rescales[1]};
  }
}

// Adds all the step's values to the warp's channels, 32 keys at a time.
__device__ inline void accumulate(Shared& shared, const CacheRows& values, float4 (&o)[kWarpSlices][2]) {
  constexpr int kVectors = kRowVectors / kWarps;
#pragma unroll
  for (int turn = 0; turn < kWarps / 2; ++turn) {
    const uint4 weights[2] = {shared.weights[2 * turn][lane_index()], shared.weights[2 * turn + 1][lane_index()]};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const u32 first = values.address(lane_index(), threadIdx.x / 32 * kVectors + i);
      const uint4 m = load_matrices_transposed(first + 32 * turn * sizeof(values.vectors[0]));
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const u32 upper = j ? m.z : m.x, lower = j ? m.w : m.y;
        if constexpr (kCodes) {
          mma<kMath>(o[i][0], weights[j], even_codes(upper), even_codes(lower));
          mma<kMath>(o[i][1], weights[j], odd_codes(upper), odd_codes(lower));
        } else {
          mma<kMath>(o[i / 2][i % 2], weights[j], upper, lower);
        }
      }
    }
  }
}

// From the whole cluster.
__device__ inline void attend_to_list(Shared& shared, const Call& call, const Job& job) {
  const int steps = cdiv(cdiv(call.k, kKeys) - block_rank(), kSplits), upper_head = lane_index() / 4;
  Loader loader(call, job, steps);
  const Queries<kHeads, kThreads> queries(call, job.first.pair.kv_head, job.heads, [&](int i) { return job.row(i); });
  const float4 scales = value_scales(call, job.first.pair.kv_head, threadIdx.x % kQuads);
  loader.begin(shared);
  queries.stage<kQueryParts>(call, shared.queries(), shared.sizes);
  __syncthreads();
  uint4 q[kQueryParts][kSlices];
#pragma unroll
  for (int i = 0; i < kQueryParts * kSlices; ++i) {
    Tile<kHeads>& tile = shared.queries()[i / kSlices][i % kSlices / 4];
    q[i / kSlices][i % kSlices] = load_matrices(tile.address(threadIdx.x % 16, i % 4 * 2 + lane_index() / 16));
  }
  const float2 units = {shared.sizes[upper_head].unit, shared.sizes[upper_head + 8].unit};

  Tally tallies[2] = {{kMinusInfinity}, {kMinusInfinity}};
  float4 o[kWarpSlices][2] = {};
  int stage = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Stage& used = shared.ring[stage];
    stage = stage == kStages - 1 ? 0 : stage + 1;
    const u32 marks = loader.land();
    float4 s[2];
    score(shared.ring[stage].keys, q, marks, s);
    const float upper = max_of_lanes<1, 4>(fmaxf(fmaxf(s[0].x, s[0].y), fmaxf(s[1].x, s[1].y)));
    const float lower = max_of_lanes<1, 4>(fmaxf(fmaxf(s[0].z, s[0].w), fmaxf(s[1].z, s[1].w)));
    if (const int half = threadIdx.x % 4; half < 2) {
      shared.tops[upper_head + 8 * half][threadIdx.x / 32] = half ? lower : upper;
    }
    const bool has_keys = __syncthreads_or(marks);
    loader.refill(used);
    if (!has_keys) continue;
    weigh(shared, s, units, tallies, o);
    __syncthreads();
    accumulate(shared, shared.ring[stage].values, o);
  }
  send_parts(shared, job, o, tallies);
  merge_parts(shared, call, job, scales);
}
