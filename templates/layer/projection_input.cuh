// Stores a projection's input: in 16 bits, or as the codes and scales that quantize_fp8 would make of those.
#pragma once
#include "common/words.cuh"
#include "fp8_block_gemm/quantize.cuh"
#include "fp8_block_gemm/scales.cuh"
#include "layer/fragments.cuh"

// From a whole warp, each lane with 8 channels. For codes, each 16 lanes have one block of a token.
template <Dtype kDtype, int kOutBytes>
__device__ inline void store_input(const uint2 (&values)[2], char* global, float* scale, bool inside, bool ue8m0) {
  if constexpr (kOutBytes == 2) {
    Words<4>{values[0].x, values[0].y, values[1].x, values[1].y}.store(global, inside);
  } else {
    u32 codes[2];
    const float found = quantize_block<kDtype>(values, codes, ue8m0);
    store_pair(global, codes[0], codes[1], inside);
    if (inside && threadIdx.x % 16 == 0) *scale = found;
  }
}
