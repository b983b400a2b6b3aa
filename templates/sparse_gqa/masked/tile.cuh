// One block of `multiply`. It follows queries.cuh and the two products.
#pragma once
#include "sparse_gqa/masked/loads.cuh"

constexpr int kKeyRing = 0, kValueRing = 1;

// A pair's rows are its tokens' heads in turn. Those past the end stand for the last one.
struct RowTile {
  Pair pair;
  u32 first;

  __device__ int count(const Call& call) const { return min(call.q_len * call.group - first, kTileRows); }
  __device__ Row row(const Call& call, int i) const {
    const auto [token, member] = divide(first + min(i, count(call) - 1), call.group, call.per_member);
    return {pair, token, member};
  }
  __device__ u32 token(const Call& call, int i) const { return pair.sequence * call.q_len + row(call, i).token; }
};

// Of a thread's two rows, which are 8 apart.
struct Softmax {
  Tally tallies[2] = {{kMinusInfinity}, {kMinusInfinity}};
  float units[2];

  // Turns scores into the operand of the next product. `masks` have a bit for each of the thread's 16 keys.
  __device__ void weigh(float (&s)[32], const u32 (&masks)[2], uint4 (&weights)[4], float (&o)[kWidth / 2]) {
    float rescales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = [&](int j) -> float& { return s[j / 2 * 4 + 2 * half + j % 2]; };
      Tally& tally = tallies[half];
      float top = tally.top;
#pragma unroll
      for (int j = 0; j < 16; ++j) top = fmaxf(top, score(j) = masks[half] >> j & 1 ? score(j) : kMinusInfinity);
      top = max_of_lanes<1, 4>(top);
      tally.sum *= rescales[half] = top == tally.top ? 1.f : softmax_weight(tally.top, top, units[half]);
      tally.top = top;
#pragma unroll
      for (int j = 0; j < 16; ++j) tally.sum += score(j) = softmax_weight(score(j), finite_top(top), units[half]);
    }
    round_weights<kMath>(s, weights);
    if (__any_sync(kAllLanes, rescales[0] != 1.f || rescales[1] != 1.f)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) o[i] *= rescales[i / 2 % 2];
    }
  }
};

// A 16-bit value that no list names may be NaN, and a weight of zero does not keep it out. Such tokens are left.
__device__ inline void store_rows(const Call& call, RowTile tile, int upper_row, const Softmax& softmax,
                                  const float (&o)[kWidth / 2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = upper_row + 8 * half;
    const bool inside = i < tile.count(call);
    const Tally whole = {softmax.tallies[half].top, sum_of_lanes<1, 4>(softmax.tallies[half].sum)};
    const float inverse = divide_or_zero(1.f, whole.sum);
    Element* row = held(call.out_row(tile.row(call, i)));
    float zero_if_finite = 0.f;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float* own = o + 8 * slice + 2 * half;
      const int quad = 4 * slice + threadIdx.x % 4;
      store_quad(row, quad, quad_of({own[0], own[1]}, {own[4], own[5]}), inverse,
                 value_scales(call, tile.pair.kv_head, quad), inside);
      for (int j = 0; j < 4; ++j) zero_if_finite = fmaf(own[j / 2 * 4 + j % 2], 0.f, zero_if_finite);
    }
    if (inside && threadIdx.x % 4 == 0) call.lse_of(tile.row(call, i)) = whole.lse(softmax.units[half]);
    if (!kCodes && inside && zero_if_finite != 0.f) call.left[tile.token(call, i)] = 1;
  }
}

