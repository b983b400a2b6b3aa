// Selects the k largest of more than k keys, in a cluster. It follows the constants of radix.cu.j2.
#pragma once

constexpr int kWarps = kThreads / 32, kPasses = 3, kBins = 2048, kMostPicks = 4096;
constexpr int kItemGroup = 4;  // a short row skips this many of a thread's items at a time
static_assert(kItems <= 32 && kItems % kItemGroup == 0, "a lane keeps the ballot of one item");

__device__ constexpr int digit_shift(int pass) { return pass == 0 ? 21 : pass == 1 ? 10 : 0; }
__device__ constexpr u32 digit_count(int pass) { return pass < 2 ? kBins : kBins / 2; }

__device__ inline int block_rank() { return blockIdx.x % kBlocks; }

// Keys in the whole cluster, and those of them in the blocks before this one.
struct Count {
  int all, before;

  __device__ Count operator+(Count other) const { return {all + other.all, before + other.before}; }
  __device__ Count in_lane(int lane) const {
    return {__shfl_sync(kAllLanes, all, lane), __shfl_sync(kAllLanes, before, lane)};
  }
  static __device__ Count of(const int* counter) {
    if constexpr (kBlocks == 1) return {*counter, 0};
    Count count = {};
#pragma unroll
    for (int rank = 0; rank < kBlocks; ++rank) {
      const int own = *in_block(counter, rank);
      count = count + Count{own, rank < block_rank() ? own : 0};
    }
    return count;
  }
};

// What is known of the k-th key.
struct Cut {
  u32 prefix;        // its leading digits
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

// A thread's keys. In each round a warp has 32 * items neighbouring places, and the blocks' places follow each other.
struct Items {
  u32 keys[kItems];
  int rounds, items;

  __device__ explicit Items(int length) {
    rounds = cdiv(length, kBlocks * kThreads * kItems);
    items = kItemGroup * cdiv(length, kBlocks * kThreads * kItemGroup * rounds);
  }
  __device__ int warp_start(int round) const {
    return ((block_rank() * rounds + round) * kWarps + threadIdx.x / 32) * 32 * items;
  }

  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i % kItemGroup == 0 && i >= items) break;
      visit(i);
    }
  }

  // Places past the end get the least key. They are never picked, because ties go to the lower place.
  template <class Source>
  __device__ void load(Source source, int length, int round) {
    const int first = warp_start(round), end = min(32 * items, length - first) - lane_index();
    const u32* words = source.words + first + lane_index();
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = load_word(words + 32 * i, 32 * i < end, Source::kLeast);
    for_each([&](int i) { keys[i] = Source::key(keys[i]); });
  }

  // Turns the layout round: lane i gets a bit for each of the 32 neighbouring places that are item i.
  template <class Test>
  __device__ u32 marks(Test test) {
    u32 own = 0;
    for_each([&](int i) {
      const u32 ballot = __ballot_sync(kAllLanes, test(keys[i]));
      own = lane_index() == i ? ballot : own;
    });
    return own;
  }
};

// Lies in shared memory.
struct Selection {
  // The greatest digit has the last bin. Keys with another prefix are counted beyond it, which spares a branch.
  alignas(16) int bins[kPasses][kBins + 4];
  int groups[kPasses][32];  // sums of 64 bins each
  int picks[kMostPicks];
  u32 warp_counts[2][kWarps];
  Cut cut;

  __device__ void clear() {
    for (int i = threadIdx.x; i < sizeof(bins) / 16; i += kThreads) reinterpret_cast<int4*>(bins)[i] = {};
    __syncthreads();
  }

  // Calls store(i, place) for each i below k, in some block. The places ascend with i.
  template <class Source, class Store>
  __device__ void run(Source source, int length, int k, Store store) {
    Items own(length);
    Cut found = {0, k};
    int shift;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      shift = digit_shift(pass);
      const u32 digits = digit_count(pass), least = found.prefix * digits;
      int* counters = &bins[pass][kBins - digits];
#pragma unroll 1
      for (int round = 0; round < own.rounds; ++round) {
        if (pass == 0 || own.rounds > 1) own.load(source, length, round);
        own.for_each([&](int i) { atomicAdd(counters + min((own.keys[i] >> shift) - least, digits), 1); });
      }
      found = narrowed(found, pass);
      if (found.tied.all == found.wanted) break;
    }
    if constexpr (kBlocks > 1) arrive_at_cluster();

    const bool splits_ties = found.tied.all > found.wanted;
    const u32 threshold = found.prefix << shift;
    if (!splits_ties) found.pass_over(found.tied);
    int above = found.above_before, tied = splits_ties ? found.tied.before : 0;
#pragma unroll 1
    for (int round = 0; round < own.rounds; ++round) {
      if (own.rounds > 1) own.load(source, length, round);
      const u32 sure = own.marks([&, least = threshold + splits_ties](u32 key) { return key >= least; });
      const u32 ties = splits_ties ? own.marks([&](u32 key) { return key == threshold; }) : 0;
      const uint2 counts = scan(__popc(sure) | __popc(ties) << 16, round);
      const int ties_before = tied + (counts.x >> 16);
      const int first = above + (counts.x & 0xffff) + min(ties_before, found.wanted);
      deliver(first, own.warp_start(round) + 32 * lane_index(), sure, ties, found.wanted - ties_before, store);
      above += counts.y & 0xffff, tied += counts.y >> 16;
    }
    if constexpr (kBlocks > 1) wait_for_cluster();  // peers may still be reading this block's histograms
  }

 private:
  // From the whole cluster, once it has counted: the cut with one more digit.
  __device__ Cut narrowed(Cut old, int pass) {
    const int warp = threadIdx.x / 32, lane = lane_index();
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < 32 / kWarps; ++turn) {
      const int group = turn * kWarps + warp;
      const int2 pair = reinterpret_cast<const int2*>(bins[pass])[32 * group + lane];
      if (const int sum = __reduce_add_sync(kAllLanes, pair.x + pair.y); lane == 0) groups[pass][group] = sum;
    }
    if constexpr (kBlocks > 1) sync_cluster();
    else __syncthreads();
    if (warp == 0) {
      const int top = 64 * (31 - old.find(Count::of(&groups[pass][31 - lane]))) + 63;
      const Count upper = Count::of(&bins[pass][top - 2 * lane]), lower = Count::of(&bins[pass][top - 2 * lane - 1]);
      const int pair = old.find(upper + lower);
      old.tied = upper.in_lane(pair);
      const bool is_lower = old.tied.all < old.wanted;
      if (is_lower) old.pass_over(old.tied), old.tied = lower.in_lane(pair);
      old.prefix = (old.prefix + 1) * digit_count(pass) - (kBins - (top - 2 * pair - is_lower));
      if (lane == 0) cut = old;
    }
    __syncthreads();
    return cut;
  }

  // From the whole block: the sum over the threads before this one, and over all.
  __device__ uint2 scan(u32 value, int round) {
    const u32 running = running_sum(value), warp = threadIdx.x / 32;
    if (lane_index() == 31) warp_counts[round % 2][warp] = running;
    __syncthreads();
    const u32 count = lane_index() < kWarps ? warp_counts[round % 2][lane_index()] : 0;
    return {running - value + __reduce_add_sync(kAllLanes, lane_index() < warp ? count : 0),
            __reduce_add_sync(kAllLanes, count)};
  }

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
