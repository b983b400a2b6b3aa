// Two scales that give a score one of 256 grades. A greater score never gets a lower grade, and NaN gets grade 0.
#pragma once
#include "topk_indices/access.cuh"

constexpr int kGrades = 256;

// Keys are integers that sort as the scores do. Both zeros are one key, and NaN's is 0.
constexpr u32 kKeyOfMinusInfinity = 0x007fffff;
__device__ inline u32 sort_key(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.f));
  return score != score ? 0 : bits ^ (bits >> 31 | 0x80000000);
}

// Of the warp's scores. It passes over NaN, unless there is nothing else.
__device__ inline float greatest_of_warp(float score, bool takes_part = true) {
  const u32 key = __reduce_max_sync(kAllLanes, takes_part ? sort_key(score) : 0);
  return __uint_as_float(key ^ (~int(key) >> 31 | 0x80000000));
}

// Grades of equal width. The two at the ends take all the rest.
struct alignas(8) Ruler {
  float slope, offset;

  // The product is subnormal, so its bits are a whole number.
  __device__ u32 operator()(float score) const {
    return __float_as_uint(__fmul_rn(__saturatef(fmaf(score, slope, offset)), __uint_as_float(kGrades - 1)));
  }
};

// Grades 1 to 128 are the next seven bits of the keys from `least` on.
struct Digits {
  u32 least = kKeyOfMinusInfinity;
  int shift = 25;

  __device__ u32 operator()(float score) const {
    const u32 key = sort_key(score);
    return key < least ? 0 : min((key - least) >> shift, 128u) + 1;
  }
  // The cut has grade 0 only on the first scale, where that is NaN's alone.
  __device__ bool is_one_key(int grade) const { return shift == 0 || grade == 0; }
  __device__ Digits within(int grade) const { return {least + (u32(grade - 1) << shift), max(shift - 7, 0)}; }
};

// Lies in shared memory, and belongs to one warp: scores at even steps along a row. A lane's four follow each other, so
// that a trend along the row only widens the ruler.
struct Sample {
  alignas(16) float of_lanes[32][4];

  __device__ void load(const float* row, int length) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 position = __umulhi(u32(8 * lane_index() + 2 * i + 1) << 24, length);
      copy_word_async(&of_lanes[lane_index()][i], row + position);
    }
    commit_copies();
  }

  // It starts at the least of the lanes' j-th best scores, and ends at the greatest of their i-th best. Each limit on
  // the share of picks is where independent scores would put the k-th outside that range in one row of 100,000.
  __device__ Ruler ruler(int length, int k) const {
    const float share = __fdividef(k, length);
    const float spans = 1 + 0.45f * fmaxf(__log2f(__fdividef(0.09f, share)), 0);  // rare picks lie above all samples
    wait_for_copies<0>();
    float scores[4];
    sort_finite(of_lanes[lane_index()], scores);
    const float of_two_lanes = fmaxf(scores[0], __shfl_xor_sync(kAllLanes, scores[0], 1));
    float low = scores[3], high = scores[0];
    if (share < 0.73f) low = scores[2];
    if (share < 0.49f) low = scores[1];
    if (share < 0.26f) low = scores[0];
    if (share < 0.08f) low = of_two_lanes;
    if (share > 0.27f) high = scores[1];
    if (share > 0.51f) high = scores[2];
    if (share > 0.74f) high = scores[3];
    const float bottom = -greatest_of_warp(-low);
    const float even = greatest_of_warp(high, lane_index() % 2 == 0), odd = greatest_of_warp(high, lane_index() % 2);
    // One outlier has little say.
    const float span = fminf(fmaxf(even, odd) - bottom, 4 * (fminf(even, odd) - bottom));
    const float slope = __fdividef(1.f, fabsf(span * spans));
    return {slope, -bottom * slope};
  }

 private:
  // Best first. An infinity becomes NaN, whose place a finite score then takes.
  static __device__ void sort_finite(const float (&any)[4], float (&scores)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = fmaf(any[i], 0.f, any[i]);
    const auto order = [](float& a, float& b) {
      const float greater = fmaxf(a, b);
      b = fminf(a, b), a = greater;
    };
    auto& [a, b, c, d] = scores;
    order(a, b), order(c, d), order(a, c), order(b, d), order(b, c);
  }
};
