// Finds the k-th of a cluster's scores. It follows scores.cuh.
#pragma once

// Keys in the whole cluster, and those of them in the blocks before this one.
struct Count {
  int all, before;

  __device__ Count operator+(Count other) const { return {all + other.all, before + other.before}; }
  __device__ Count in_lane(int lane) const {
    return {__shfl_sync(kAllLanes, all, lane), __shfl_sync(kAllLanes, before, lane)};
  }
  __device__ void add(int count, bool is_before) { all += count, before += is_before ? count : 0; }
};

// What is known of the k-th key.
struct Cut {
  u32 prefix;        // its bin, its leading digits, or in the end the key itself
  int wanted;        // of the keys with that prefix
  int above_before;  // keys with a greater prefix, in the blocks before this one
  Count tied;        // keys with that prefix

  __device__ void pass_over(Count above) { wanted -= above.all, above_before += above.before; }

  // Of the warp's 32 counts, which go from the greatest keys down: the lane of the one that holds the cut.
  __device__ int find(Count own) {
    const int lane = __popc(__ballot_sync(kAllLanes, running_sum(own.all) < wanted));
    const bool is_above = lane_index() < lane;
    pass_over({__reduce_add_sync(kAllLanes, is_above ? own.all : 0),
               __reduce_add_sync(kAllLanes, is_above ? own.before : 0)});
    return lane;
  }
};

// A short list of keys in the registers of one warp. Past its end are zeros, which are below every key.
constexpr int kMostRivals = 128;
struct Rivals {
  u32 keys[kMostRivals / 32];

  static __device__ int place(int j) { return 32 * j + lane_index(); }
  __device__ Rivals(const u32* list, int count) {
    for (int j = 0; j < kMostRivals / 32; ++j) keys[j] = place(j) < count ? list[place(j)] : 0;
  }

  // Of term(key, place).
  template <class Term>
  __device__ u32 sum(Term term) const {
    u32 own = 0;
    for (int j = 0; j < kMostRivals / 32; ++j) own += term(keys[j], place(j));
    return __reduce_add_sync(kAllLanes, own);
  }
};

// Lies in shared memory. Pass 0 bins by a ruler, and passes 1 to 3 by digits of the keys.
// Peers may still read one pass's histogram while this block counts the next, so two of them take turns.
struct Cutter {
  static constexpr int kPasses = 4;

  alignas(16) int bins[2][kBins + 4];       // keys with another prefix are counted past the end, which spares a branch
  alignas(16) u32 groups[2][kCluster][32];  // sums of 64 bins each
  alignas(16) u32 rivals[kMostRivals];      // the keys in the ruler's bin of the cut, block after block
  Barrier summed[kPasses], listed;
  Ruler ruler;
  Cut cut;
  int own_rivals;

  __device__ void prepare() {
    clear(0);
    if (threadIdx.x > 0) return;
    own_rivals = 0;
    if constexpr (kCluster > 1) {
      for (Barrier& barrier : summed) barrier.init(1), barrier.arrive_expecting(sizeof(groups[0]));
      listed.init(1);
      fence_barrier_init();
    }
  }

  // Peers may go on reading this block's histograms until they next arrive at the cluster's barrier.
  __device__ Cut run(auto& own, int k) {
    if constexpr (kCluster > 1) arrive_at_cluster();
    __syncthreads();
    const Ruler own_ruler = ruler;
    own.for_each_score([&](float score) { atomicAdd(&bins[0][own_ruler.bin(score)], 1); }, true);
    if constexpr (kCluster > 1) wait_for_cluster();
    const Cut rough = narrowed({0, k}, 0, 0);
    return rough.tied.all <= kMostRivals ? among_rivals(own, own_ruler, rough) : by_digits(own, k);
  }

 private:
  __device__ void clear(int pass) {
    for (int i = threadIdx.x; i < kBins / 4; i += kThreads) reinterpret_cast<int4*>(bins[pass % 2])[i] = {};
  }

