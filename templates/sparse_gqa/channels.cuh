// INT8 codes as fp16, and the order of channels that follows from it. It follows call.cuh.
//
// Widening puts the even ones of each 16 channels before the odd ones. So a thread's sums of widened values come out as
// four neighbouring channels.
#pragma once

// Bytes 0 and 2 of a word, exactly: each goes into the low bits of 1024 with 128 added, and 1152 is taken off.
__device__ inline u32 even_codes(u32 codes) {
  constexpr u32 kOffsets = 0x64806480;
  u32 pair;
  asm("lop3.b32 %0, %1, 0x00ff00ff, %2, 0x6a; sub.f16x2 %0, %0, %2;" : "=&r"(pair) : "r"(codes), "r"(kOffsets));
  return pair;
}
__device__ inline u32 odd_codes(u32 codes) { return even_codes(codes >> 8); }

// A quad is what a thread holds of a row in two neighbouring fragments. Quad 4 * slice + lane % 4 has these sums.
__device__ inline float4 quad_of(float2 left, float2 right) {
  return kCodes ? float4{left.x, right.x, left.y, right.y} : float4{left.x, left.y, right.x, right.y};
}

__device__ inline float4 value_scales(const Call& call, u32 kv_head, int quad) {
  if constexpr (!kCodes) return {1.f, 1.f, 1.f, 1.f};
  return __builtin_bit_cast(float4, load_common_vector(call.v_scale + kv_head * call.v_scale_stride + 4 * quad, true));
}

__device__ inline void store_quad(Element* row, int quad, float4 sums, float inverse, float4 scales, bool inside) {
  const u32 first = pack<kDtype>(sums.x * inverse * scales.x, sums.y * inverse * scales.y);
  const u32 second = pack<kDtype>(sums.z * inverse * scales.z, sums.w * inverse * scales.w);
  if constexpr (kCodes) return store_pair(row + 4 * quad, first, second, inside);
  row += quad / 4 * 16 + quad % 4 * 2;
  Words<1>{first}.store(row, inside);
  Words<1>{second}.store(row + 8, inside);
}
