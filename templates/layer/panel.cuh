// The product in the layer's fused steps: gathered rows by a panel of weights that a warp holds in registers.
// The rows are the 16-row mma operand. It follows the template's kDtype, kTileM and kWarps.
#pragma once
#include "common/copy.cuh"
#include "layer/fragments.cuh"

static_assert(kTileM % 16 == 0 && kTileM <= 32 * kWarps, "whole fragments, and a thread for each row");

// A block's kTileM rows of a matrix. Which they are is in memory too, so it first copies those from `first` on, as
// they are in an even batch, and does not wait to find out.
template <int kVectors>
struct Gathered {
  uint4 rows[kTileM][kVectors + 4];  // the pitch spreads two rows over the banks
  int sources[kTileM];

  struct Matrix {
    const Element* global;
    i64 stride;
    int first, height;

    __device__ int guess(int row) const { return first + row < height ? first + row : -1; }
  };

  __device__ void start(const Matrix& matrix) {
#pragma unroll
    for (int top = 0; top < kTileM; top += 4 * kWarps) {
      if (const int row = top + threadIdx.x / 8; row < kTileM) copy(matrix, row, matrix.guess(row));
    }
    commit_copies();
  }

  // From the whole block, whose thread r has the source of row r, or -1 for zeros. Rows from `live` on are of no use.
  __device__ void finish(const Matrix& matrix, int source, int live) {
    if (threadIdx.x < kTileM) sources[threadIdx.x] = source;
    wait_for_copies<0>();
    if (!__syncthreads_or(threadIdx.x < live && source != matrix.guess(threadIdx.x))) return;
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < live; row += 4 * kWarps) {
      if (sources[row] != matrix.guess(row)) copy(matrix, row, sources[row]);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

 private:
  // From 8 neighbouring lanes.
  __device__ void copy(const Matrix& matrix, int row, int source) {
    const uint4* from = reinterpret_cast<const uint4*>(matrix.global + max(source, 0) * matrix.stride);
#pragma unroll
    for (int first = 0; first < kVectors; first += 8) {
      const int vector = first + threadIdx.x % 8;
      gather_async(shared_address(&rows[row][vector]), from + vector, source >= 0);
    }
  }
};

// Of 16 rows by 32 channels, lane 4 * g + q has the 8 channels from 8 * q on, in the rows g and g + 8.
struct Sums {
  float4 halves[2][2];  // by row, then by channel
};

// 32 channels by 32 * kSteps columns. Lane 4 * g + q has the 4 channels from 4 * g on, and of each 32 columns the 8
// from 8 * q on.
template <int kSteps>
struct Panel {
  uint4 channels[4][kSteps];

  // By the 16 rows from `top` on. The panel is the one with that `number` along a row.
  template <int kVectors>
  __device__ Sums multiply(const Gathered<kVectors>& gathered, int top, int number = 0) const {
    const int row = top + lane_index() / 4, part = 4 * kSteps * number + lane_index() % 4;
    return multiply([&](int down, int step) { return gathered.rows[row + 8 * down][4 * step + part]; });
  }

  // `columns(down, step)` gives this lane's 8 of those 32 columns, in the row g + 8 * down.
  template <class Columns>
  __device__ Sums multiply(Columns columns) const {
    float4 c[4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 upper = columns(0, step), lower = columns(1, step);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        mma<kDtype>(c[j], {upper.x, lower.x, upper.y, lower.y}, channels[j][step].x, channels[j][step].y);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        mma<kDtype>(c[j], {upper.z, lower.z, upper.w, lower.w}, channels[j][step].z, channels[j][step].w);
      }
    }
    return {{{{c[0].x, c[1].x, c[2].x, c[3].x}, {c[0].y, c[1].y, c[2].y, c[3].y}},
             {{c[0].z, c[1].z, c[2].z, c[3].z}, {c[0].w, c[1].w, c[2].w, c[3].w}}}};
  }
};
