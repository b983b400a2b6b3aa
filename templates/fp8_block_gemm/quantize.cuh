// Rounds activations to the codes and scales that quantize_fp8 gives, for sm_89 and later. Only a block that holds an
// infinity differs: all its codes are NaN, where quantize_fp8 has at least one, so the product is the same.
#pragma once
#include "common/numbers.cuh"

// The quotient rounded to nearest, given a reciprocal that is nearly so. These are the steps of div.rn without its
// branch for tiny operands, which is a call that would serialise wgmma. Such quotients round to the code 0 either way.
__device__ inline float quotient(float dividend, float divisor, float reciprocal) {
  const float rough = __fmul_rn(dividend, reciprocal);
  return fmaf(-fmaf(rough, divisor, -dividend), reciprocal, rough);
}

// The larger magnitude in each half, with any sign. NaN has no say.
template <Dtype kDtype>
__device__ inline u32 larger_magnitudes(u32 first, u32 second) {
  if constexpr (kDtype == Dtype::bf16) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  else asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

// That of a block whose largest magnitude is `amax`, which is at least least_amax().
__device__ constexpr float least_amax() { return 1e-4f; }
struct BlockScale {
  float scale, reciprocal;

  static __device__ BlockScale of(float amax, bool ue8m0) {
    float scale = quotient(amax, 448.f, 1.f / 448.f), reciprocal;
    if (ue8m0) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
    return {scale, fmaf(reciprocal, fmaf(-scale, reciprocal, 1.f), reciprocal)};
  }

  __device__ u32 codes(float2 low, float2 high) const {
    u32 word;
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "f"(quotient(low.x, scale, reciprocal)), "f"(quotient(low.y, scale, reciprocal)),
          "f"(quotient(high.x, scale, reciprocal)), "f"(quotient(high.y, scale, reciprocal)));
    return word;
  }
};

// One token's block of 128 columns, which neighbouring lanes hold as kFours runs of four values each.
// The whole warp calls this. It gives the scale, and a word of codes for each run.
template <Dtype kDtype, int kFours>
__device__ inline float quantize_block(const uint2 (&values)[kFours], u32 (&codes)[kFours], bool ue8m0) {
  uint2 tops = values[0];
#pragma unroll
  for (int i = 1; i < kFours; ++i) {
    tops = {larger_magnitudes<kDtype>(tops.x, values[i].x), larger_magnitudes<kDtype>(tops.y, values[i].y)};
  }
  const float2 top = unpack<kDtype>(larger_magnitudes<kDtype>(tops.x, tops.y));
  const float amax = max_of_lanes<1, 32 / kFours>(fmaxf(fmaxf(fabsf(top.x), fabsf(top.y)), least_amax()));
  const BlockScale by = BlockScale::of(amax, ue8m0);
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    const float2 low = unpack<kDtype>(values[i].x), high = unpack<kDtype>(values[i].y);
    codes[i] = by.codes(low, high);
  }
  return by.scale;
}
