// The planners of sparse_pre. It follows keys.cuh and indexer.cuh.
//
// One spare row follows attention's rows. Its list is padding and its result is NaN, and a broken promise sends a token
// there. So nothing of a broken sequence is read.
#pragma once

// NaN stays.
__device__ inline float2 within(float2 pair, float limit) {
  const auto clamp = [&](float value) { return fabsf(value) > limit ? copysignf(limit, value) : value; };
  return {clamp(pair.x), clamp(pair.y)};
}

// An e4m3 row holds its own scales, which are powers of two, and its rotary channels in bf16.
struct SparseKey : Key {
  using Key::Key;

  __device__ void store(const Call& call, u32 page, int position) const {
    if constexpr (kCacheBytes == 2) return Key::store(call, page, position);
    // Anything larger could round up to 65536, which fp16 cannot hold when it is read back.
    const auto held = [](float2 pair, float limit) {
      pair = unpack<kDtype>(pack<kDtype>(pair.x, pair.y));
      return kDtype == Dtype::fp16 ? within(pair, limit) : pair;
    };
    float2 values[8];
    const float factor = unpack_latent(call, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = held(normed(values[i], factor, i), 61440.f);
    char* row = call.cache_row(page, position);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2* own = values + 4 * half;
      float amax = least_amax();
      for (int i = 0; i < 4; ++i) amax = fmaxf(amax, fmaxf(fabsf(own[i].x), fabsf(own[i].y)));
      const BlockScale by = BlockScale::of(max_of_lanes<1, 16>(amax), true);
      store_pair(row + 256 * half + 8 * lane_index(), by.codes(own[0], own[1]), by.codes(own[2], own[3]), true);
      if (lane_index() % 16 == 0) reinterpret_cast<float*>(row + kLatent)[2 * half + lane_index() / 16] = by.scale;
    }
    const float2 pair = held(turned_pair(call, position), 65280.f);
    const u32 turned = pack<Dtype::bf16>(pair.x, pair.y);
    Element* rotary = reinterpret_cast<Element*>(row + kLatent + 16) - kLatent;
    for (int half = 0; half < 2; ++half) rotary[rotary_channel(call, half)] = turned >> 16 * half;
  }
};

// From the whole block.
__device__ inline void fill_spare_row(const Call& call) {
  uint4* result = reinterpret_cast<uint4*>(call.attended + i64(call.rows()) * call.heads * kLatent);
#pragma unroll 1
  for (int at = threadIdx.x; at < call.heads * kLatent / 8; at += 32 * kWarps) result[at] = {~0u, ~0u, ~0u, ~0u};
#pragma unroll 4
  for (int at = threadIdx.x; at < call.topk; at += 32 * kWarps) call.picks[i64(call.rows()) * call.topk + at] = -1;
}

// From a whole warp. A sequence that picks all its keys is not scored, and so gets the length 0.
__device__ inline void publish(const Call& call, const Plan<SparseKey>& plan) {
  const int spare = call.rows();
  if (plan.number >= spare) return;
  if (lane_index() == 0) {
    call.ends[plan.number] = plan.is_cached() ? plan.position() + 1 : 0;
    call.seq_ids[plan.number] = plan.row.sequence;
    if (plan.token >= 0) call.places[plan.token] = call.list_rows[plan.token] = plan.is_broken ? spare : plan.number;
    if (plan.row.to_end == 1)
      call.lengths[plan.row.sequence] = plan.is_broken || plan.length <= call.topk ? 0 : plan.length;
  }
#pragma unroll 1
  for (int other = lane_index(); plan.number == 0 && other < call.tokens; other += 32) {
    if (!plan.is_void && other >= plan.first_token && other < plan.end_token) continue;
    call.places[other] = plan.is_void ? spare : -1, call.list_rows[other] = spare;
  }
}

// From the whole block, before its wait.
__device__ inline void plan_rows(const Call& call) {
  if (threadIdx.x < kLatent / 32) prefetch_line(call.kv_norm + 32 * threadIdx.x);
  const Plan<SparseKey> plan(call, blockIdx.x * kWarps + warp_index(), blockIdx.x == 0);
  if (call.index_heads && plan.is_cached()) cache_index_key(call, plan.token, plan.page, plan.position());
  wait_for_previous_kernel();
  publish(call, plan);
  if (blockIdx.x == call.planners - 1) fill_spare_row(call);
}
