// The tensor memory accelerator, for sm_90 and later.
#pragma once
#include "common/cluster.cuh"

// Rows of 64 elements under the 128-byte swizzle: what TMA writes and what a wgmma descriptor reads.
template <int kRows>
struct alignas(1024) Tile {
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");
  Element elements[kRows][64];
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
