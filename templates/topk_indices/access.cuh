// Accesses to single words of global memory. They have no branch round them, so the work for several can overlap.
#pragma once
#include "common/copy.cuh"

__device__ inline void store_word(int* global, int word, bool inside) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.s32 [%0], %1;}"
               ::"l"(global), "r"(word), "r"(u32(inside)));
}

__device__ inline void prefetch_into_l2(const void* global, bool inside) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(global), "r"(u32(inside)));
}

// A load would not do: ptxas drops one whose result is unused, even a relaxed one.
__device__ inline void prefetch_into_l1(const void* global, bool inside) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L1 [%0];}" ::"l"(global), "r"(u32(inside)));
}

// To shared memory. wait_for_copies does not wait for the loads after it, as the use of a loaded register would.
__device__ inline void copy_word_async(float* to, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(global) : "memory");
}
