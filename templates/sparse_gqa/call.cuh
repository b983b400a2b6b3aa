// The arguments of the CUDA sparse_gqa kernels. Like the other headers here, it follows the template's constants.
#pragma once
#include "common/arguments.cuh"
#include "common/copy.cuh"
#include "common/numbers.cuh"
#include "common/promises.cuh"
#include "common/tma.cuh"
#include "common/words.cuh"

constexpr bool kCodes = kCacheBytes == 1;
constexpr Dtype kMath = kCodes ? Dtype::fp16 : kDtype;
constexpr int kSlices = kWidth / 16, kTiles = kWidth / 64;  // of a head's channels
constexpr int kRowVectors = kWidth * kCacheBytes / 16;

// Strides are in elements. A pair is a sequence and one of its KV heads.
#define GQA_ARGUMENTS(X)                                                                                        \
  X(const int*, indices) X(const int*, lengths) X(i64, indices_batch_stride) X(i64, indices_token_stride)       \
  X(u64, per_tile) X(u64, per_token) X(u64, per_kv_head) X(u32, head_tiles) X(u32, q_len) X(u32, kv_heads)      \
  X(int, k) X(int, capacity) X(u32, group) X(u32, k_slot_stride) X(u32, v_slot_stride)                          \
  X(const char*, k_cache) X(i64, k_batch_stride) X(i64, k_head_stride)                                          \
  X(const char*, v_cache) X(i64, v_batch_stride) X(i64, v_head_stride)                                          \
  X(const Element*, q) X(i64, q_batch_stride) X(i64, q_token_stride) X(i64, q_head_stride)                      \
  X(const float*, k_scale) X(i64, k_scale_stride) X(const float*, v_scale) X(i64, v_scale_stride)               \
  X(Element*, out) X(i64, out_batch_stride) X(i64, out_token_stride) X(i64, out_head_stride)                    \
  X(float*, lse) X(i64, lse_batch_stride) X(i64, lse_token_stride) X(i64, lse_head_stride)                     \
  X(int*, too_long) MORE_ARGUMENTS(X)
#define GQA_PARAMETERS GQA_ARGUMENTS(AS_PARAMETER) float softmax_scale
#define GQA_CALL Call{GQA_ARGUMENTS(AS_VALUE) softmax_scale}

struct Pair {
  u32 sequence, kv_head;
};

// A query row. `member` counts within the KV head's group.
struct Row {
  Pair pair;
  u32 token, member;
};

struct Call {
  GQA_ARGUMENTS(AS_FIELD)
  float softmax_scale;

  __device__ Pair pair(u32 index) const {
    const auto [sequence, kv_head] = divide(index, kv_heads, per_kv_head);
    return {sequence, kv_head};
  }

  __device__ int stated_length(u32 sequence) const { return load_word(lengths + sequence, lengths != nullptr); }
  // An entry of the token's list counts if it is below this, as an unsigned number.
  __device__ u32 visible(int stated_length, int token) const {
    return lengths ? max(length_within(stated_length, capacity) - int(q_len) + 1 + token, 0) : capacity;
  }
  __device__ const int* list(u32 sequence, u32 token) const {
    return indices + sequence * indices_batch_stride + token * indices_token_stride;
  }
  __device__ const char* keys(Pair at) const {
    return k_cache + (at.sequence * k_batch_stride + at.kv_head * k_head_stride) * kCacheBytes;
  }
  __device__ const char* values(Pair at) const {
    return v_cache + (at.sequence * v_batch_stride + at.kv_head * v_head_stride) * kCacheBytes;
  }
  __device__ const float* key_scales(u32 kv_head) const { return k_scale + kv_head * k_scale_stride; }

  __device__ i64 offset(Row row, i64 batch_stride, i64 token_stride, i64 head_stride) const {
    const u32 head = row.pair.kv_head * group + row.member;
    return row.pair.sequence * batch_stride + row.token * token_stride + head * head_stride;
  }
  __device__ const Element* query(Row row) const {
    return q + offset(row, q_batch_stride, q_token_stride, q_head_stride);
  }
  __device__ Element* out_row(Row row) const {
    return out + offset(row, out_batch_stride, out_token_stride, out_head_stride);
  }
  __device__ float& lse_of(Row row) const {
    return lse[offset(row, lse_batch_stride, lse_token_stride, lse_head_stride)];
  }
};
