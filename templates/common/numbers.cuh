// Conversions, and the arithmetic of a softmax that runs in powers of two.
#pragma once
#include "common/mma.cuh"

constexpr float kMinusInfinity = __builtin_bit_cast(float, 0xff800000u);
constexpr float kLn2 = 0.69314718f, kLog2E = 1.44269504f;

template <Dtype kDtype>
__device__ inline float2 unpack(u32 pair) {
  if constexpr (kDtype == Dtype::bf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

// Four e4m3 values as two pairs of fp16, which holds each of them exactly. For sm_89 and later.
__device__ inline uint2 widen(u32 bytes) {
  uint2 pairs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs.x), "=r"(pairs.y) : "r"(bytes));
  return pairs;
}
__device__ inline uint4 widen(u32 first, u32 second) {
  const uint2 low = widen(first), high = widen(second);
  return {low.x, low.y, high.x, high.y};
}

struct Division {
  u32 quotient, remainder;
};

// For a dividend below 2^30. `reciprocal` is 2^62 / divisor, rounded up by the host: the `per_` arguments.
__device__ inline Division divide(u32 dividend, u32 divisor, u64 reciprocal) {
  const u32 quotient = (u64(4 * dividend) * u32(reciprocal >> 32) + __umulhi(4 * dividend, u32(reciprocal))) >> 32;
  return {quotient, dividend - quotient * divisor};
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A row's largest score before scaling, and the sum of its weights relative to that.
struct alignas(8) Tally {
  float top, sum;
  __device__ float lse(float scale) const { return (top * scale + __log2f(sum)) * kLn2; }
};

// What to subtract from a row's scores. One that has seen no key must not compute infinity minus infinity.
__device__ inline float finite_top(float top) { return top == kMinusInfinity ? 0.f : top; }

// The difference comes first: it is exact near the top, however large the scores are.
__device__ inline float softmax_weight(float score, float top, float scale) { return fast_exp2((score - top) * scale); }

// Turns the sums of one product into the register operands of the next.
template <Dtype kDtype, int kSlices>
__device__ inline void round_weights(const float (&sums)[8 * kSlices], uint4 (&weights)[kSlices]) {
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    const auto pair = [&](int i) { return pack<kDtype>(sums[8 * slice + 2 * i], sums[8 * slice + 2 * i + 1]); };
    weights[slice] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

__device__ inline float divide_or_zero(float value, float sum) { return sum == 0.f ? 0.f : __fdividef(value, sum); }

// Over the lanes that differ only in the bits from kFirst up to, but not including, kEnd.
template <int kFirst, int kEnd>
__device__ inline float max_of_lanes(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}
template <int kFirst, int kEnd>
__device__ inline float sum_of_lanes(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// In one step, on integers that sort as the floats do.
__device__ inline float max_of_warp(float value) {
  const auto flip = [](int bits) { return bits ^ bits >> 31 & 0x7fffffff; };
  return __int_as_float(flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(value)))));
}
