// One job of gather.cu.j2, from its list to its output. It follows queries.cuh.
#pragma once
#include "sparse_gqa/gather/layout.cuh"
#include "sparse_gqa/gather/loads.cuh"
#include "sparse_gqa/gather/merge.cuh"
#include "sparse_gqa/gather/scores.cuh"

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
  queries.stage<Format::digits>(call, shared.queries(), shared.sizes);
  __syncthreads();
  uint4 q[kQuerySets][kDepths];
#pragma unroll
  for (int i = 0; i < kQuerySets * kDepths; ++i) {
    const int set = i / kDepths, depth = i % kDepths;
    Tile<kHeads>& tile = shared.queries()[set][depth / 4];
    q[set][depth] = load_matrices(tile.address(threadIdx.x % 16, depth % 4 * 2 + lane_index() / 16));
  }
  const Size sizes[2] = {shared.sizes[upper_head], shared.sizes[upper_head + 8]};
  const float2 units = {sizes[0].unit, sizes[1].unit};
  const bool is_any_too_large = kCodes && __any_sync(kAllLanes, sizes[0].is_too_large || sizes[1].is_too_large);

  const float empty_sum = poison_if_over(loader.stated_length, call.capacity, call.too_long);
  Tally tallies[2] = {{kMinusInfinity, empty_sum}, {kMinusInfinity, empty_sum}};
  float4 o[kWarpSlices][2] = {};
  int stage = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Stage& used = shared.ring[stage];
    stage = stage == kStages - 1 ? 0 : stage + 1;
    const u32 marks = loader.land();
    float4 s[2] = {};
    if (marks) score(shared.ring[stage].keys, q, s);
    if (is_any_too_large && marks) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int head = min(upper_head + 8 * half, job.heads - 1);
        if (shared.sizes[head].is_too_large) score_slowly(call, job.row(head), shared.ring[stage].keys, half, s);
      }
    }
    mask_padding(marks, s);
    const float upper = max_of_lanes<1, 4>(fmaxf(fmaxf(s[0].x, s[0].y), fmaxf(s[1].x, s[1].y)));
    const float lower = max_of_lanes<1, 4>(fmaxf(fmaxf(s[0].z, s[0].w), fmaxf(s[1].z, s[1].w)));
    if (const int half = threadIdx.x % 4; half < 2) {
      shared.tops[upper_head + 8 * half][threadIdx.x / 32] = half ? lower : upper;
    }
    __syncthreads();
    loader.refill(used);
    weigh(shared, s, units, tallies, o);
    if (__syncthreads_or(marks)) accumulate(shared, shared.ring[stage].values, o);
  }
  send_parts(shared, job, o, tallies);
  merge_parts(shared, call, job, scales);
}
