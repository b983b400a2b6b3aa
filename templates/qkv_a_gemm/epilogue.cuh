// The end of every CUDA variant: add up the shares of K, and store.
// A fragment is 16 weight rows by 8 tokens, or 16 tokens by 8 weight rows where the tokens are the tall operand.
#pragma once
#include "common/cluster.cuh"
#include "common/copy.cuh"
#include "common/mma.cuh"

// Lets the next kernel start, so that its first reads keep memory busy while this one drains. A kernel that starts so
// gets its SMs in no fixed order, which parts the blocks that share weights and costs more than it gains.
__device__ inline void finished_loading() {
  if (gridDim.y == 1) let_next_kernel_start();
}

// A block's part of the output. Made before the main loop, so that little is left to do after it.
template <Dtype kDtype, bool kTokensTall>
class OutputTile {
  Element* start;         // this lane's four values of the first fragment
  i64 stride;
  int rows, tokens;       // how many lie at or after `start`, in both the tile and the matrix

 public:
  // `tile_rows` is a multiple of 4.
  __device__ OutputTile(Element* corner, i64 out_stride, int tile_rows, int tile_tokens) {
    const int lane = lane_index(), half = 8 * (lane % 2);
    const int token = lane / 4 + (kTokensTall ? half : 0), row = 2 * (lane & 2) + (kTokensTall ? 0 : half);
    start = held(corner + token * out_stride + row);
    stride = held(out_stride);
    rows = held(tile_rows - row);
    tokens = held(tile_tokens - token);
  }

  // Neighbouring lanes trade halves, so that each writes 8 bytes of one token.
  __device__ void store(int tall_tile, int wide_tile, float4 sums) const {
    const bool odd = lane_index() % 2;
    u32 upper = pack<kDtype>(sums.x, sums.y), lower = pack<kDtype>(sums.z, sums.w);
    if constexpr (!kTokensTall) upper = transpose(upper), lower = transpose(lower);
    const u32 traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 1);
    const int token = kTokensTall ? 16 * tall_tile : 8 * wide_tile, row = kTokensTall ? 8 * wide_tile : 16 * tall_tile;
    store_pair(start + token * stride + row, odd ? traded : upper, odd ? lower : traded, token < tokens && row < rows);
  }
};

// Adds kShares partial fragments from each of a cluster's kSplit blocks. The fragments are dealt out to the blocks in
// turn, and every share goes straight to its owner's inbox. The owner adds them in a fixed order, so two runs give
// equal bits. The block's first kWarps warps take part.
template <int kTallTiles, int kWideTiles, int kShares, int kSplit, int kWarps>
struct SplitSum {
  static constexpr int kFragments = kTallTiles * kWideTiles;

  float4 inbox[cdiv(kFragments, kSplit)][kSplit * kShares][32];
  Barrier arrived;

  static __device__ u32 rank() { return kSplit > 1 ? blockIdx.x : 0; }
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

  __device__ void send(u32 tall_tile, u32 wide_tile, u32 share, float4 sums) {
    // The part that is known at compile time is divided apart, so that a warp's sends share their address arithmetic.
    const u32 before = wide_tile * kTallTiles, rest = before % kSplit + tall_tile, owner = rest % kSplit;
    float4* slot = &inbox[rest / kSplit][rank() * kShares + share][lane_index()];
    const u32 index = before / kSplit * (sizeof(inbox[0]) / sizeof(float4));
    if constexpr (kSplit > 1) send_to_block(slot, index, sums, arrived, owner, owner == rank());
    else slot[index] = sums;
  }

  template <class Output>
  __device__ void finish(u32 warp, const Output& output) {
    constexpr int kSlots = cdiv(kFragments, kSplit), kTurns = cdiv(kSlots, kWarps);
    sync_threads<1, 32 * kWarps>();
    if constexpr (kSplit > 1) arrived.wait(0);
    if (warp >= kSlots) return;
    float4 totals[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto& shares = inbox[min(turn * kWarps + warp, kSlots - 1u)];
      float4& total = totals[turn] = shares[0][lane_index()];
#pragma unroll
      for (int share = 1; share < kSplit * kShares; ++share) {
        const float4 part = shares[share][lane_index()];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
    }
    // A fragment past the last lies outside the tile, so `store` drops it.
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const u32 fragment = (turn * kWarps + warp) * kSplit + rank();
      output.store(fragment % kTallTiles, fragment / kTallTiles, totals[turn]);
    }
  }
};
