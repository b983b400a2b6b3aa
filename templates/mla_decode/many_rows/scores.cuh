// The first warpgroup of many_rows: Q K^T and the softmax. It follows that template's constants and Shared.
#pragma once

// Where a thread keeps, for its upper (h = 0) or lower row, the score of key 2 * (lane % 4) + 8 * (j / 2) + j % 2.
__device__ constexpr int score_index(int h, int j) { return j / 2 * 4 + 2 * h + j % 2; }

__device__ inline void mask(const Call& call, int length, int step, int row, float (&s)[32]) {
  const int begin = padding(call, length, step) - lane_index() % 4 * 2;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int end = begin + call.visible(length, row + 8 * h) - step * kKeys;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      if (const int key = j / 2 * 8 + j % 2; key < begin || key >= end) s[score_index(h, j)] = kMinusInfinity;
    }
  }
}

// The same from Shared::held_keys.
__device__ inline void mask_unheld(u64 held_keys, float (&s)[32]) {
  const u64 own = held_keys >> lane_index() % 4 * 2;
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    if (own >> (j / 2 * 8 + j % 2) & 1) continue;
    s[score_index(0, j)] = s[score_index(1, j)] = kMinusInfinity;
  }
}

// The running softmax of a thread's two rows. Either way of weighing turns a step's scores into P, in its last tile.
struct Softmax {
  float scales[2], sum[2];
  float top[2] = {kMinusInfinity, kMinusInfinity};
  bool has_tops = false;  // every row of this warp has seen a key, and top * scale is small enough to round

  // Against the tops so far. Gives false if its weights are then too large, and the step must be weighed again.
  // `meanwhile` runs near the end, where its latency is hidden.
  template <class Meanwhile>
  __device__ bool weigh_quickly(Shared& shared, int stage, const float (&s)[32], Meanwhile meanwhile) {
    const float bases[2] = {top[0] * scales[0], top[1] * scales[1]};
    const auto weight = [&](float score, int h) { return fast_exp2(score * scales[h] - bases[h]); };
    if (lane_index() % 4 == 0) shared.factors[stage][threadIdx.x / 4] = {1.f, 1.f};
    const float2 added = store_weights(shared, stage, s, weight, meanwhile);
    if (__any_sync(kAllLanes, fmaxf(added.x, added.y) > kLargestWeight)) return false;
    sum[0] += added.x, sum[1] += added.y;
    return true;
  }

  __device__ void weigh(Shared& shared, int stage, const float (&s)[32]) {
    float rescale[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float best = top[h];
#pragma unroll
      for (int j = 0; j < 16; j += 2) best = fmaxf(best, fmaxf(s[score_index(h, j)], s[score_index(h, j + 1)]));
      best = max_of_lanes<1, 4>(best);
      rescale[h] = top[h] == kMinusInfinity ? 1.f : softmax_weight(top[h], best, scales[h]);
      top[h] = best;
    }
    has_tops = __all_sync(kAllLanes, fmaxf(fabsf(top[0] * scales[0]), fabsf(top[1] * scales[1])) < kLargestRoundedTop);
    const auto weight = [&](float score, int h) { return softmax_weight(score, finite_top(top[h]), scales[h]); };
    if (lane_index() % 4 == 0) shared.factors[stage][threadIdx.x / 4] = {rescale[0], rescale[1]};
    const float2 added = store_weights(shared, stage, s, weight, [] {});
    sum[0] = sum[0] * rescale[0] + added.x, sum[1] = sum[1] * rescale[1] + added.y;
  }

 private:
  template <class Weight, class Meanwhile>
  static __device__ float2 store_weights(Shared& shared, int stage, const float (&s)[32], Weight weight,
                                         Meanwhile meanwhile) {
    const int row = threadIdx.x / 32 * 16 + lane_index() % 16;
    const u32 first_slice = shared.ring[stage][kValueTiles].address(row, lane_index() / 16);
    float added[2];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const auto pair = [&](int m) {
        const float low = weight(s[8 * k + 2 * m], m % 2), high = weight(s[8 * k + 2 * m + 1], m % 2);
        added[m % 2] = k + m / 2 ? added[m % 2] + (low + high) : low + high;
        return pack<kMath>(low, high);
      };
      if (k == 3) meanwhile();
      store_matrices(first_slice ^ 32 * k, {pair(0), pair(1), pair(2), pair(3)});
    }
    return {added[0], added[1]};
  }
};

// Takes Q out of a seam, and gives what each row's scores must be multiplied by.
__device__ inline float2 take_queries(Shared& shared, int stage, uint4 (&q)[kHeldSlices]) {
  const int first_row = threadIdx.x / 32 * 16, row = first_row + lane_index() % 16, half = lane_index() / 16;
  Step& seam = shared.ring[stage];
  float2 scales = {1.f, 1.f};
  if constexpr (kFp8 && kDtype == Dtype::bf16) {
#pragma unroll 1
    for (int turn = 0; turn < 4; ++turn) {
      const float own = prepare_query<false>(seam, first_row + 4 * turn + lane_index() / 8);
      const float scale = __shfl_sync(kAllLanes, own, lane_index() / 4 % 4 * 8);
      if (turn == half) scales.x = scale;
      if (turn == half + 2) scales.y = scale;
    }
    __syncwarp();
  }
#pragma unroll
  for (int k = kHeldSlices; k < kSlices; ++k) {
    shared.q_rest[k - kHeldSlices].vectors[half][row] = seam[k / 4].at(row, k % 4 * 2 + half);
  }
#pragma unroll
  for (int k = 0; k < kHeldSlices; ++k) q[k] = load_matrices(seam[k / 4].address(row, k % 4 * 2 + half));
  fence_async_proxy();
  sync_threads<kScoreBarrier, 128>();
  return scales;
}

