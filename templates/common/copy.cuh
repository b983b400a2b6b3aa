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
// `word`, and no read, unless `inside`.
__device__ inline u32 load_word(const void* global, bool inside, u32 word = 0) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L1::no_allocate.u32 %0, [%1];}"
               : "+r"(word) : "l"(global), "r"(u32(inside)) : "memory");
  return word;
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

// Lines that only one block reads may leave L2 first.
template <bool kEvictFirst>
__device__ inline u64 l2_policy() {
  u64 policy;
  if constexpr (kEvictFirst) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Leaves `v` as it is unless `inside`. What is read once skips L1, comes by whole lines and leaves L2 first.
template <bool kReadOnce>
__device__ inline void reload_vector(uint4& v, const void* global, bool inside) {
#define TILEFIT_RELOAD(hints, policy)                                                                              \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global" hints ".v4.u32 {%0, %1, %2, %3}, [%4]" policy ";}" \
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                                                        \
               : "l"(global), "r"(u32(inside)), "l"(l2_policy<true>()) : "memory")
  if constexpr (kReadOnce) TILEFIT_RELOAD(".L1::no_allocate.L2::cache_hint.L2::128B", ", %6");
  else TILEFIT_RELOAD("", "");
#undef TILEFIT_RELOAD
}

// As load_vector, but through L1, for what other blocks on this SM read too.
__device__ inline uint4 load_common_vector(const void* global, bool inside) {
  uint4 v = {};
  reload_vector<false>(v, global, inside);
  return v;
}

// As copy_async, for rows whose neighbours in memory may be of no use.
template <bool kEvictFirst = false>
__device__ inline void gather_async(u32 to, const void* global, bool inside) {
  if constexpr (kEvictFirst) {
    asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0;"
                 " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3;}"
                 ::"r"(to), "l"(global), "r"(u32(inside)), "l"(l2_policy<true>()) : "memory");
  } else {
    asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;}"
                 ::"r"(to), "l"(global), "r"(u32(inside)) : "memory");
  }
}

// These two read no more than L2 must, for rows that do not start on a line.
template <bool kEvictFirst>
__device__ inline void gather_exactly_async(u32 to, const void* global, bool inside) {
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0;"
               " cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3;}"
               ::"r"(to), "l"(global), "r"(u32(inside)), "l"(l2_policy<kEvictFirst>()) : "memory");
}
template <bool kEvictFirst>
__device__ inline uint4 gather_exactly(const void* global, bool inside) {
  uint4 v = {};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"
               " @p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %6;}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(global), "r"(u32(inside)), "l"(l2_policy<kEvictFirst>()) : "memory");
  return v;
}

// ptxas moves an ordinary load down past a branch that may skip its use, and so makes it wait for that branch.
__device__ inline int load_now(const int* global) {
  int value;
  asm volatile("ld.relaxed.cta.global.s32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
  return value;
}

__device__ inline uint4 load_shared(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;
}
__device__ inline uint2 load_shared_pair(u32 address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}
__device__ inline void store_shared(u32 address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
