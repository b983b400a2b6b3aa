// What a multiplying thread does with its two rows, which are 8 apart. It follows layout.cuh.
// Element i of an accumulator is in row i / 2 % 2, and in column i / 4 * 8 + i % 2 from the lane's first.

using Scores = float[kTileKeys / 2];
using Weights = uint4[kTileKeys / 16];
using Sums = float[kValueWidth / 2];

// Both are in powers of two.
constexpr float kMostLag = 8;         // of a row's top behind its largest score, so that the sums seldom have to fade
constexpr float kMostFusedTop = 512;  // up to this, rounding the scaled top moves a weight by under 2^-15

__device__ inline int upper_row() { return threadIdx.x % 128 / 32 * 16 + lane_index() / 4; }

__device__ inline void hide_unseen(Scores& scores, const Job& job, int step, bool causal) {
  const int first_key = job.first_key(step), keys_left = job.key_end - first_key;
  if (first_key >= 0 && (!causal || keys_left - kTileKeys >= 63)) return;
  const int own_column = threadIdx.x % 4 * 2, start = -first_key - own_column;
  const int end = keys_left - own_column - causal * (63 - upper_row()), ends[2] = {end, end + 8 * causal};
#pragma unroll
  for (int i = 0; i < kTileKeys / 2; ++i) {
    const int column = i / 4 * 8 + i % 2;
    if (column < start || column >= ends[i / 2 % 2]) scores[i] = kMinusInfinity;
  }
}

// What one step changes for each row.
struct Shift {
  float offsets[2];  // to subtract from the scaled scores
  float fades[2];    // to multiply the earlier sums by
  bool is_usual;     // for the whole warp: no row's top has moved, and none is far
};

struct Softmax {
  float scale;
  Tally tallies[2];  // each lane sums its own columns

  // A scale of NaN reaches the rows with no key too.
  __device__ explicit Softmax(float scale) : scale(scale) {
    for (Tally& tally : tallies) tally = {kMinusInfinity, 0.f * scale};
  }

  __device__ bool rises(int half, float score) const { return (score - tallies[half].top) * scale > kMostLag; }
  __device__ float offset(int half) const { return finite_top(tallies[half].top) * scale; }

  // In the usual step, one vote shows that the lanes of a row have nothing to tell each other.
  __device__ Shift follow_tops(Scores& scores) {
    float largest[2];
    bool is_news = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float left = scores[2 * half], right = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < kTileKeys / 2; i += 4) {
        left = fmaxf(left, scores[i]), right = fmaxf(right, scores[i + 1]);
      }
      largest[half] = fmaxf(left, right);
      is_news |= rises(half, largest[half]) | fabsf(offset(half)) > kMostFusedTop;
    }
    Shift shift = {{offset(0), offset(1)}, {1.f, 1.f}, !__any_sync(kAllLanes, is_news)};
    if (shift.is_usual) return shift;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Tally& tally = tallies[half];
      const float top = max_of_lanes<1, 4>(largest[half]);
      if (rises(half, top)) tally.sum *= shift.fades[half] = softmax_weight(tally.top, top, scale), tally.top = top;
      shift.offsets[half] = offset(half);
    }
    subtract_far_tops(scores, shift.offsets);
    return shift;
  }

  // Each row chooses for itself, so that its bits do not depend on the warp's other rows.
  __device__ void subtract_far_tops(Scores& scores, float (&offsets)[2]) const {
    if (!__any_sync(kAllLanes, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kMostFusedTop)) return;
    float tops[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (fabsf(offsets[half]) > kMostFusedTop) tops[half] = finite_top(tallies[half].top), offsets[half] = 0.f;
    }
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) scores[i] -= tops[i / 2 % 2];
  }

  // Turns the scores from kFirst up to kEnd into weights.
  template <int kFirst, int kEnd>
  __device__ void weigh(Scores& scores, const Shift& shift) {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      tallies[i / 2 % 2].sum += scores[i] = fast_exp2(fmaf(scores[i], scale, -shift.offsets[i / 2 % 2]));
    }
  }
};

__device__ inline void fade(Sums& sums, const Shift& shift) {
  if (shift.is_usual) return;
#pragma unroll
  for (int i = 0; i < kValueWidth / 2; ++i) sums[i] *= shift.fades[i / 2 % 2];
}

// Neighbouring lanes trade a pair of channels, so that the four of a row fill a 32-byte sector.
__device__ inline void store_rows(const Call& call, const Parts& parts, const Job& job, const Softmax& softmax,
                                  const Sums& sums, float value_scale) {
  const bool odd = threadIdx.x % 2, is_part = kSplits && job.part_row >= 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = upper_row() + 8 * half, token = job.first_token + row;
    const Tally whole = {softmax.tallies[half].top, sum_of_lanes<1, 4>(softmax.tallies[half].sum)};
    const float factor = divide_or_zero(value_scale, whole.sum);
    Element* out = call.out_row(token, job.head);
    if (is_part) out = parts.part_outputs + (job.part_row + row) * kValueWidth;
    out = held(out + 8 * odd + (threadIdx.x & 2) * 2);
#pragma unroll
    for (int slice = 0; slice < kValueWidth / 16; ++slice) {
      const float* own = sums + 8 * slice + 2 * half;
      const u32 left = pack<kDtype>(own[0] * factor, own[1] * factor);
      const u32 right = pack<kDtype>(own[4] * factor, own[5] * factor);
      const u32 traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      store_pair(out + 16 * slice, odd ? traded : left, odd ? right : traded, row >= job.first_row);
    }
    if (row >= job.first_row && threadIdx.x % 4 == 0) {
      if (is_part) parts.part_tallies[job.part_row + row] = whole;
      else *call.lse_of(token, job.head) = whole.lse(softmax.scale);
    }
  }
}
