// Warp-level matrix instructions, for sm_80 and later.
// Of an 8 x 8 matrix in registers, lane l holds row l / 4, columns 2 * (l % 4) and the next.
// A fragment is 16 x 8 sums: x and y are in its upper matrix, z and w in its lower one.
#pragma once
#include "common/basics.cuh"

// sums += a[16, 16] @ b[8, 16]^T. The matrices of `a` are upper left, lower left, upper right and lower right.
template <Dtype kDtype>
__device__ inline void mma(float4& sums, uint4 a, u32 b_left, u32 b_right) {
#define TILEFIT_MMA(type)                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                                 \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                                      \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_left), "r"(b_right))
  if constexpr (kDtype == Dtype::bf16) TILEFIT_MMA("bf16");
  else TILEFIT_MMA("f16");
#undef TILEFIT_MMA
}

// Four matrices. Lane 8 * i + r gives the shared address of row r of matrix i.
__device__ inline uint4 load_matrices(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
  return m;
}

__device__ inline u32 transpose(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

template <Dtype kDtype>
__device__ inline u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kDtype == Dtype::bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// As load_matrices, with each matrix transposed.
__device__ inline uint4 load_matrices_transposed(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
  return m;
}

// The reverse of load_matrices, and the same for two transposed matrices. For sm_90 and later.
__device__ inline void store_matrices(u32 row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w) : "memory");
}
__device__ inline void store_two_transposed(u32 row, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               ::"r"(row), "r"(first), "r"(second) : "memory");
}

// sums += a[16, 32] @ b[8, 32]^T, on bytes. Those of `b` have a sign, and those of `a` have one if kSigned.
template <bool kSigned>
__device__ inline void mma_bytes(int4& sums, uint4 a, u32 b_left, u32 b_right) {
#define TILEFIT_MMA(type)                                                                           \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32"                                       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)                                      \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_left), "r"(b_right))
  if constexpr (kSigned) TILEFIT_MMA("s8");
  else TILEFIT_MMA("u8");
#undef TILEFIT_MMA
}
