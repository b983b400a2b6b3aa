// The first warpgroup of few_rows: Q, the scores and the softmax. It follows that template's constants and Shared.
#pragma once

// Rows past the end repeat the last one.
__device__ inline void start_queries(Shared& shared, const Call& call, int sequence, int first_row) {
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kRows; row += 16) {
    const int source = min(first_row + row, call.rows - 1);
    copy_row(shared.q, row, call.latent_row(sequence, source), call.rope_row(sequence, source), true);
  }
  commit_copies();
}

__device__ inline void finish_queries(Shared& shared) {
  wait_for_copies<0>();
  if constexpr (kFp8) {
    __syncwarp();
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < kRows; row += 16) {
      const float scale = prepare_query<true>(shared.q, row);
      if (threadIdx.x % 8 == 0) shared.q_scales[row] = scale;
    }
  }
  fence_async_proxy();
  sync_threads<kScoreBarrier, 128>();
}

#include "mla_decode/own_rows.cuh"

// One segment's running softmax.
struct Softmax {
  float top[kOwnRows], sum[kOwnRows];

  __device__ explicit Softmax(float empty_sum) {
    for (int r = 0; r < kOwnRows; ++r) top[r] = kMinusInfinity, sum[r] = empty_sum;
  }

  // Turns a step's scores into its P and its rescales.
  __device__ void weigh(Shared& shared, int stage, int warp, float (&s)[kRows / 2], float scale) {
    float best[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      for (int j = first_sum(r); kFp8 && j <= first_sum(r) + 2; j += 2) s[j] *= shared.q_scales[block_row(r)];
      best[r] = max_of_lanes<4, 32>(fmaxf(s[first_sum(r)], s[first_sum(r) + 2]));
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      if (lane_index() < 4) (&shared.maxima[stage][block_row(r)].x)[warp] = best[r];
    }
    sync_threads<kScoreBarrier, 128>();
    float rescale[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float4 warps = shared.maxima[stage][block_row(r)];
      const float most = fmaxf(top[r], fmaxf(fmaxf(warps.x, warps.y), fmaxf(warps.z, warps.w)));
      rescale[r] = top[r] == kMinusInfinity ? 1.f : softmax_weight(top[r], most, scale);
      top[r] = most;
      for (int j = first_sum(r); j <= first_sum(r) + 2; j += 2) s[j] = softmax_weight(s[j], finite_top(most), scale);
      sum[r] = sum[r] * rescale[r] + (s[first_sum(r)] + s[first_sum(r) + 2]);
    }
    const u32 rows = shared.p[stage].address(lane_index() % 8, 2 * warp + lane_index() / 8 % 2);
#pragma unroll
    for (int r = 0; r < kOwnRows; r += 2) {
      const float* weights = &s[first_sum(r)];
      store_two_transposed(rows + 4 * r * 128, pack<kMath>(weights[0], weights[1]),
                           pack<kMath>(weights[2], weights[3]));
      if (threadIdx.x < 4)
        reinterpret_cast<float2&>(shared.rescales[stage][block_row(r)]) = {rescale[r], rescale[r + 1]};
    }
    fence_async_proxy();
    shared.scored[stage].arrive();
  }

  // Gives row threadIdx.x's tally, in the first kRows threads.
  __device__ Tally finish(Shared& shared, int warp) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) sum[r] = sum_of_lanes<4, 32>(sum[r]);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      if (lane_index() < 4) (&shared.sums[block_row(r)].x)[warp] = sum[r];
      if (threadIdx.x < 4) shared.tallies[block_row(r)].top = top[r];
    }
    sync_threads<kScoreBarrier, 128>();
    if (threadIdx.x >= kRows) return {};
    const float4 warps = shared.sums[threadIdx.x];
    shared.tallies[threadIdx.x].sum = warps.x + warps.y + warps.z + warps.w;
    return shared.tallies[threadIdx.x];
  }
};

__device__ inline void mask(const Call& call, int length, int step, int first_row, int warp, float (&s)[kRows / 2]) {
  const int key = step * kKeys + 16 * warp + lane_index() / 4;
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const int visible = warp < kKeySlices ? call.visible(length, first_row + block_row(r)) : 0;
    if (key >= visible) s[first_sum(r)] = kMinusInfinity;
    if (key + 8 >= visible) s[first_sum(r) + 2] = kMinusInfinity;
  }
}

// The two warpgroups meet as a segment ends, so neither gets more than one ahead.
__device__ inline void meet_at_end(Shared& shared, const Schedule& schedule, int job) {
  shared.summed.arrive();
  shared.summed.wait(job - schedule.first_job() & 1);
}

__device__ inline void score(Shared& shared, const Schedule& schedule, int warp) {
  const Call& call = schedule.call;
  Position at;
  int job = schedule.first_job();
  do {
    const int sequence = schedule.sequence(job), first_row = schedule.first_row(job);
    start_queries(shared, call, sequence, first_row);
    const int stated = call.stated_length(sequence), length = kSparse ? stated : call.usable(stated);
    const int end = schedule.end_step(job, length);
    const float scale = call.score_scale(), value_scale = call.value_scale();
    const Destination to(schedule, job);
    finish_queries(shared);
    if (kEarlyMerge && job == schedule.last_job()) let_next_kernel_start();
    Softmax softmax(call.empty_sum(stated));
#pragma unroll 1
    for (int step = schedule.first_step(job); step < end; step += schedule.stride(), at.advance<kStages>()) {
      float s[kRows / 2];
      const int key = step * kKeys + 16 * warp + lane_index() / 4;
      const int2 entries = kSparse ? int2{call.page(sequence, key), call.page(sequence, key + 8)} : int2{};
      start_scores(shared, at, warp, s);
      if (!kEarlyMerge && job == schedule.last_job() && step + schedule.stride() >= end) let_next_kernel_start();
      wgmma_wait<0>();
      pin(s);
      if constexpr (kSparse) {
        const bool held[2] = {call.holds(entries.x, key, length), call.holds(entries.y, key + 8, length)};
#pragma unroll
        for (int j = 0; j < kRows / 2; ++j) s[j] = held[j / 2 % 2] && warp < kKeySlices ? s[j] : kMinusInfinity;
      } else if (call.needs_mask(length, step)) {
        mask(call, length, step, first_row, warp, s);
      } else if (warp >= kKeySlices) {
        for (float& value : s) value = kMinusInfinity;
      }
      softmax.weigh(shared, at.stage, warp, s, scale);
    }
    if (const Tally tally = softmax.finish(shared, warp); threadIdx.x < kRows) {
      shared.inverse_sums[job & 1][threadIdx.x] = divide_or_zero(value_scale, tally.sum);
      if (kMerge != kCluster) to.store(threadIdx.x, tally, scale);
    }
    meet_at_end(shared, schedule, job);
  } while (schedule.move_on(job));
  if (kMerge == kCluster) sync_cluster();  // publishes the tallies
}