  // From the whole cluster, once it has counted: the cut in one bin. Its prefix is that bin plus `first_prefix`.
  __device__ Cut narrowed(Cut old, int pass, u32 first_prefix) {
    const int warp = threadIdx.x / 32, lane = lane_index(), own_rank = block_rank();
    const int2* pairs = reinterpret_cast<const int2*>(bins[pass % 2]);
    __syncthreads();
    if (warp < 8) {
      const auto sum = [&](int i) {
        const int2 pair = pairs[32 * (4 * warp + i) + lane];
        return __reduce_add_sync(kAllLanes, u32(pair.x + pair.y));
      };
      const uint4 sums = {sum(0), sum(1), sum(2), sum(3)};
      uint4* to = reinterpret_cast<uint4*>(groups[pass % 2][own_rank]) + warp;
      if (kCluster == 1 && lane == 0) *to = sums;
      if (kCluster > 1 && lane < kCluster) {
        send(address_in_block(to, lane), sums, address_in_block(&summed[pass], lane));
      }
    }
    if constexpr (kCluster == 1) __syncthreads();
    if (warp == 0) {
      if constexpr (kCluster > 1) summed[pass].wait(0), acquire_from_cluster();
      Count group = {}, upper = {}, lower = {};
#pragma unroll
      for (int rank = 0; rank < kCluster; ++rank) group.add(groups[pass % 2][rank][31 - lane], rank < own_rank);
      const int top_pair = 32 * (31 - old.find(group)) + 31;
#pragma unroll
      for (int rank = 0; rank < kCluster; ++rank) {
        const int2 pair = (kCluster > 1 ? in_block(pairs, rank) : pairs)[top_pair - lane];
        upper.add(pair.y, rank < own_rank), lower.add(pair.x, rank < own_rank);
      }
      const int holder = old.find(upper + lower);
      old.tied = upper.in_lane(holder);
      const bool is_lower = old.tied.all < old.wanted;
      if (is_lower) old.pass_over(old.tied), old.tied = lower.in_lane(holder);
      old.prefix = first_prefix + 2 * (top_pair - holder) + !is_lower;
      if (lane == 0) cut = old;
    }
    __syncthreads();
    return cut;
  }

  // Every block gets all the keys of the bin, and ranks them.
  __device__ Cut among_rivals(auto& own, Ruler own_ruler, Cut rough) {
    const auto [count, before] = rough.tied;
    own.for_each_score([&](float score) {
      if (own_ruler.bin(score) == rough.prefix) rivals[before + atomicAdd(&own_rivals, 1)] = key_of(score);
    });
    __syncthreads();
    if constexpr (kCluster > 1) {
      const int sent = own_rivals, rank = threadIdx.x % kCluster;
      if (threadIdx.x == 0) listed.arrive_expecting(4 * (count - sent));
      for (int i = before + threadIdx.x / kCluster; i < before + sent; i += kThreads / kCluster) {
        if (rank == block_rank()) break;
        send(address_in_block(&rivals[i], rank), rivals[i], address_in_block(&listed, rank));
      }
      listed.wait(0);
    }
    const Rivals all(rivals, count);
#pragma unroll 2
    for (int place = threadIdx.x / 32; place < count; place += kWarps) {
      const u32 key = rivals[place];
      if (all.sum([&](u32 other, int i) { return other + (i < place) > key; }) != rough.wanted - 1) continue;
      // Four counts in one sum: of greater keys and of equal ones, in all blocks and in those before this one.
      const u32 bytes = all.sum([&](u32 other, int i) {
        return (other > key ? 1 : other == key ? 1 << 16 : 0) * (i < before ? 0x101 : 1);
      });
      Cut exact = {key, rough.wanted, rough.above_before, {int(bytes >> 16 & 255), int(bytes >> 24)}};
      exact.pass_over({int(bytes & 255), int(bytes >> 8 & 255)});
      if (lane_index() == 0) cut = exact;
    }
    __syncthreads();
    return cut;
  }

  // Digits of 11, 11 and 10 bits, for scores that the ruler cannot tell apart.
  __device__ Cut by_digits(auto& own, int k) {
    Cut found = {0, k};
#pragma unroll 1
    for (int pass = 1; pass < kPasses; ++pass) {
      const u32 shift = max(32 - 11 * pass, 0), digits = pass < 3 ? kBins : kBins / 2, first = found.prefix * digits;
      clear(pass);
      if constexpr (kCluster > 1) sync_cluster();  // racecheck takes no order from st.async
      else __syncthreads();
      own.for_each_score([&](float score) {
        const u32 digit = (key_of(score) >> shift) - first;
        atomicAdd(&bins[pass % 2][digit < digits ? digit : kBins], 1);
      });
      found = narrowed(found, pass, first);
    }
    return found;
  }
};
