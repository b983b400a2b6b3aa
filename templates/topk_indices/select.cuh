// Selects the k largest of more than k scores, in a cluster. It follows the template's constants.
#pragma once
#include "topk_indices/scores.cuh"
#include "topk_indices/cut.cuh"

constexpr int kMostPicks = 4096;

// Lies in shared memory. Two rounds take turns at it, so that each needs only one barrier.
struct BlockScan {
  u32 warp_counts[2][kWarps];

  // From the whole block: the sum over the threads before this one, and over all.
  __device__ uint2 operator()(u32 value, int round) {
    const u32 running = running_sum(value), warp = threadIdx.x / 32;
    if (lane_index() == 31) warp_counts[round % 2][warp] = running;
    __syncthreads();
    const u32 count = lane_index() < kWarps ? warp_counts[round % 2][lane_index()] : 0;
    return {running - value + __reduce_add_sync(kAllLanes, lane_index() < warp ? count : 0),
            __reduce_add_sync(kAllLanes, count)};
  }
};

// Lies in shared memory. The whole block first calls cutter.prepare().
struct Selection {
  Cutter cutter;
  int picks[kMostPicks];
  BlockScan scan;

  // Calls store(i, place) for each i below k, in some block. The places ascend with i.
  // Long before that, a warp calls foresee(place) for every 32nd place of its first round.
  template <class Score, class Store, class Foresee>
  __device__ void run(const Score* scores, int length, int k, Store store, Foresee foresee) {
    const Samples samples(scores, length);
    Items<Score> own(scores, length);
    if (threadIdx.x < 32) {
      if (const Ruler ruler = Ruler::measure(samples, length, k); threadIdx.x == 0) cutter.ruler = ruler;
    }
    if (const int place = own.warp_start(0) + 32 * lane_index(); lane_index() < own.items && place < length) {
      foresee(place);
    }
    Cut cut = cutter.run(own, k);
    if constexpr (kCluster > 1) arrive_at_cluster();

    const bool splits_ties = cut.tied.all > cut.wanted;
    const float least = score_of(cut.prefix + splits_ties);
    if (!splits_ties) cut.pass_over(cut.tied);
    int above = cut.above_before, tied = splits_ties ? cut.tied.before : 0;
    own.for_each_round([&](int round) {
      const u32 sure = own.marks([&](float score) { return score >= least; });
      const u32 ties = splits_ties ? own.marks([&](float score) { return key_of(score) == cut.prefix; }) : 0;
      const uint2 counts = scan(__popc(sure) | __popc(ties) << 16, round);
      const int ties_before = tied + (counts.x >> 16);
      const int first = above + (counts.x & 0xffff) + min(ties_before, cut.wanted);
      deliver(first, own.warp_start(round) + 32 * lane_index(), sure, ties, cut.wanted - ties_before, store);
      above += counts.y & 0xffff, tied += counts.y >> 16;
    });
    if constexpr (kCluster > 1) wait_for_cluster();  // peers may still be reading this block's histograms
  }

 private:
  // From a whole warp. A thread's picks are the bits of `sure` and the lowest `ties_left` of `ties`, from `place` on.
  template <class Store>
  __device__ void deliver(int first, int place, u32 sure, u32 ties, int ties_left, Store store) {
    for (; ties && ties_left > 0; ties &= ties - 1, --ties_left) sure |= ties & -ties;
    int next = first;
    for (; sure; sure &= sure - 1) picks[next++] = place + __ffs(sure) - 1;
    __syncwarp();
    const int end = __shfl_sync(kAllLanes, next, 31);
    for (int i = __shfl_sync(kAllLanes, first, 0) + lane_index(); i < end; i += 32) store(i, picks[i]);
  }
};
