// Dense keys: each sequence has a length, and a row of the block table.
#pragma once
#define MORE_ARGUMENTS(X) X(int*, too_long)
#include "mla_decode/call.cuh"

enum : bool { kSparse = false, kScaledRows = false };

struct Call : Arguments {
  // As the caller gave it.
  __device__ int stated_length(int sequence) const { return lengths[sequence]; }
  template <class Index>
  __device__ int stated_length_now(Index sequence) const { return load_now(lengths + sequence); }
  template <Source kSource = kAnyCache>
  __device__ int length(u32 sequence) const { return usable(read<kSource>(lengths + sequence)); }
  __device__ float empty_sum(int stated) const { return poison_if_over(stated, kv_len, too_long); }

  // Needs no length, so that both loads can be in flight at once. The entry of an unused key is not followed.
  __device__ int page(u32 sequence, int key) const {
    return load_now(table + sequence * table_stride + divide(min(key, kv_len - 1), page_size, per_page).quotient);
  }
  __device__ bool holds(int page, int key, int length) const { return key < length; }
  __device__ u32 slot(int key) const { return divide(key, page_size, per_page).remainder; }
  __device__ const char* cache_row(u32 page, int key) const {
    return cache + (page * page_stride + slot(key) * slot_stride) * kCacheBytes;
  }
};