// From one of the first two warpgroups.
__device__ inline void multiply_rows(TileShared& shared, const Call& call, RowTile tile, int group, u32 steps) {
  const int upper_row = threadIdx.x / 32 * 16 + lane_index() / 4;
  const u64 queries = describe(shared.q[0], 64 * group, 0);
  Softmax softmax;
  u32 mask_places[2], masks[2];
  for (int half = 0; half < 2; ++half) {
    softmax.units[half] = shared.sizes[upper_row + 8 * half].unit;
    mask_places[half] = held(4 * tile.token(call, upper_row + 8 * half) * call.words + threadIdx.x % 4);
  }
  float s[32], o[kWidth / 2] = {};
  uint4 weights[4];

  const auto load_masks = [&](u32 step) {
    const volatile Element* quarters = reinterpret_cast<const Element*>(call.masks) + 4 * step;
    for (int half = 0; half < 2; ++half) masks[half] = quarters[mask_places[half]];
  };
  const auto wait_for = [&](int ring, u32 step) { shared.rings[ring].filled[step % 2].wait(step / 2 % 2); };
  const auto release = [&](int ring, u32 step) { shared.rings[ring].drained[step % 2].arrive(); };
  const auto start_scores = [&](u32 step) {
    const u64 keys = describe(shared.steps[kKeyRing][step % 2][0], 0, 0);
    wait_for(kKeyRing, step);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      score_product(s, advance(queries, i / 4 * sizeof(shared.q[0]) + i % 4 * 32),
                    advance(keys, i / 4 * sizeof(Tile<kStepKeys>) + i % 4 * 32), i > 0);
    }
    wgmma_commit();
    pass_turn(group);
  };
  const auto finish_scores = [&](u32 step) {
    wgmma_wait<0>();
    pin(s), pin(o);
    release(kKeyRing, step);
    softmax.weigh(s, masks, weights, o);
  };
  const auto start_values = [&](u32 step) {
    const u64 values = describe_across(shared.steps[kValueRing][step % 2][0]);
    wait_for(kValueRing, step);
    pin(o);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) value_product(o, weights[i], advance(values, 16 * 128 * i));
    wgmma_commit();
  };

  if (group == 1) pass_turn(group);
  load_masks(0);
  wait_for_turn(group);
  start_scores(0);
  finish_scores(0);
#pragma unroll 1
  for (u32 step = 1; step < steps; ++step) {
    load_masks(step);
    wait_for_turn(group);
    start_values(step - 1);
    start_scores(step);
    wgmma_wait<1>();
    release(kValueRing, step - 1);
    finish_scores(step);
  }
  if (group == 0) wait_for_turn(group);
  start_values(steps - 1);
  wgmma_wait<0>();
  pin(o);
  store_rows(call, tile, upper_row, softmax, o);
}

// Stages Q. Gives the longest span among the rows that are not left, which is 0 if there is none.
__device__ inline u32 prepare_rows(TileShared& shared, const Call& call, RowTile tile) {
  const u32 token = tile.token(call, threadIdx.x);
  u32 span = load_word(call.spans + token, threadIdx.x < tile.count(call));
  if (!__syncthreads_or(span)) return 0;
  if (threadIdx.x < 256) {
    const auto row_of = [&](int i) { return tile.row(call, i); };
    const Queries<kTileRows, 256> queries(call, tile.pair.kv_head, tile.count(call), row_of);
    queries.stage<Format::halves>(call, &shared.q, shared.sizes);
    fence_async_proxy();
  }
  __syncthreads();
  if (kCodes && span && shared.sizes[threadIdx.x].is_too_large) call.left[token] = 1, span = 0;
  span = __reduce_max_sync(kAllLanes, span);
  if (lane_index() == 0 && span) atomicMax(&shared.span, span);
  __syncthreads();
  return __shfl_sync(kAllLanes, shared.span, 0);
}

__device__ inline void attend_under_masks(TileShared& shared, const Call& call, RowTile tile) {
  if (threadIdx.x == 0) {
    shared.span = 0;
    for (Ring& ring : shared.rings) {
      for (int stage = 0; stage < 2; ++stage) ring.filled[stage].init(kRingLoaders), ring.drained[stage].init(256);
    }
    fence_barrier_init();
  }
  wait_for_previous_kernel();
  const u32 span = prepare_rows(shared, call, tile), warp = warp_index();
  if (span == 0) return;
  if (warp >= 8) {
    shrink_registers<88>();
    const int ring = warp < 10 ? kKeyRing : kValueRing;
    const Source keys = {call.keys(tile.pair), call.k_slot_stride * kCacheBytes, span};
    const Source values = {call.values(tile.pair), call.v_slot_stride * kCacheBytes, span};
    fill_ring(shared.steps[ring], shared.rings[ring], ring == kKeyRing ? keys : values);
  } else {
    grow_registers<208>();
    multiply_rows(shared, call, tile, warp / 4, cdiv(span, kStepKeys));
  }
}
