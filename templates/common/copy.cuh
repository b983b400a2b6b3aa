// Loads from global memory, for sm_80 and later. None uses the non-coherent path: ptxas may move such a load above
// wait_for_previous_kernel.
#pragma once
#include "common/basics.cuh"

// L2 is coherent, so this is safe even while an earlier kernel still writes the line.
__device__ inline void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Zeros, and no read, unless `inside`.
__device__ inline uint4 load_vector(const void* global, bool inside) {
  uint4 v = {};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(global), "r"(u32(inside)) : "memory");
  return v;
}

// 16 bytes to the shared address `to`, if `wanted`. They are zeros, and nothing is read, unless `inside`.
__device__ inline void copy_async(u32 to, const void* global, bool wanted, bool inside) {
  asm volatile("{.reg .pred wanted, skip; setp.ne.u32 wanted, %2, 0; setp.eq.u32 skip, %3, 0;"
               " @wanted cp.async.cg.shared.global.L2::256B [%0], [%1], 16, skip;}"
               ::"r"(to), "l"(global), "r"(u32(wanted)), "r"(u32(inside)) : "memory");
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillRunning>
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory"); }

// 8 bytes, if `inside`. With no branch round it, the work for several stores can overlap.
__device__ inline void store_pair(void* global, u32 low, u32 high, bool inside) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2};}"
               ::"l"(global), "r"(low), "r"(high), "r"(u32(inside)));
}
