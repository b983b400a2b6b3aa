// The scores that a thread holds, and two ways to order them. It follows the template's constants.
#pragma once

constexpr int kWarps = kThreads / 32, kBins = 2048;
constexpr int kItemGroup = 4;  // a short row skips this many of a thread's items at a time
static_assert(kItems <= 32 && kItems % kItemGroup == 0, "a lane keeps the ballot of one item");

__device__ inline int block_rank() { return blockIdx.x % kCluster; }

// Keys are integers that sort as the scores do. Both zeros are one key, and NaN's is just below minus infinity's.
constexpr u32 kNan = 0xffffffff, kKeyOfNan = 0x007ffffe;
__device__ inline u32 key_of(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.f));
  return score != score ? kKeyOfNan : bits ^ (bits >> 31 | 0x80000000);
}
__device__ inline float score_of(u32 key) { return __uint_as_float(key ^ (~int(key) >> 31 | 0x80000000)); }

// A score in shared memory. A plain float is in global memory.
struct SharedScore {
  float value;
};

// The bits `other`, and no read, unless `inside`.
__device__ inline float load_score(const float* score, bool inside, u32 other = 0) {
  return __uint_as_float(load_word(score, inside, other));
}
__device__ inline float load_score(const SharedScore* score, bool inside, u32 other = 0) {
  return inside ? score->value : __uint_as_float(other);
}

// Scores at even steps along the row, in warp 0 alone.
struct Samples {
  static constexpr int kEach = 4;
  float scores[kEach];

  __device__ Samples(const auto* row, int length) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const u32 place = __umulhi((32 * i + lane_index()) * u32((1ull << 32) / (32 * kEach)), length);
      scores[i] = load_score(row + place, threadIdx.x < 32);
    }
  }
};

// Bins of equal width, over the range in which a sample expects the k-th score. The end bins take all the rest.
// Whatever the sample was, a greater score never gets a lower bin, and NaN gets bin 0.
struct Ruler {
  float slope, offset;

  // From a whole warp. With few picks, a lane's best sample is still almost surely below them in some lane.
  static __device__ Ruler measure(const Samples& samples, int length, int k) {
    constexpr float kSpans = 3.f;  // the best picks lie far above the best sample
    float least = __uint_as_float(kNan), most = least;
#pragma unroll
    for (float sample : samples.scores) {
      const float finite = fmaf(sample, 0.f, sample);  // or NaN, which fminf and fmaxf pass over
      least = fminf(least, finite), most = fmaxf(most, finite);
    }
    const float bottom = -max_of_lanes<1, 32>(4 * k < length ? -most : -least), half = max_of_lanes<1, 16>(most);
    const float top = fminf(half, __shfl_xor_sync(kAllLanes, half, 16));  // so that one outlier has no say
    const float slope = __fdividef(1.f / kSpans, fabsf(top - bottom));
    return {slope, -bottom * slope};
  }

  __device__ u32 bin(float score) const {
    return __float_as_uint(fmaf(__saturatef(fmaf(score, slope, offset)), kBins - 1, 0x1p23f)) - 0x4b000000;
  }
};

// In each round a warp has 32 * items neighbouring places, and the blocks' places follow each other.
template <class Score>
struct Items {
  const Score* row;
  int length, rounds, items;
  float scores[kItems];

  // Starts the loads of the first round.
  __device__ Items(const Score* row, int length) : row(row), length(length) {
    const int groups = cdiv(length, kCluster * kThreads * kItemGroup);
    rounds = cdiv(groups, kItems / kItemGroup);
    items = kItemGroup * (rounds > 1 ? cdiv(groups, rounds) : groups);
    load(0);
  }
  __device__ int warp_start(int round) const {
    return ((block_rank() * rounds + round) * kWarps + threadIdx.x / 32) * 32 * items;
  }

  // Each round in turn, with its scores at hand. Once, at the start, they are `fresh` from the constructor.
  template <class Visit>
  __device__ void for_each_round(Visit visit, bool fresh = false) {
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      if (fresh ? round > 0 : rounds > 1) load(round);
      visit(round);
    }
  }

  template <class Visit>
  __device__ void for_each_score(Visit visit, bool fresh = false) {
    for_each_round([&](int) { for_each_item([&](int i) { visit(scores[i]); }); }, fresh);
  }

  // Turns the layout round: lane i gets a bit for each of the 32 neighbouring places that are item i.
  template <class Test>
  __device__ u32 marks(Test test) const {
    u32 own = 0;
    for_each_item([&](int i) {
      const u32 ballot = __ballot_sync(kAllLanes, test(scores[i]));
      own = lane_index() == i ? ballot : own;
    });
    return own;
  }

  template <class Visit>
  __device__ void for_each_item(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i % kItemGroup == 0 && i >= items) break;
      visit(i);
    }
  }

  // Places past the end get NaN. They are never picked, because ties go to the lower place.
  __device__ void load(int round) {
    const int first = warp_start(round), end = min(32 * items, length - first) - lane_index();
    const Score* from = row + first + lane_index();
#pragma unroll
    for (int i = 0; i < kItems; ++i) scores[i] = load_score(from + 32 * i, 32 * i < end, kNan);
  }
};
