// Keys in pages that hold all their codes and then their scales. It follows the constants of stream.cu.j2.
#pragma once

#define KEY_PARAMETERS                                                                                    \
  const int *table, const int *lengths, i64 table_stride, u64 per_page, int kv_len, u32 page_size,        \
      const char *cache, i64 page_stride
#define KEYS(sequence, first_token, tokens)                                                \
  Keys{table + sequence * table_stride, cache, page_stride, per_page, page_size, kv_len, 0, \
       min(max(load_now(lengths + sequence), 0), kv_len) - (q_len - first_token - tokens)}

// All that the last token of a job sees. Past `end` the cache's first page stands in, whose logits are not stored.
struct Keys {
  const int* table;
  const char* cache;
  i64 page_stride;
  u64 per_page;
  u32 page_size;
  int kv_len, begin, end;

  struct Places {
    int pages[2];
  };

  // The keys leave L2 first, so that the logits are still there for top-k.
  static __device__ void load(uint4& v, const char* codes, bool inside) { reload_vector<true>(v, codes, inside); }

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
