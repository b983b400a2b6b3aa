// Fragments of 16 channels by 8 tokens, for the layer's fused kernels.
#pragma once
#include "common/mma.cuh"

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Rounds the sums. Lane 4 * g + q then has, of token g, the channels from 2 * q on, and those from 8 + 2 * q on.
template <Dtype kDtype>
__device__ inline uint2 by_token(float4 sums) {
  return {transpose(pack<kDtype>(sums.x, sums.y)), transpose(pack<kDtype>(sums.z, sums.w))};
}

template <Dtype kDtype>
__device__ inline uint2 rounded(float4 sums) { return {pack<kDtype>(sums.x, sums.y), pack<kDtype>(sums.z, sums.w)}; }
