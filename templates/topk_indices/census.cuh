// Counts the grades of a row, and finds the grade of its k-th score. It follows the template's constants.
#pragma once
#include "common/cluster.cuh"
#include "topk_indices/scales.cuh"

constexpr int kMostPicks = 4096, kMostRivals = 512;

// The blocks that share a row: the whole cluster, or its first block alone.
struct Team {
  int rank;
  bool is_alone;
};

// Rivals are the scores of the cut's grade. Far more than can be ranked or picked are not counted in full.
struct Cut {
  int grade, rivals, wanted;        // `wanted` of the rivals are picks
  int above_before, rivals_before;  // in the blocks before this one

  // If not, the first `wanted` rivals are picked: they are all of them, or they are equal.
  __device__ bool needs_ranking() const { return wanted < rivals && rivals <= kMostRivals; }
  __device__ int listed_rivals() const { return needs_ranking() ? rivals : wanted; }
};

// Lies in shared memory. A peer can be one pass ahead and no more, so two inboxes take turns.
struct Census {
  __device__ void prepare() {
    static_assert(kThreads >= kGrades / 4, "a thread clears four counts");
    if (threadIdx.x < kGrades / 4) reinterpret_cast<uint4*>(counts)[threadIdx.x] = {};
    if constexpr (kCluster > 1) {
      if (threadIdx.x == 0) delivered[0].init(1), delivered[1].init(1);
    }
  }

  __device__ auto counter() {
    return [this](u32 grade) { atomicAdd(&counts[grade], 1); };
  }

  // From the whole team, after each pass of counting. It clears the counts.
  __device__ Cut cut(Team team, int k, int pass) {
    __syncthreads();
    if (warp_index() == 0) {
      const Cut own = find(team, k, pass);
      if (threadIdx.x == 0) found = own;
    }
    __syncthreads();
    return found;
  }

 private:
  static constexpr int kEach = kGrades / 32, kCeiling = 8191, kSummands = 8;
  static_assert(kCeiling > kMostPicks + kMostRivals && kSummands * kCeiling < 1 << 16, "two sums share a word");

  alignas(16) int counts[kGrades];
  alignas(16) unsigned short reaching[2][kCluster][kGrades];  // a block's scores of each grade or a higher one
  Barrier delivered[2];
  Cut found;

  // Of this block, for eight grades in each lane.
  __device__ void take_counts(u32 (&reach)[kEach]) {
    uint4* own = reinterpret_cast<uint4*>(counts) + 2 * lane_index();
    const uint4 low = own[0], high = own[1];
    own[0] = own[1] = {};
    const u32 each[kEach] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    u32 sum = 0;
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) reach[i] = sum += each[i];
    const u32 higher = __reduce_add_sync(kAllLanes, sum) - running_sum(sum);
#pragma unroll
    for (u32& count : reach) count = min(count + higher, u32(kCeiling));
  }

  // Sends this block's `own` to all, and gives the sums of the cluster.
  __device__ void exchange(uint4 own, int own_rank, int pass, u32 (&reach)[kEach]) {
    const auto inbox = [&](int rank) { return reinterpret_cast<uint4*>(reaching[pass % 2][rank]) + lane_index(); };
    Barrier& barrier = delivered[pass % 2];
    if (lane_index() == 0) barrier.arrive_expecting(sizeof(reaching[0]));
#pragma unroll 4
    for (int turn = 0; turn < kCluster; ++turn) {
      const int rank = own_rank ^ turn;  // so that the blocks do not all send to the same one at a time
      send(address_in_block(inbox(own_rank), rank), own, address_in_block(&barrier, rank));
    }
    barrier.wait(pass / 2 % 2);
#pragma unroll
    for (u32& count : reach) count = 0;
#pragma unroll
    for (int first = 0; first < kCluster; first += kSummands) {
      u32 pairs[kEach / 2] = {};
#pragma unroll
      for (int rank = first; rank < min(first + kSummands, kCluster); ++rank) {
        const uint4 v = *inbox(rank);
        pairs[0] += v.x, pairs[1] += v.y, pairs[2] += v.z, pairs[3] += v.w;
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) reach[i] += pairs[i / 2] >> 16 * (i % 2) & 0xffff;
    }
  }

  // From a whole warp.
  __device__ Cut find(Team team, int k, int pass) {
    const int lane = lane_index();
    u32 reach[kEach];
    take_counts(reach);
    const auto pair = [&](int i) { return reach[2 * i] | reach[2 * i + 1] << 16; };
    if constexpr (kCluster > 1) {
      if (!team.is_alone) exchange({pair(0), pair(1), pair(2), pair(3)}, team.rank, pass, reach);
    }
    u32 enough = 0, least_surplus = ~0u, least_lack = k - 1;  // a negative difference wraps round, and is not the least
#pragma unroll
    for (u32 count : reach) {
      enough += count >= k;
      least_surplus = min(least_surplus, count - k), least_lack = min(least_lack, k - 1 - count);
    }
    const int grade = __reduce_add_sync(kAllLanes, enough) - 1, wanted = __reduce_min_sync(kAllLanes, least_lack) + 1;
    Cut cut = {grade, wanted + int(__reduce_min_sync(kAllLanes, least_surplus)), wanted, 0, 0};
    if (kCluster > 1 && team.rank > 0) {
      const auto before = [&](int least) {
        const bool has_any = lane < team.rank && least < kGrades;
        return int(__reduce_add_sync(kAllLanes, has_any ? u32(reaching[pass % 2][lane][least]) : 0u));
      };
      cut.above_before = before(grade + 1);
      cut.rivals_before = before(grade) - cut.above_before;
    }
    return cut;
  }
};
