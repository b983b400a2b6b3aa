// Types, warps and programmatic dependent launch. No header here needs the CUDA toolkit.
// Throughout common/, a pointer is to shared memory unless it is named `global`.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using Element = unsigned short;  // the bits of one bf16 or fp16 value

enum class Dtype { bf16, fp16 };

constexpr u32 kAllLanes = 0xffffffff;

__host__ __device__ constexpr int cdiv(int total, int part) { return (total + part - 1) / part; }

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Lays a struct over dynamic shared memory. With no static shared memory beside it, it is aligned as a swizzle needs.
template <class Layout>
__device__ inline Layout& dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_bytes[];
  return *reinterpret_cast<Layout*>(dynamic_bytes);
}

// Keeps a value in registers from here on. The compiler would otherwise work it out again where it is used, from
// special registers and parameters, and that is slow at a kernel's start and end.
template <class Word>
__device__ inline Word held(Word value) {
  if constexpr (sizeof(Word) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

// The shuffle tells the compiler that the result is the same across the warp, so it can use uniform registers.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
__device__ inline int lane_index() { return threadIdx.x % 32; }

// Over this lane and all below it.
__device__ inline u32 running_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// A barrier for part of a block. Id 0 is the one that __syncthreads uses.
template <int kId, int kThreads>
__device__ inline void sync_threads() { asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory"); }

// The same, which also tells each thread whether `holds` for any of them.
template <int kId, int kThreads>
__device__ inline bool any_of_threads(bool holds) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any) : "r"(u32(holds)), "n"(kId), "n"(kThreads) : "memory");
  return any;
}

// Before sm_90 kernels never overlap, so these two do nothing.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whole warpgroups trade registers, on sm_90a. The counts may not sum to more than the block began with.
template <int kCount>
__device__ inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }
template <int kCount>
__device__ inline void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }
