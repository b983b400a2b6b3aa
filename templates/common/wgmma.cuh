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

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}
