// The launch that quantises a 16-bit x once, into dense scratch. Eight lanes take one token's block of 128 columns.
// The including file defines kDtype.
#pragma once
#include "fp8_block_gemm/quantize.cuh"
#include "fp8_block_gemm/scales.cuh"

extern "C" __global__ void __launch_bounds__(256)
quantize(const Element* x, i64 x_stride, int ue8m0, char* codes, float* scales, u32 m, int k) {
  const u32 group = blockIdx.x * 32 + threadIdx.x / 8, blocks = cdiv(k, kBlock), token = group / blocks;
  const int column = (group - token * blocks) * kBlock + threadIdx.x % 8 * 8;
  x += token * x_stride + column;
  codes += i64(token) * k + column;
  const bool has_left = token < m && column < k, has_right = token < m && column + 64 < k;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint4 left = load_vector(x, has_left), right = load_vector(x + 64, has_right);
  const uint2 values[] = {{left.x, left.y}, {left.z, left.w}, {right.x, right.y}, {right.z, right.w}};
  u32 words[4];
  const float scale = quantize_block<kDtype>(values, words, ue8m0);
  store_pair(codes, words[0], words[1], has_left);
  store_pair(codes + 64, words[2], words[3], has_right);
  if (token < m && threadIdx.x % 8 == 0) scales[group] = scale;
}
