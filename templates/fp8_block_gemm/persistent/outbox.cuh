// The way out for persistent.cu.j2: each warp rounds its 16 tokens into shared memory, and TMA stores them while the
// next tile is multiplied. What lies outside the matrix is dropped.
#pragma once
#include "common/mma.cuh"
#include "common/tma.cuh"

__device__ inline void tma_store(const TensorMap& map, int row, int column, u32 box) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&map), "r"(column), "r"(row), "r"(box) : "memory");
}

// Swizzled boxes of 64 columns, and then the columns that are left, unswizzled and under a map of their own.
struct alignas(1024) Outbox {
  static constexpr int kWhole = kTileN / 64, kRest = kTileN % 64, kFragments = kTileN / 8;

  Element elements[16 * kMathWarps * kTileN];

  // The first byte of a warp's box.
  __device__ u32 box(u32 warp, int index) const {
    return shared_address(this) + 32 * (kMathWarps * 64 * index + warp * (index < kWhole ? 64 : kRest));
  }

  // Until TMA has read all that this warp gave it.
  static __device__ void wait() {
    if (lane_index() == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
  }

  __device__ void send(u32 warp, const float (&sums)[kTileN / 2], const TensorMap& whole_map, const TensorMap& rest_map,
                       int token, int row) {
    wait();
    const u32 line = lane_index() % 16;
#pragma unroll
    for (int left = 0; left < kFragments; left += 2) {
      const int right = left + 1 < kFragments ? left + 1 : left;  // an odd last fragment is stored twice
      const u32 vector = left % 8 + lane_index() / 16 * (right - left);
      const float *l = sums + 4 * left, *r = sums + 4 * right;
      const u32 place = left / 8 < kWhole ? swizzled(line, vector) : 2 * kRest * line + 16 * vector;
      store_matrices(box(warp, left / 8) + place, {pack<kDtype>(l[0], l[1]), pack<kDtype>(l[2], l[3]),
                                                   pack<kDtype>(r[0], r[1]), pack<kDtype>(r[2], r[3])});
    }
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) {
#pragma unroll
      for (int index = 0; index < cdiv(kTileN, 64); ++index) {
        tma_store(index < kWhole ? whole_map : rest_map, token, row + 64 * index, box(warp, index));
      }
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
    __syncwarp();
  }
};
