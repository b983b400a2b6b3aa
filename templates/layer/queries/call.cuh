// The arguments of layer/queries, where a token belongs, and RoPE. It follows that template's constants.
#pragma once
#include "common/arguments.cuh"
#include "common/promises.cuh"

constexpr int kLatent = 512, kRope = 64, kPairs = kRope / 2, kWidth = kLatent + kRope;

// Strides are in elements.
#define QUERY_ARGUMENTS(X)                                                                                     \
  X(const char*, weight) X(i64, weight_stride) X(int, first_row) X(int, heads)                                 \
  X(const float*, weight_scale) X(i64, scale_stride) X(const Element*, w_uk) X(i64, w_uk_stride)               \
  X(const float*, q_norm) X(const int*, frequencies) X(const Element*, x) X(i64, x_stride)                     \
  X(const int*, cu_seqlens) X(const int*, seq_lens) X(int, tokens) X(int, batch) X(int, kv_len)                \
  X(u32, page_size) X(u32, pages) X(int, interleaved) X(int, ue8m0) X(float, eps)                              \
  X(const int*, table) X(i64, table_stride) X(char*, cache) X(i64, page_stride) X(i64, slot_stride)            \
  X(Element*, q) X(int*, lengths) X(int*, places) X(const Element*, key) X(i64, key_stride)                    \
  X(const float*, kv_norm) X(const float*, kv_scale) X(float, rope_factor)                                     \
  X(int*, bad_offsets) X(int*, too_many_tokens) X(int*, too_long) X(int*, bad_page)

struct Call {
  QUERY_ARGUMENTS(AS_FIELD)
  float kv_factor;

  __device__ u32 page(int sequence, u32 position, bool is_real) const {
    return load_word(table + sequence * table_stride + position / page_size, is_real, pages);
  }
  __device__ char* cache_row(u32 page, u32 position) const {
    return cache + (page * page_stride + position % page_size * slot_stride) * kCacheBytes;
  }
  __device__ u32* query_words(int sequence, int head) const {
    return reinterpret_cast<u32*>(q + i64(sequence * heads + head) * kWidth);
  }

  // A frequency is a 64-bit fraction of a turn, in two signed parts, so whole turns drop out of the product.
  __device__ float2 turn(float2 pair, int position, int coarse, int fine) const {
    const float angle = int(u32(position) * coarse + __mulhi(position, fine)) * (6.283185307179586f * 0x1p-32f);
    const float cos = __cosf(angle) * rope_factor, sin = __sinf(angle) * rope_factor;
    return {pair.x * cos - pair.y * sin, pair.y * cos + pair.x * sin};
  }
};

struct Place {
  int sequence;  // -1 for padding
  int length;
  __device__ int position() const { return max(length - 1, 0); }
};

// The batch, a sequence in each lane.
struct Sequences {
  enum : u32 { kBeyond = 0x7fffffff };
  int first, end, stated_length, bound;

  __device__ explicit Sequences(const Call& call)
      : first(load_word(call.cu_seqlens + lane_index(), lane_index() < call.batch, kBeyond)),
        end(load_word(call.cu_seqlens + lane_index() + 1, lane_index() < call.batch, kBeyond)),
        stated_length(load_word(call.seq_lens + lane_index(), lane_index() < call.batch)), bound(call.kv_len) {}

  // One with no new token has no use for its keys.
  __device__ int length() const { return end > first ? length_within(stated_length, bound) : 0; }

  // From the whole warp. Whether an offset or a bound is wrong, which voids the whole call.
  __device__ bool break_a_promise(const Call& call, bool reports) const {
    const bool falls = lane_index() < call.batch && are_bad_offsets(first, end, call.tokens);
    const bool has_many = !falls && end - first > 1, is_long = end > first && stated_length > bound;
    if (reports && falls) *call.bad_offsets = 1;
    if (reports && has_many) *call.too_many_tokens = end - first;
    if (reports && is_long) *call.too_long = stated_length;
    return __any_sync(kAllLanes, falls || has_many || is_long);
  }

  // From the whole warp, each lane for a token of its own.
  __device__ Place find(int token, int tokens) const {
    int sequence = 0;
#pragma unroll
    for (int step = 16; step; step /= 2) {
      sequence += __shfl_sync(kAllLanes, end, sequence + step - 1) <= token ? step : 0;
    }
    const int newest = __shfl_sync(kAllLanes, end > first ? end - 1 : -1, sequence);
    return {token == newest && token < tokens ? sequence : -1, __shfl_sync(kAllLanes, length(), sequence)};
  }
};
