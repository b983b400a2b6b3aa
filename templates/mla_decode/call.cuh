// The arguments that every CUDA attention kernel takes, and where a query row and a result lie. Where a key lies is
// for a Call to say: paged.cuh has the dense one, and defines MORE_ARGUMENTS for what it needs beyond these.
// Like the other headers here, it follows the template's constants, and uses kDtype, kCacheBytes, kRows and kKeys.
#pragma once
#include "common/arguments.cuh"
#include "common/copy.cuh"
#include "common/numbers.cuh"
#include "common/promises.cuh"
#include "common/tma.cuh"
#include "common/words.cuh"

constexpr int kTiles = 9, kValueTiles = 8;  // of 64 channels: all are K, and the first 8 are also V
constexpr int kRowVectors = 8 * kValueTiles;
constexpr bool kFp8 = kCacheBytes == 1;

// A second kernel reads inputs before its dependency wait, when its SM's L1 may still hold an earlier step's.
enum Source { kAnyCache, kL2 };
template <Source kSource, class Value>
__device__ inline Value read(const Value* global) { return kSource == kL2 ? __ldcg(global) : *global; }

// First comes what the first loads need, which then shares a line of the constant cache.
// A row is token * heads + head. Strides are in elements.
#define DECODE_ARGUMENTS(X)                                                                                   \
  X(const int*, table) X(const int*, lengths) X(i64, table_stride) X(u64, per_page)                           \
  X(int, kv_len) X(u32, page_size) X(int, workers) X(int, batch)                                              \
  X(const char*, cache) X(i64, page_stride) X(i64, slot_stride) X(u64, per_group) X(u64, per_head)            \
  X(u32, groups) X(int, job_rows) X(u32, heads) X(int, rows) X(int, rope_offset) X(int, cluster)              \
  X(const Element*, q) X(i64, q_batch_stride) X(i64, q_token_stride) X(i64, q_head_stride)                    \
  X(const Element*, q_rope) X(i64, rope_batch_stride) X(i64, rope_token_stride) X(i64, rope_head_stride)      \
  X(const float*, kv_scale) X(float, softmax_scale) X(float, kv_factor) X(int, q_len) X(int, causal)          \
  X(uint4*, scratch) X(Element*, out) X(i64, out_batch_stride) X(i64, out_token_stride) X(i64, out_head_stride) \
  X(float*, lse) X(i64, lse_batch_stride) X(i64, lse_token_stride) X(i64, lse_head_stride)           \
  MORE_ARGUMENTS(X)
#define DECODE_PARAMETERS DECODE_ARGUMENTS(AS_PARAMETER) int slots
#define DECODE_CALL Call{{DECODE_ARGUMENTS(AS_VALUE) slots}}

struct Arguments {
  DECODE_ARGUMENTS(AS_FIELD)
  int slots;

  __device__ u32 sequence(int job) const { return divide(job, groups, per_group).quotient; }
  __device__ int first_row(int job) const { return divide(job, groups, per_group).remainder * job_rows; }
  __device__ int usable(int length) const { return length_within(length, kv_len); }
  __device__ int visible(int length, int row) const {
    return causal ? length - q_len + 1 + int(divide(row, heads, per_head).quotient) : length;
  }
  __device__ bool needs_mask(int length, int step) const { return (step + 1) * kKeys > visible(length, 0); }

  template <Source kSource = kAnyCache>
  __device__ float value_scale() const { return !kFp8 ? 1.f : kv_scale ? read<kSource>(kv_scale) : kv_factor; }
  // Never zero, which would turn a masked score into NaN.
  template <Source kSource = kAnyCache>
  __device__ float score_scale() const { return fmaxf(softmax_scale * kLog2E * value_scale<kSource>(), 0x1p-70f); }

  __device__ i64 offset(u32 sequence, u32 row, i64 batch_stride, i64 token_stride, i64 head_stride) const {
    const auto [token, head] = divide(row, heads, per_head);
    return sequence * batch_stride + token * token_stride + head * head_stride;
  }
  __device__ const uint4* latent_row(u32 sequence, int row) const {
    return reinterpret_cast<const uint4*>(q + offset(sequence, row, q_batch_stride, q_token_stride, q_head_stride));
  }
  __device__ const uint4* rope_row(u32 sequence, int row) const {
    const i64 start = offset(sequence, row, rope_batch_stride, rope_token_stride, rope_head_stride);
    return reinterpret_cast<const uint4*>(q_rope + start + rope_offset);
  }
  __device__ uint4* out_row(u32 sequence, int row) const {
    return reinterpret_cast<uint4*>(out + offset(sequence, row, out_batch_stride, out_token_stride, out_head_stride));
  }
  __device__ float* lse_of(u32 sequence, int row) const {
    return lse + offset(sequence, row, lse_batch_stride, lse_token_stride, lse_head_stride);
  }
};
