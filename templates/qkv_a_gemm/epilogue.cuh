// The end of every CUDA variant: add up the shares of K, and store. A fragment is 16 weight rows by 8 tokens.
#pragma once
#include "common/cluster.cuh"
#include "common/mma.cuh"

// A block's corner of the output. `rows` and `tokens` count what is both in the tile and in the matrix.
template <Dtype kDtype>
struct OutputTile {
  Element* corner;
  i64 stride;
  int rows, tokens;

  // Transposes the fragment so that four lanes write one token's whole 32-byte sector. `rows` is a multiple of 4.
  __device__ void store(int row_tile, int token_tile, float4 sums) const {
    const int lane = lane_index();
    const bool odd = lane % 2;
    const u32 upper = transpose(pack<kDtype>(sums.x, sums.y)), lower = transpose(pack<kDtype>(sums.z, sums.w));
    const u32 traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 1);
    const int token = 8 * token_tile + lane / 4, row = 16 * row_tile + 8 * odd + 2 * (lane & 2);
    if (token < tokens && row < rows) {
      *reinterpret_cast<uint2*>(corner + token * stride + row) = odd ? uint2{traded, lower} : uint2{upper, traded};
    }
  }
};

// Adds kShares partial fragments from each of a cluster's kSplit blocks. The fragments are dealt out to the blocks in
// turn, and every share goes straight to its owner's inbox. The owner adds them in a fixed order, so two runs give
// equal bits. The block's first kWarps warps take part.
template <int kRowTiles, int kTokenTiles, int kShares, int kSplit, int kWarps>
struct SplitSum {
  static constexpr int kFragments = kRowTiles * kTokenTiles;

  float4 inbox[cdiv(kFragments, kSplit)][kSplit * kShares][32];
  Barrier arrived;

  static __device__ int rank() { return kSplit > 1 ? blockIdx.x : 0; }
  static __device__ int owned() { return cdiv(kFragments - rank(), kSplit); }

  // Every thread of the block calls this early, so that the cluster barrier is long past when `begin` waits for it.
  __device__ void open() {
    if constexpr (kSplit > 1) {
      if (threadIdx.x == 0) {
        arrived.init(1);
        arrived.arrive_expecting(owned() * (kSplit - 1) * kShares * sizeof(inbox[0][0]));
        fence_barrier_init();
      }
      arrive_at_cluster();
    }
  }

  __device__ void begin() {
    if constexpr (kSplit > 1) wait_for_cluster();
  }

  __device__ void send(int row_tile, int token_tile, int share, float4 sums) {
    const int fragment = token_tile * kRowTiles + row_tile, owner = fragment % kSplit;
    float4* slot = &inbox[fragment / kSplit][rank() * kShares + share][lane_index()];
    if (owner == rank()) *slot = sums;
    else if constexpr (kSplit > 1) send_to_block(slot, sums, arrived, owner);
  }

  template <class Output>
  __device__ void finish(int warp, const Output& output) {
    sync_threads<1, 32 * kWarps>();
    if constexpr (kSplit > 1) arrived.wait(0);
#pragma unroll
    for (int turn = 0; turn < cdiv(cdiv(kFragments, kSplit), kWarps); ++turn) {
      const int slot = turn * kWarps + warp, fragment = slot * kSplit + rank();
      if (fragment >= kFragments) break;
      float4 total = inbox[slot][0][lane_index()];
#pragma unroll
      for (int share = 1; share < kSplit * kShares; ++share) {
        const float4 part = inbox[slot][share][lane_index()];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      output.store(fragment % kRowTiles, fragment / kRowTiles, total);
    }
  }
};
