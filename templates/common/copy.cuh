// 16-byte loads from global memory, for sm_80 and later. None uses the non-coherent path: ptxas may move such a load
// above wait_for_previous_kernel.
#pragma once
#include "common/basics.cuh"

// L2 is coherent, so this is safe even while an earlier kernel still writes the line.
__device__ inline void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Zeros, and no read, unless `inside`.
template <int kHint>
__device__ inline uint4 load_vector(const void* global, bool inside) {
  uint4 v = {};
#define LOAD(hint) asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global" hint ".v4.u32 {%0, %1, %2, %3}, [%4];}" \
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(global), "r"(u32(inside)) : "memory")
  if constexpr (kHint == 0) LOAD("");
  if constexpr (kHint == 1) LOAD(".L1::no_allocate");
  if constexpr (kHint == 2) LOAD(".L1::no_allocate.L2::256B");
  if constexpr (kHint == 3) LOAD(".cg.L2::128B");
  return v;
}

// Zeros, and no read, unless `inside`.
template <int kHint>
__device__ inline void copy_async(uint4* to, const void* global, bool inside) {
  if constexpr (kHint == 0)
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(global), "r"(inside ? 16 : 0) : "memory");
  if constexpr (kHint == 1)
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(global), "r"(inside ? 16 : 0) : "memory");
  if constexpr (kHint == 2) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               ::"r"(shared_address(to)), "l"(global), "r"(inside ? 16 : 0), "l"(policy) : "memory");
  }
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillRunning>
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory"); }
