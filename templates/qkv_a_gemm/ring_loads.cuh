// How a warp fills a ring of its own by cp.async. Columns and strides count Elements.
#pragma once
#include "common/copy.cuh"

// The byte offset of a vector of 16 bytes in a stage, whose rows have kVectors each.
// A kTwist of 1 keeps 8 rows of one vector in different banks, and 2 does so for 4 rows of two vectors.
template <int kVectors, int kTwist = 1>
__device__ inline u32 in_stage(u32 row, u32 vector) { return 16 * (row * kVectors + (vector ^ row * kTwist % 8)); }

// Sends the first kAhead columns of a tile to L2. The kSplit blocks of a cluster deal the rows out.
template <int kAhead, int kRows, int kSplit, int kWarps>
__device__ inline void prefetch_columns(const Element* corner, i64 stride, int rows, int k, u32 rank) {
  constexpr u32 kLines = kAhead / 64;
#pragma unroll
  for (u32 first = 0; first < kLines * kRows / kSplit; first += 32 * kWarps) {
    const u32 line = first + threadIdx.x, row = line / kLines * kSplit + rank, column = line % kLines * 64;
    if (row < rows && column < k) prefetch_line(corner + row * stride + column);
  }
}

// One lane's part in copying kRows rows of a matrix, to the rows of a stage from kFirst on.
// One instruction of the warp copies kRowsPerCopy whole rows.
template <int kRowsPerCopy, int kFirst, int kRows, int kTwist = 1>
struct Source {
  enum { kVectors = 32 / kRowsPerCopy };
  static_assert(kVectors % 8 == 0, "the swizzle needs 8 vectors");

  const Element* start;
  i64 stride;
  int rows_left;

  __device__ Source(const Element* corner, i64 row_stride, int rows)
      : start(held(corner + lane_index() / kVectors * row_stride)),
        stride(held(kRowsPerCopy * row_stride)),
        rows_left(held(rows - lane_index() / kVectors)) {}

  // `column` is this lane's. Rows past the matrix keep old bytes. They reach only sums that are never stored.
  __device__ void copy(u32 stage, int column, int k) const {
    const Element* from = start + column;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerCopy, from += stride) {
      const u32 to = stage + in_stage<kVectors, kTwist>(kFirst + row + lane_index() / kVectors, lane_index() % kVectors);
      copy_async(to, from, row < rows_left, column < k);
    }
  }
};
