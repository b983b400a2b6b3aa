// The arguments of the kernels.
#pragma once
#include "common/arguments.cuh"

// Strides are in elements. `order` has the sequences' ranking, and then the count of claimed jobs.
#define CALL_ARGUMENTS(X)                                                                                          \
  X(const char*, q) X(const char*, k) X(const char*, k_rope) X(const char*, v)                                     \
  X(const int*, cu_seqlens_q) X(const int*, cu_seqlens_k)                                                          \
  X(const float*, q_scale) X(const float*, k_scale) X(const float*, v_scale)                                       \
  X(Element*, out) X(float*, lse) X(int*, order) X(float, softmax_scale) X(float, v_factor) X(int, causal)         \
  X(u32, heads) X(int, batch) X(int, tokens) X(int, keys) X(int, rope_offset)                                      \
  X(i64, q_token_stride) X(i64, q_head_stride) X(i64, k_token_stride) X(i64, k_head_stride)                        \
  X(i64, rope_token_stride) X(i64, rope_head_stride) X(i64, v_token_stride) X(i64, v_head_stride)                  \
  X(i64, out_token_stride) X(i64, out_head_stride) X(i64, lse_token_stride) X(i64, lse_head_stride)                \
  X(int*, bad_offsets)

struct Call {
  CALL_ARGUMENTS(AS_FIELD)

  __device__ Element* out_row(i64 token, i64 head) const {
    return out + token * out_token_stride + head * out_head_stride;
  }
  __device__ float* lse_of(i64 token, i64 head) const {
    return lse + token * lse_token_stride + head * lse_head_stride;
  }
};

struct Maps {
  const TensorMap &q, &k, &rope, &v;
};

// A scale that the device holds, or 1.
__device__ inline float scalar(const float* global) {
  return kWidens ? __uint_as_float(load_word(global, global, __float_as_uint(1.f))) : 1.f;
}

// Of the scores, in powers of two.
__device__ inline float score_scale(const Call& call) {
  return call.softmax_scale * scalar(call.q_scale) * scalar(call.k_scale) * kLog2E;
}

// Where a job that is split has its rows and its parts. `slots` is its first slot * 256 + its count of parts.
struct alignas(16) SplitJob {
  int head, first_token, first_row, slots;
};

// The scratch of the form that splits. A slot has the rows of one part, each divided by its own sum.
#define PARTS_ARGUMENTS(X) \
  X(Element*, part_outputs) X(Tally*, part_tallies) X(SplitJob*, split_jobs) X(int*, split_count) X(int, slots)

struct Parts {
  PARTS_ARGUMENTS(AS_FIELD)
};
