// Keys in pages that hold all their codes and then their scales. It follows the constants of stream.cu.j2.
#pragma once
#include "common/promises.cuh"

#define KEY_PARAMETERS                                                                                    \
  const int *table, const int *lengths, i64 table_stride, u64 per_page, int kv_len, u32 page_size,        \
      const char *cache, i64 page_stride, int *too_long
#define KEYS(sequence, first_token, tokens)                                                          \
  Keys{table + sequence * table_stride, cache, too_long, page_stride, per_page, page_size, kv_len, \
       load_now(lengths + sequence), q_len - first_token - tokens}

// All that the last token of a job sees. Past `end` the cache's first page stands in, whose logits are not stored.
struct Keys {
  const int* table;
  const char* cache;
  int* too_long;
  i64 page_stride;
  u64 per_page;
  u32 page_size;
  int kv_len, stated_length, later_tokens;
  int begin = 0, end = length_within(stated_length, kv_len) - later_tokens;

  struct Places {
    int pages[2];
  };

  // The keys leave L2 first, so that the logits are still there for top-k.
  static __device__ void load(uint4& v, const char* codes, bool inside) { reload_vector<true>(v, codes, inside); }

  // From a block with no key to score. If that is for a length over the bound, its steps of the job's rows get NaN.
  __device__ void leave(float* rows, i64 row_stride, int tokens, int first, int stride) const {
    if (poison_if_over(stated_length, kv_len, too_long) == 0.f) return;
#pragma unroll 1
    for (int key = first + threadIdx.x % kKeys; key < kv_len; key += stride) {
      for (int token = 0; token < tokens; ++token) rows[token * row_stride + key] = kNaN;
    }
  }

  __device__ Division place(int first, int half) const {
    return divide(min(first + upper_key() + 8 * half, kv_len - 1), page_size, per_page);
  }
  // Needs no length, so that both loads can be in flight at once. The entry of an unused key is not followed.
  __device__ Places look_up(int first) const {
    return {load_now(table + place(first, 0).quotient), load_now(table + place(first, 1).quotient)};
  }
  __device__ const char* page(Places places, int first, int half) const {
    const u32 entry = half ? places.pages[1] : places.pages[0];
    return cache + (first + upper_key() + 8 * half < end ? entry : 0) * page_stride;
  }
  __device__ const char* codes(Places places, int first, int half) const {
    return page(places, first, half) + u64(place(first, half).remainder) * kWidth;
  }
  __device__ const char* scale(Places places, int first, int half) const {
    return page(places, first, half) + u64(page_size) * kWidth + 4 * place(first, half).remainder;
  }
};
