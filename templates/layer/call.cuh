// What the kernels that make attention's query share: their arguments, a sequence's numbers, and RoPE. It follows the
// template's constants, and its MORE_ARGUMENTS.
//
// Attention has q_len rows for each sequence. The new tokens are the last of them, because the mask aligns to the end.
#pragma once
#include "common/arguments.cuh"
#include "common/copy.cuh"
#include "common/numbers.cuh"
#include "common/promises.cuh"
#include "common/words.cuh"

constexpr int kLatent = 512, kRope = 64, kPairs = kRope / 2, kWidth = kLatent + kRope;

// Strides are in elements.
#define QUERY_ARGUMENTS(X)                                                                                     \
  MORE_ARGUMENTS(X) X(int, heads) X(const Element*, w_uk) X(i64, w_uk_stride)                                  \
  X(const int*, frequencies) X(const Element*, x) X(i64, x_stride)                                             \
  X(const int*, cu_seqlens) X(const int*, seq_lens) X(int, tokens) X(int, batch) X(int, kv_len) X(int, q_len)  \
  X(u32, page_size) X(u32, pages) X(int, interleaved) X(float, eps)                                            \
  X(const int*, table) X(i64, table_stride) X(char*, cache) X(i64, page_stride) X(i64, slot_stride)            \
  X(Element*, q) X(int*, lengths) X(int*, places) X(const Element*, key) X(i64, key_stride)                    \
  X(const float*, kv_norm) X(const float*, kv_scale) X(float, rope_factor)                                     \
  X(int*, bad_offsets) X(int*, too_many_tokens) X(int*, too_long) X(int*, bad_page)

struct Call {
  QUERY_ARGUMENTS(AS_FIELD)
  float kv_factor;

  __device__ int rows() const { return batch * q_len; }
  __device__ u32 page(int sequence, u32 position, bool is_real) const {
    return load_word(table + sequence * table_stride + position / page_size, is_real, pages);
  }
  __device__ char* cache_row(u32 page, u32 position) const {
    return cache + (page * page_stride + position % page_size * slot_stride) * kCacheBytes;
  }
  __device__ u32* query_words(int row, int head) const {
    return reinterpret_cast<u32*>(q + (i64(row) * heads + head) * kWidth);
  }

  // A frequency is a 64-bit fraction of a turn, in two signed parts, so whole turns drop out of the product.
  __device__ float2 turn(float2 pair, int position, int coarse, int fine) const {
    const float angle = int(u32(position) * coarse + __mulhi(position, fine)) * (6.283185307179586f * 0x1p-32f);
    const float cos = __cosf(angle) * rope_factor, sin = __sinf(angle) * rope_factor;
    return {pair.x * cos - pair.y * sin, pair.y * cos + pair.x * sin};
  }
};

// Before a block reads inputs without waiting for the previous kernel. As that wait does, it empties L1.
__device__ inline void forget_earlier_steps() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

// One of attention's rows.
struct Row {
  int sequence, to_end;  // the sequence's last row is 1 from its end

  __device__ Row(const Call& call, u32 row) : sequence(row / call.q_len), to_end((sequence + 1) * call.q_len - row) {}
};

// One past the batch has no token.
struct Sequence {
  enum : u32 { kBeyond = 0x7fffffff };
  int first, end, stated_length;

  __device__ Sequence(const Call& call, int number)
      : first(load_word(call.cu_seqlens + number, number < call.batch, kBeyond)),
        end(load_word(call.cu_seqlens + number + 1, number < call.batch, kBeyond)),
        stated_length(load_word(call.seq_lens + number, number < call.batch)) {}

  // One with no new token has no use for its keys.
  __device__ int length(const Call& call) const { return end > first ? length_within(stated_length, call.kv_len) : 0; }
  __device__ int position(const Call& call, int to_end) const { return max(length(call) - to_end, 0); }

  // Or -1. It is a row of x, whatever the offsets are.
  __device__ int token(const Call& call, int to_end) const {
    return !are_bad_offsets(first, end, call.tokens) && end - first >= to_end ? end - to_end : -1;
  }
};
