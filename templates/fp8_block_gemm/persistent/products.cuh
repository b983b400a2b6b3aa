// What the multiplying warps of persistent.cu.j2 do. A block of K has one product for each slab.
// A warp issues only about one instruction in three cycles here, so each one between two products shows in the time.
#pragma once

using Product = float[kTileN / 2];
using Totals = Product[kSlabs];

// A lane's scales for one product.
struct LaneScales {
  float tokens[2], weights[kGroups];

  __device__ void read(const BlockScales& scales, u32 first_token) {
    tokens[0] = scales.tokens[first_token + lane_index() / 4];
    tokens[1] = scales.tokens[first_token + lane_index() / 4 + 8];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) weights[group] = scales.weights[group];
  }
};

struct Multiplier {
  static constexpr int kRowUnits = kBlock / 16;  // a descriptor's low word counts in 16 bytes

  Shared& shared;
  u32 warp;
  u32 tokens = describe(shared.tokens[0], warp / 4 * 64, 0), weights = describe(shared.weights[0], 0, 0);
  Position next;

  __device__ void start(Product& product, Position at, int slab) {
    const u32 a = tokens + (at.stage * kTileM + slab * 16 * kMathWarps) * kRowUnits;
    const u32 b = weights + at.stage * kTileN * kRowUnits;
    const u64 layout = describe(shared.tokens[0], 0, 0) >> 32 << 32;
    if (slab == 0) shared.filled[at.stage].wait_without_limit(at.parity);
    if (kTurns) wait_for_turn(warp / 4);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < kBlock / 32; ++slice) {
      wgmma(product, layout | (a + 2 * slice), layout | (b + 2 * slice), slice > 0);
    }
    wgmma_commit();
    if (kTurns) pass_turn(warp / 4);
  }

  template <int kStillRunning>
  __device__ void finish(Product& product, Position at, int slab, const LaneScales& scales, Totals& totals) {
    Product& total = totals[slab];
    float factors[2 * kGroups];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) factors[i] = scales.tokens[i % 2] * scales.weights[i / 2];
    pin(factors);
    wgmma_wait<kStillRunning>();
    pin(product);
    if (slab == kSlabs - 1 && lane_index() < kCluster) {
      if (kCluster > 1) shared.drained[at.stage].arrive_in_block(lane_index());
      else shared.drained[at.stage].arrive();
    }
#pragma unroll
    for (int i = 0; i < kTileN / 2; ++i) {
      total[i] = fmaf(product[i], factors[i / (kGroup / 2) * 2 + i / 2 % 2], total[i]);
    }
    pin(total);
  }

  // With kOverlap, each product but the last is scaled while the next one runs. Scales are then read one product early,
  // because a read is slow while products keep shared memory busy.
  template <int kBlocks>
  __device__ void run(const BlockScales* block_scales, Totals& totals) {
    constexpr int kCount = kBlocks * kSlabs, kBuffers = 1 + kOverlap;
    Product products[kBuffers];
    LaneScales scales[kCount];
    Position at[kBlocks];
    const auto read = [&](int i) { scales[i].read(block_scales[i / kSlabs], 16 * (i % kSlabs * kMathWarps + warp)); };
    if (kOverlap) read(0), read(1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int block = i / kSlabs, slab = i % kSlabs, ended = i - kOverlap;
      start(products[i % kBuffers], at[block] = next, slab);
      if (slab == kSlabs - 1) {
        if (kStages % kRun || block % kRun == kRun - 1) next.advance<kStages>();
        else ++next.stage;
      }
      if (ended < 0) continue;
      if (i + kOverlap < kCount) read(i + kOverlap);
      finish<kOverlap>(products[ended % kBuffers], at[ended / kSlabs], ended % kSlabs, scales[ended], totals);
    }
    if constexpr (kOverlap) finish<0>(products[1], at[kBlocks - 1], kSlabs - 1, scales[kCount - 1], totals);
  }

  // Up to two of the `runs` that are left. The end of a run holds up the smallest products most.
  __device__ void take_chunk(const BlockScales* scales, int runs, Totals& totals) {
    if (kOverlap && kSlabs == 1 && runs > 1) return run<kChunk>(scales, totals);
#pragma unroll 1
    for (int i = 0; i < min(runs, 2); ++i) run<kRun>(scales + i * kRun, totals);
  }
};
