// The blocks that move the queries into attention's rows, turn them, and take them through W_UK. It follows call.cuh.
//
// A block has kTileM rows of one head, and a slice of the latent space. It holds its W_UK before the previous kernel
// ends. The slices take turns at the rows' rotary channels. Each warp has 32 latent channels: see panel.cuh.
#pragma once
#include "layer/panel.cuh"
#include "layer/turner.cuh"

constexpr int kSlices = kLatent / (32 * kWarps), kSteps = kNope / 32;

using Head = Gathered<(kNope + kRope) / 8>;
struct Shared {
  Head head;
  int positions[kTileM];
};

// A lane's part of W_UK as it lies in memory, where the channels of one column are neighbours.
struct Absorber {
  Words<2> columns[kSteps][8];

  __device__ Absorber(const Call& call, int head, int first_channel) {
    const int corner = lane_index() % 4 * 8 * kLatent + first_channel + lane_index() / 4 * 4;
    const Element* from = call.w_uk + head * call.w_uk_stride + corner;
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) {
      columns[i / 8][i % 8].load(reinterpret_cast<const char*>(from + (i / 8 * 32 + i % 8) * kLatent));
    }
  }

  __device__ Panel<kSteps> transposed() const {
    Panel<kSteps> panel;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const auto pair = [&, j = i % 4, own = columns[i / 4]](int first) {
        return permute(own[first].at[j / 2], own[first + 1].at[j / 2], j % 2 ? kUpperHalves : kLowerHalves);
      };
      panel.channels[i % 4][i / 4] = {pair(0), pair(2), pair(4), pair(6)};
    }
    return panel;
  }
};

// `block` counts the slices of each head of each tile.
__device__ inline void absorb_rows(const Call& call, u32 block, int warp) {
  Shared& shared = dynamic_shared<Shared>();
  const int lane = lane_index();
  const u32 slice = block % kSlices, head = block / kSlices % call.heads;
  const int first_row = block / kSlices / call.heads * kTileM, live = min(call.rows() - first_row, kTileM);
  const int first_channel = 32 * (slice * kWarps + warp);
  const Absorber absorber(call, head, first_channel);
  const Turner turner(call);
  const Row own(call, first_row + min(int(threadIdx.x), live - 1));
  const Head::Matrix matrix = {call.x + head * (kNope + kRope), call.x_stride, first_row, call.tokens};

  wait_for_previous_kernel();
  shared.head.start(matrix);
  const Sequence sequence(call, own.sequence);
  let_next_kernel_start();
  const Panel<kSteps> panel = absorber.transposed();
  if (threadIdx.x < kTileM) shared.positions[threadIdx.x] = sequence.position(call, own.to_end);
  shared.head.finish(matrix, sequence.token(call, own.to_end), live);

#pragma unroll 1
  for (int top = 0; top < live; top += 16) {
    const Sums sums = panel.multiply(shared.head, top);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = top + 8 * lower + lane / 4;
      const uint2 left = rounded<kDtype>(sums.halves[lower][0]), right = rounded<kDtype>(sums.halves[lower][1]);
      u32* to = call.query_words(first_row + row, head) + first_channel / 2 + lane % 4 * 4;
      Words<4>{left.x, left.y, right.x, right.y}.store(to, row < live);
    }
  }
#pragma unroll 1
  for (int row = slice + threadIdx.x / 8 * kSlices; row < live; row += 4 * kWarps * kSlices) {
    turner.turn(call, reinterpret_cast<const uint2*>(shared.head.rows[row] + kNope / 8), shared.positions[row],
                reinterpret_cast<uint2*>(call.query_words(first_row + row, head) + kLatent / 2));
  }
}
