// Scales in global memory, under any strides.
#pragma once
#include "common/copy.cuh"

constexpr int kBlock = 128;  // the columns that share a scale, and the weight rows too

struct Scales {
  const float* global;
  i64 stride, step;  // to the next row, and to the next block of K

  // One scale to shared memory, by cp.async. It is 0, and nothing is read, unless `inside`.
  __device__ void copy(float* to, int row, int block, bool inside) const {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 ::"r"(shared_address(to)), "l"(global + row * stride + block * step), "r"(inside ? 4 : 0) : "memory");
  }
};

// Adds one block's fragment under its scales, where the tokens are its columns.
__device__ inline void promote(float4& sums, float4 block, float2 token_scales, float weight_scale) {
  const float even = token_scales.x * weight_scale, odd = token_scales.y * weight_scale;
  sums = {fmaf(block.x, even, sums.x), fmaf(block.y, odd, sums.y), fmaf(block.z, even, sums.z),
          fmaf(block.w, odd, sums.w)};
}