// Starts Q K^T of the step at `at`. On the way it hands over the last step's P, if `previous` is given.
__device__ inline void start_scores(Shared& shared, const Call& call, Position at, bool has_landed, Barrier* previous,
                                    const uint4 (&q)[kHeldSlices], float (&s)[32]) {
  const u64 keys = describe(shared.ring[at.stage][0], 0, 0), q_rest = describe(shared.q_rest[0]);
  if (kScaledRows && previous) fence_async_proxy(), previous->arrive();
  if (!has_landed) {
    shared.filled[at.stage][0].wait(at.parity);
    if (!kFp8 && !uses_tma(call)) fence_async_proxy();  // all the parts land together then
  }
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (t % kPartTiles == 0) {
      if (t > 0) shared.filled[at.stage][t / kPartTiles].wait(at.parity);
      if (!kScaledRows && t == kPartTiles) fence_async_proxy();  // for P, here where it delays nothing
      wgmma_fence();
    }
#pragma unroll
    for (int k = 4 * t; k < 4 * t + 4; ++k) {
      const u64 slice = advance(keys, t * sizeof(Tile<kKeys>) + k % 4 * 32);
      if (k < kHeldSlices) wgmma(s, q[k], slice, k > 0);
      else wgmma(s, advance(q_rest, (k - kHeldSlices) * sizeof(Strip<kRows>)), slice);
    }
    if (!kScaledRows && t == kHandOver && previous) previous->arrive();
  }
  wgmma_commit();
}

__device__ inline void score(Shared& shared, const Schedule& schedule) {
  const Call& call = schedule.call;
  const int own_row = threadIdx.x / 32 * 16 + lane_index() / 4;
  Position at;
  float inverse[2] = {};
#pragma unroll 1
  for (int job = schedule.first_job();; ++job) {
    const bool more = job <= schedule.last_job();
    const int stated = more ? call.stated_length(schedule.sequence(job)) : 0;
    const float scale = call.score_scale();
    for (Barrier& part : shared.filled[at.stage]) part.wait(at.parity);
    if (lane_index() % 4 == 0) shared.factors[at.stage][threadIdx.x / 4] = {inverse[0], inverse[1]};
    if (!more) return shared.scored[at.stage].arrive();
    uint4 q[kHeldSlices];
    const float2 q_scales = take_queries(shared, at.stage, q);
    shared.scored[at.stage].arrive();

    const float empty_sum = call.empty_sum(stated);
    Softmax softmax = {{scale * q_scales.x, scale * q_scales.y}, {empty_sum, empty_sum}};
    const int length = kSparse ? stated : call.usable(stated), end = schedule.end_step(job, length);
    bool holds_weights = false, has_landed = false;
#pragma unroll 1
    for (int step = schedule.first_step(job); step < end; step += schedule.stride(), holds_weights = true) {
      Barrier* previous = holds_weights ? &shared.scored[at.stage] : nullptr;
      at.advance<kStages>();
      float s[32];
      start_scores(shared, call, at, has_landed, previous, q, s);
      wgmma_wait<0>();
      pin(s);
      sync_threads<kScoreBarrier, 128>();  // every warp has read the tile that P replaces
      const bool needs_mask = kSparse ? ~shared.held_keys[at.stage] != 0 : call.needs_mask(length, step);
      const auto look_ahead = [&, next = at]() mutable {
        next.advance<kStages>();
        has_landed = (kFp8 || uses_tma(call)) & shared.filled[next.stage][0].has_ended(next.parity);
      };
      if (softmax.has_tops && !needs_mask && softmax.weigh_quickly(shared, at.stage, s, look_ahead)) continue;
      if (kSparse && needs_mask) mask_unheld(shared.held_keys[at.stage], s);
      else if (needs_mask) mask(call, length, step, schedule.first_row(job) + own_row, s);
      softmax.weigh(shared, at.stage, s);
      has_landed = false;
    }
    fence_async_proxy();
    if (holds_weights) shared.scored[at.stage].arrive();
    at.advance<kStages>();

    const Destination to(schedule, job);
    const float whole_scale = call.score_scale();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = sum_of_lanes<1, 4>(softmax.sum[h]);
      // Q's scale is a power of two, so it is what the exponents differ by. That spares the loop two registers.
      const int q_scale = __float_as_int(1.f) + __float_as_int(softmax.scales[h]) - __float_as_int(whole_scale);
      inverse[h] = divide_or_zero(call.value_scale(), sum);
      if (lane_index() % 4 == 0)
        to.store(own_row + 8 * h, {softmax.top[h] * __int_as_float(q_scale), sum}, whole_scale);
    }
  }
}
