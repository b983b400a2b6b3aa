// The tensor memory accelerator, for sm_90 and later.
#pragma once
#include "common/cluster.cuh"

// The byte at which a row's `vector`-th 16 bytes lie in a Tile.
__device__ inline u32 swizzled(u32 row, u32 vector) { return 128 * row + 16 * (vector ^ row % 8); }

// Rows of 64 elements under the 128-byte swizzle: what TMA writes and what a wgmma descriptor reads.
template <int kRows>
struct alignas(1024) Tile {
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");
  Element elements[kRows][64];
  // Columns 8 * vector to 8 * vector + 7 of a row.
  __device__ uint4& at(u32 row, u32 vector) { return reinterpret_cast<uint4*>(this)[swizzled(row, vector) / 16]; }
  __device__ u32 address(u32 row, u32 vector) { return shared_address(this) + swizzled(row, vector); }
};

// Pass as `const __grid_constant__ TensorMap`.
struct alignas(64) TensorMap {
  u64 opaque[16];
  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// One box of a matrix, from one thread. What lies outside the matrix reads as 0.
__device__ inline void tma_load(void* tile, const TensorMap& map, int row, int column, Barrier& filled) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(tile)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&filled)) : "memory");
}

// One box of a stack of matrices. With `ranks`, a bit mask, it goes to the same place in each of those blocks of the
// cluster, and each expects the bytes itself.
#define TILEFIT_TMA(options, operands, policy)                                                         \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" options   \
               " [%0], [%1, {%2, %3, %4}], [%5]" operands ";"                                          \
               ::"r"(shared_address(tile)), "l"(&map), "r"(corner.z), "r"(corner.y), "r"(corner.x),    \
               "r"(shared_address(&filled)), "l"(policy), "h"(ranks) : "memory")
__device__ inline void tma_load(void* tile, const TensorMap& map, int3 corner, Barrier& filled,
                                unsigned short ranks = 0) {
  if (ranks) TILEFIT_TMA(".multicast::cluster", ", %7", 0ull);
  else TILEFIT_TMA("", "", 0ull);
}
// The same with a cache hint. That of l2_policy<false> is not free: it doubles the requests between L2's halves.
__device__ inline void tma_load(void* tile, const TensorMap& map, int matrix, int row, int column, Barrier& filled,
                                u64 policy, unsigned short ranks = 0) {
  const int3 corner = {matrix, row, column};
  if (ranks) TILEFIT_TMA(".multicast::cluster.L2::cache_hint", ", %7, %6", policy);
  else TILEFIT_TMA(".L2::cache_hint", ", %6", policy);
}
#undef TILEFIT_TMA

// One box of a tensor of four dimensions, the outermost first.
__device__ inline void tma_load(void* tile, const TensorMap& map, int4 corner, Barrier& filled) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];"
               ::"r"(shared_address(tile)), "l"(&map), "r"(corner.w), "r"(corner.z), "r"(corner.y), "r"(corner.x),
               "r"(shared_address(&filled)) : "memory");
}

__device__ inline void tma_prefetch(const TensorMap& map, int matrix, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&map), "r"(column), "r"(row), "r"(matrix) : "memory");
}

// Orders ordinary stores to shared memory, cp.async's too, before what wgmma or TMA does with it.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
