// Lists the scores of a row that reach a sampled bar. It follows select.cuh.
#pragma once

// The keys that one warp samples from all along a row.
struct WarpSample {
  static constexpr int kMostEach = 4;
  static constexpr int kRank = 6;      // of the bar among them, in a row that is not too long for that
  static constexpr int kSharers = 4;   // warps that sample the same 64 bytes, which memory delivers whole
  u32 keys[kMostEach];
  int rank;

  // About `wanted` of the row's scores should reach the bar.
  __device__ WarpSample(const float* row, int length, float wanted) {
    const int warp = threadIdx.x / 32, each = min(int(kRank * float(length) / (32 * wanted)) + 1, kMostEach);
    const float step = float(length) / (32 * each * (kWarps / kSharers));
#pragma unroll
    for (int i = 0; i < kMostEach; ++i) {
      const int piece = ((32 * i + lane_index()) * (kWarps / kSharers) + warp / kSharers + 0.5f) * step;
      const int place = min(piece / 16 * 16 + warp % kSharers * (16 / kSharers), length - 1);
      keys[i] = key_of(load_score(row + place, i < each, kNan));
    }
    // Half the time, the r-th of n samples is reached by more than (r - 1/3) / n of the row.
    rank = min(int(ceilf(32 * each * wanted / length + 1.f / 3)), 32 * each);
  }

  // Strikes out the greatest keys until it meets the one of that rank.
  __device__ u32 bar() {
    u32 top;
    for (int left = rank; left > 0;) {
      u32 most = 0, struck = 0;
      for (u32 key : keys) most = max(most, key);
      top = __reduce_max_sync(kAllLanes, most);
      for (u32& key : keys) struck += key == top, key = key == top ? 0 : key;
      left -= __reduce_add_sync(kAllLanes, struck);
    }
    return top;
  }
};

// Lies in shared memory.
struct Sieve {
  SharedScore scores[kListed];
  int positions[kListed];
  alignas(16) u32 bars[kWarps];
  BlockScan scan;

  // From the whole block. Gives the list's length, or 0 if it had no room.
  __device__ int fill(const float* row, int length, int k) {
    // In ratio, nearly as far above k as below the room. A sample errs in ratio, and rounds its rank up.
    WarpSample sample(row, length, 0.875f * sqrtf(k * kListed));
    Items<float> own(row, length);
    const float bar = score_of(median(sample.bar()));
    int listed = 0;
    for (int round = 0; round < own.rounds; ++round) {
      if (round > 0) own.load(round);
      const int next = own.warp_start(round + 1) + 32 * lane_index();
      if (kAhead && lane_index() < own.items && next < length) prefetch_line(row + next);

      u32 reached = 0;
      own.for_each_item([&](int i) { reached += own.scores[i] >= bar; });
      const uint2 counts = scan(reached, round);
      if (listed + counts.y > kListed) return 0;
      append(own, round, bar, listed + __shfl_sync(kAllLanes, counts.x, 0));
      listed += counts.y;
    }
    __syncthreads();
    return listed;
  }

 private:
  // From the whole block: of the warps' bars.
  __device__ u32 median(u32 own_bar) {
    if (lane_index() == 0) bars[threadIdx.x / 32] = own_bar;
    __syncthreads();
    const u32 bar = bars[lane_index() % kWarps];
    int as_high = 0;
    for (u32 other : bars) as_high += other >= bar;
    return __reduce_max_sync(kAllLanes, 2 * as_high > kWarps ? bar : 0);
  }

  // From a whole warp, whose part of the list starts at `first`. NaN reaches no bar, so no place past the end does.
  __device__ void append(const Items<float>& own, int round, float bar, int first) {
    const u32 lanes_before = (1u << lane_index()) - 1;
    const int position = own.warp_start(round) + lane_index();
    own.for_each_item([&](int i) {
      const u32 reached = __ballot_sync(kAllLanes, own.scores[i] >= bar);
      const int place = first + __popc(reached & lanes_before);
      if (own.scores[i] >= bar) scores[place] = {own.scores[i]}, positions[place] = position + 32 * i;
      first += __popc(reached);
    });
  }
};
