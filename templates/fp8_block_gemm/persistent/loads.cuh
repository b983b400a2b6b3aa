// What the loading warps of persistent.cu.j2 do.
#pragma once

// From one warpgroup of each block. It gets memory working on the first run before the tensor maps are ready.
__device__ inline void prefetch_rows(const char* matrix, i64 stride, u32 rows, u32 k) {
  const u32 row = blockIdx.x + threadIdx.x / kRun * gridDim.x, column = threadIdx.x % kRun * kBlock;
  if (row < rows && column < k) prefetch_line(matrix + row * stride + column);
}

// TMA is slow to fill in the rows past a matrix's end, so its last box has a map of its own, with just the rows that
// exist. The rest of that stage is junk, which reaches only results that are dropped.
struct Operand {
  const TensorMap &map, &last_map;
  int rows;
};

// From a whole warp, whose addresses can then stay in uniform registers.
// This block loads its share of each tile for all kSharers blocks that use it.
template <int kSharers, int kRows>
__device__ inline void fill_ring(Shared& shared, Tile<kRows> (&ring)[kStages], Operand operand, Tiles tiles,
                                 int Tiles::*corner, int k) {
  constexpr int kShare = kRows / kSharers;
  const int first = Tiles::rank() % kSharers * kShare;
  Position at;
  while (tiles.advance()) {
    const int top = tiles.*corner, rows = min(max(operand.rows - top, 0), kRows);
    // This loop sets the pace of a small tile, so each case has a copy of it.
    const auto fill = [&](const TensorMap* map) {
#pragma unroll 1
      for (int column = 0; column < runs_in(k) * kRun * kBlock; column += kBlock, at.advance<kStages>()) {
        Barrier& filled = shared.filled[at.stage];
        shared.drained[at.stage].wait(at.parity ^ 1);
        if (!elect_one()) continue;
        filled.arrive_expecting(rows * kBlock);
        if (map) tma_load(ring[at.stage].elements[first], *map, {0, top + first, column}, filled, kSharers > 1 ? 3 : 0);
      }
    };
    if (rows - first >= kShare) fill(&operand.map);
    else if (rows > first) fill(&operand.last_map);
    else fill(nullptr);
  }
  let_next_kernel_start();
  // The other block's warps still arrive at this one's barriers.
#pragma unroll 1
  for (int i = 0; i < (kSharers > 1 ? kStages : 0); ++i, at.advance<kStages>()) {
    shared.drained[at.stage].wait(at.parity ^ 1);
  }
}

struct ScaleSource {
  Scales of_tokens, of_weights;
  int m, n, k;

  // Starts copying a tile's scales from block `first` on. Eight of the kThreads threads take a row's kChunk scales.
  template <int kThreads>
  __device__ void copy(BlockScales (&chunk)[kChunk], const Tiles& tile, int first) const {
    constexpr int kRowsAtOnce = kThreads / kChunk;
    const int place = threadIdx.x % kThreads / kChunk, block = first + threadIdx.x % kChunk, token = tile.token + place;
    const bool inside = block * kBlock < k;
    const int tokens_left = inside ? m - token : 0;
    const float* next = of_tokens.global + token * of_tokens.stride + block * of_tokens.step;
    BlockScales& to = chunk[threadIdx.x % kChunk];
#pragma unroll 16
    for (int i = 0; i < kTileM; i += kRowsAtOnce, next = held(next + kRowsAtOnce * of_tokens.stride)) {
      Scales{next}.copy(to.tokens + i + place, 0, 0, i < tokens_left);
    }
#pragma unroll 1
    for (int group = place; group < kGroups; group += kRowsAtOnce) {
      const u32 row = tile.row + group * kGroup;
      of_weights.copy(to.weights + group, row / kBlock, block, inside && row < n);
    }
  }
};

// From the multiplying warps, which are idle then. One warp's copies would queue behind a whole ring.
__device__ inline void copy_first_scales(Shared& shared, const ScaleSource& source, Tiles tiles) {
  tiles.advance();
  source.copy<32 * kMathWarps>(shared.scales[0], tiles, 0);
  commit_copies();
}

// From one warp: every later chunk.
__device__ inline void fill_scales(Shared& shared, const ScaleSource& source, Tiles tiles) {
  Position at;
  for (bool is_first = true; tiles.advance();) {
#pragma unroll 1
    for (int first = 0; first * kBlock < source.k; first += kChunk, at.advance<2>(), is_first = false) {
      shared.scales_drained[at.stage].wait(at.parity ^ 1);
      if (!is_first) source.copy<32>(shared.scales[at.stage], tiles, first);
      shared.scales_filled[at.stage].arrive_after_copies();
    }
  }
  commit_copies();
  wait_for_copies<0>();
}
