// How one thread fills a block's ring by TMA, where the kSplit blocks of a cluster take steps of K in turn.
#pragma once
#include "common/copy.cuh"
#include "common/tma.cuh"

// Gets memory working before the barriers and tensor maps are ready. The blocks that share these rows deal them out.
// The block's first kWarps warps take part, for kLinesAhead lines of each row. `stride` and `k` count Elements.
template <int kLinesAhead, int kSplit, int kWarps>
__device__ inline void prefetch_weights(const Element* corner, i64 stride, u32 rows, u32 k, u32 rank) {
  const u32 blocks = gridDim.y * kSplit, block = blockIdx.y * kSplit + rank;
  const u32 column = threadIdx.x % kLinesAhead * 64, rows_at_once = 32 * kWarps / kLinesAhead * blocks;
#pragma unroll 1
  for (u32 row = block + threadIdx.x / kLinesAhead * blocks; row < rows && column < k; row += rows_at_once) {
    prefetch_line(corner + row * stride + column);
  }
}

// Stages of `boxes` tiles. Both loading warps run one copy of `fill`, so the second finds it in the instruction cache.
struct Ring {
  char* tiles;
  u32 tile_bytes;
  int boxes;

  template <int kRows, int kBoxes>
  __device__ Ring(Tile<kRows> (*stages)[kBoxes])
      : tiles(reinterpret_cast<char*>(stages)), tile_bytes(sizeof(Tile<kRows>)), boxes(kBoxes) {}

  // A stage has kTileK columns. The rest of a tile keeps old bytes, which reach only sums that are never stored.
  template <int kStages, int kTileK, int kSplit>
  __device__ void fill(Barrier* filled, Barrier* drained, const TensorMap& map, int row, int rows, int k,
                       u32 rank) const {
    Position at;
#pragma unroll 1
    for (int column = rank * kTileK; column < k; column += kTileK * kSplit, at.advance<kStages>()) {
      // Nothing drains before the previous kernel ends, and that may take longer than a barrier is willing to wait.
      if (at.stage == 0 && at.parity) wait_for_previous_kernel();
      drained[at.stage].wait(at.parity ^ 1);
      filled[at.stage].arrive_expecting(rows * boxes * 128);
#pragma unroll
      for (int box = 0; box < boxes; ++box) {
        tma_load(tiles + (at.stage * boxes + box) * tile_bytes, map, row, column + kTileK / boxes * box, filled[at.stage]);
      }
    }
  }
};
