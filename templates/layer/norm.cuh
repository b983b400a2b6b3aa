// The norm before q_b_proj, and for e4m3 weights the quantising. It follows the template's constants.
#pragma once
#include "layer/projection_input.cuh"

#define NORM_PARAMETERS \
  const float *weight, const Element *x, i64 x_stride, int k, float eps, int ue8m0, char *out, float *scales
#define NORM_VALUES weight, x, x_stride, k, eps, ue8m0, out, scales

// From the whole block. It holds the weights before the previous kernel ends, and so waits for memory once.
// Each lane has 8 channels, so 16 lanes have one block of e4m3 scales.
__device__ inline void norm_token(i64 token, NORM_PARAMETERS) {
  __shared__ float squares[kWarps];
  const int channel = 8 * threadIdx.x;
  const bool inside = channel < k;
  const uint4 weights[] = {load_vector(weight + channel, inside), load_vector(weight + channel + 4, inside)};
  wait_for_previous_kernel();
  const uint4 pairs = load_vector(x + token * x_stride + channel, inside);
  let_next_kernel_start();

  const float2 values[] = {unpack<kDtype>(pairs.x), unpack<kDtype>(pairs.y), unpack<kDtype>(pairs.z),
                           unpack<kDtype>(pairs.w)};
  float sum = 0.f;
#pragma unroll
  for (const float2 pair : values) sum += pair.x * pair.x + pair.y * pair.y;
  sum = sum_of_lanes<1, 32>(sum);
  if (lane_index() == 0) squares[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0.f;
#pragma unroll
  for (const float of_warp : squares) sum += of_warp;
  const float factor = rsqrtf(__fdividef(sum, k) + eps);

  uint2 normed[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float4 by = __builtin_bit_cast(float4, weights[half]);
    const float2 low = values[2 * half], high = values[2 * half + 1];
    normed[half] = rounded<kDtype>(
        {low.x * factor * by.x, low.y * factor * by.y, high.x * factor * by.z, high.y * factor * by.w});
  }
  store_input<kDtype, kOutBytes>(normed, out + (token * k + channel) * kOutBytes,
                                 scales + token * cdiv(k, kBlock) + channel / kBlock, inside, ue8m0);
}
