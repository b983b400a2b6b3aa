// Warpgroup matrix instructions, for sm_90a. The product itself depends on N, and comes from wgmma.j2.
// The order is: wgmma_fence, any number of wgmma, wgmma_commit, wgmma_wait, pin.
#pragma once
#include "common/tma.cuh"

// The descriptor of 16 columns of a tile, from `row` on. Past its last row, wgmma runs on into what follows the tile.
// The mask matters in a cluster, where the high bits of a shared address hold the block's rank.
template <int kRows>
__device__ inline u64 describe(const Tile<kRows>& tile, int row, int slice) {
  constexpr u64 kSwizzle128 = 1ull << 62, kBytesToNext8Rows = u64(1024 / 16) << 32;
  return kSwizzle128 | kBytesToNext8Rows | ((shared_address(&tile) & 0x3ffff) / 16 + row * 8 + slice * 2);
}

// Stops the compiler from moving its own reads and writes of accumulators across this point.
template <int kCount>
__device__ inline void pin(float4 (&sums)[kCount]) {
#pragma unroll
  for (float4& f : sums) asm volatile("" : "+f"(f.x), "+f"(f.y), "+f"(f.z), "+f"(f.w)::"memory");
}
template <int kCount>
__device__ inline void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Two warpgroups start their products by turns, so that one's softmax runs beside the other's products. These take
// barriers 1 and 2. Group 1 passes once at the start, and group 0 waits once more at the end.
__device__ inline void wait_for_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
__device__ inline void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); }

// Rows of 16 elements with no swizzle: one slice of an operand, for when a whole tile does not fit.
template <int kRows>
struct alignas(128) Strip {
  uint4 vectors[2][kRows];
};

template <int kRows>
__device__ inline u64 describe(const Strip<kRows>& strip) {
  return u64(128 / 16) << 32 | kRows << 16 | (shared_address(&strip) & 0x3ffff) / 16;
}

// For an operand whose sum runs down the rows, and whose further columns lie in the next tiles of an array.
template <int kRows>
__device__ inline u64 describe_across(const Tile<kRows>& tile) {
  return describe(tile, 0, 0) | sizeof(tile) / 16 << 16;
}

// The same layout, `bytes` further on. Only the low word changes, which spares the compiler a carry.
__device__ inline u64 advance(u64 descriptor, u32 bytes) {
  asm("{.reg .b32 low, high; mov.b64 {low, high}, %0; add.u32 low, low, %1; mov.b64 %0, {low, high};}"
      : "+l"(descriptor) : "r"(bytes / 16));
  return descriptor;
}
