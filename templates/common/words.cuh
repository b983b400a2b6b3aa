// Runs of 4, 8 or 16 bytes in registers, and their loads and stores.
#pragma once
#include "common/basics.cuh"

template <int kCount>
struct alignas(4 * kCount) Words {
  static_assert(kCount == 1 || kCount == 2 || kCount == 4, "one instruction moves 4, 8 or 16 bytes");
  u32 at[kCount];

  // L2 fetches the whole line, whose rest a later load or another warp wants. The path is the coherent one, because
  // ptxas may move any other load above wait_for_previous_kernel.
  __device__ void load(const char* global) {
#define TILEFIT_LOAD "ld.global.L1::no_allocate.L2::128B"
    if constexpr (kCount == 1) {
      asm volatile(TILEFIT_LOAD ".u32 %0, [%1];" : "=r"(at[0]) : "l"(global) : "memory");
    } else if constexpr (kCount == 2) {
      asm volatile(TILEFIT_LOAD ".v2.u32 {%0, %1}, [%2];" : "=r"(at[0]), "=r"(at[1]) : "l"(global) : "memory");
    } else {
      asm volatile(TILEFIT_LOAD ".v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3]) : "l"(global) : "memory");
    }
#undef TILEFIT_LOAD
  }

  // From L2, where other blocks' stores are. ptxas keeps these loads in order, so none waits behind the use of another.
  static __device__ Words load_in_order(const void* global) {
    Words words;
    u32* at = words.at;
    if constexpr (kCount == 1) {
      asm volatile("ld.volatile.global.u32 %0, [%1];" : "=r"(at[0]) : "l"(global) : "memory");
    } else if constexpr (kCount == 2) {
      asm volatile("ld.volatile.global.v2.u32 {%0, %1}, [%2];" : "=r"(at[0]), "=r"(at[1]) : "l"(global) : "memory");
    } else {
      asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3]) : "l"(global) : "memory");
    }
    return words;
  }

  // With no branch round it, the work for several stores can overlap.
  __device__ void store(void* global, bool inside) const {
#define TILEFIT_STORE "{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.global"
    if constexpr (kCount == 1) {
      asm volatile(TILEFIT_STORE ".u32 [%0], %2;}" ::"l"(global), "r"(u32(inside)), "r"(at[0]));
    } else if constexpr (kCount == 2) {
      asm volatile(TILEFIT_STORE ".v2.u32 [%0], {%2, %3};}" ::"l"(global), "r"(u32(inside)), "r"(at[0]), "r"(at[1]));
    } else {
      asm volatile(TILEFIT_STORE ".v4.u32 [%0], {%2, %3, %4, %5};}"
                   ::"l"(global), "r"(u32(inside)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
    }
#undef TILEFIT_STORE
  }
};

constexpr u32 kLowerHalves = 0x5410, kUpperHalves = 0x7632;

// Each digit of `choice` picks one of the two words' eight bytes.
__device__ inline u32 permute(u32 first, u32 second, u32 choice) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(first), "r"(second), "r"(choice));
  return word;
}
