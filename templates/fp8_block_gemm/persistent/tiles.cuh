// Which tiles a block of persistent.cu.j2 gets. The clusters take them in turn: down a band of tokens, then across.
#pragma once

struct Tiles {
  static constexpr u32 kTall = kTileM * kWeightSharers, kWide = kTileN * kTokenSharers, kHeight = cdiv(kBand, kTall);

  u32 down, across, next = blockIdx.x / kCluster;
  int token, row;  // the corner of this block's tile. One block of a pair may lie wholly outside the matrix.

  __device__ Tiles(u32 m, u32 n) : down((m + kTall - 1) / kTall), across((n + kWide - 1) / kWide) {}

  static __device__ u32 rank() { return blockIdx.x % kCluster; }

  // False when none is left.
  __device__ bool advance() {
    if (next >= down * across) return false;
    const u32 top = next / (kHeight * across) * kHeight, place = next - top * across, height = min(down - top, kHeight);
    token = (top + place % height) * kTall + rank() % kWeightSharers * kTileM;
    row = place / height * kWide + rank() % kTokenSharers * kTileN;
    next += gridDim.x / kCluster;
    return true;
  }
};
