// Sparse keys: each token is a sequence whose kv_len keys are the slots that its row of the table lists.
// It follows kScaledRows. Such rows are widened to kDtype as they are loaded, so to all else the cache has 16 bits.
#pragma once
#define MORE_ARGUMENTS(X) X(u32, cache_slots)
#include "mla_decode/call.cuh"

enum : bool { kSparse = true };
constexpr int kGroups = 4, kScaleVector = 32, kRopeVector = 33;  // of a scaled row, in 16 bytes

struct Call : Arguments {
  __device__ int stated_length(int) const { return kv_len; }
  __device__ int stated_length_now(int) const { return kv_len; }
  template <Source = kAnyCache>
  __device__ int length(u32) const { return kv_len; }
  __device__ float empty_sum(int) const { return 0.f; }

  // An entry of the list takes the place of a page.
  __device__ const int* entry_of(u32 token, int key) const {
    return table + token * table_stride + min(key, kv_len - 1);
  }
  __device__ int page(u32 token, int key) const { return load_now(entry_of(token, key)); }
  __device__ bool holds(int entry, int key, int length) const { return key < length & u32(entry) < cache_slots; }
  // Most caches have no gap between pages, which spares arithmetic that is slow beside the tensor cores.
  __device__ const char* cache_row(u32 entry, int) const {
    const i64 gap = page_stride - page_size * slot_stride;
    i64 offset = entry * slot_stride;
    if (gap) offset += divide(entry, page_size, per_page).quotient * gap;
    return cache + offset * (kScaledRows ? 1 : 2);
  }
};

// Eight codes times their scale, rounded once.
__device__ inline uint4 scaled(u32 first, u32 second, float scale) {
  const auto pair = [&](u32 halves) {
    const float2 values = unpack<Dtype::fp16>(halves);
    return pack<kDtype>(values.x * scale, values.y * scale);
  };
  const uint4 halves = widen(first, second);
  return {pair(halves.x), pair(halves.y), pair(halves.z), pair(halves.w)};
}

__device__ inline uint4 from_bf16(uint4 v) {
  if constexpr (kDtype == Dtype::bf16) return v;
  const auto pair = [](u32 halves) {
    const float2 values = unpack<Dtype::bf16>(halves);
    return pack<kDtype>(values.x, values.y);
  };
  return {pair(v.x), pair(v.y), pair(v.z), pair(v.w)};
}
