// The running softmax of widening, which its two warpgroups carry on in turn. It follows that template's Shared.
#pragma once

constexpr float kLargestExponent = 12.f;

using Sums = float[kOwnRows];  // of a thread's own keys

#include "mla_decode/own_rows.cuh"

__device__ inline float top_of(Shared& shared, int row) {
  return shared.limits[row] == kMinusInfinity ? kMinusInfinity : shared.references[row].x;
}

// Joins each row's values over a warp's keys, and gives `take` the row and the result, in one lane. In each round a
// lane passes half of its rows on.
template <class Join, class Take>
__device__ inline void over_keys(const float (&values)[kOwnRows], Join join, Take take) {
  float own[8 * cdiv(kOwnRows, 8)];
#pragma unroll
  for (int r = 0; r < 8 * cdiv(kOwnRows, 8); ++r) own[r] = values[min(r, kOwnRows - 1)];
#pragma unroll
  for (int first = 0; first < kOwnRows; first += 8) {
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) {
#pragma unroll
      for (int r = first; r < first + 8 && r < kOwnRows; r += 2 * bit) {
        const bool is_upper = lane_index() & 4 * bit;
        const float kept = is_upper ? own[r + bit] : own[r], passed = is_upper ? own[r] : own[r + bit];
        own[r] = join(kept, __shfl_xor_sync(kAllLanes, passed, 4 * bit));
      }
    }
    if (const int r = first + lane_index() / 4; r < kOwnRows) take(block_row(r), own[first]);
  }
}

__device__ inline void rescale(Sums& sums, const float (&factors)[kRows]) {
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) sums[r] *= factors[block_row(r)];
}

__device__ inline void rescale(Output& o, const float (&factors)[kRows]) {
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const float factor = factors[block_row(r)];
    for (auto& tile : o) tile[first_sum(r)] *= factor, tile[first_sum(r) + 2] *= factor;
  }
}

__device__ inline void mask(Shared& shared, int step, float (&s)[kRows / 2]) {
  const int key = step * kKeys + threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const int visible = shared.visible[block_row(r)];
    if (key >= visible) s[first_sum(r)] = kMinusInfinity;
    if (key + 8 >= visible) s[first_sum(r) + 2] = kMinusInfinity;
  }
}

// A barrier for one warpgroup, which also tells each thread whether `holds` for any of them.
__device__ inline bool any_of_group(int group, bool holds = false) {
  return uniform(group ? any_of_threads<2, 128>(holds) : any_of_threads<1, 128>(holds));
}

__device__ inline void raise_tops(Shared& shared, int group, const float (&s)[kRows / 2]) {
  float best[kOwnRows];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) best[r] = fmaxf(s[first_sum(r)], s[first_sum(r) + 2]);
  over_keys(best, [](float a, float b) { return fmaxf(a, b); },
            [&](int row, float most) { (&shared.maxima[row].x)[threadIdx.x / 32 % 4] = most; });
  any_of_group(group);
  if (const int row = threadIdx.x % 128; row < kRows) {
    const float4 warps = shared.maxima[row];
    const float old = top_of(shared, row), scale = shared.references[row].y;
    const float top = fmaxf(old, fmaxf(fmaxf(warps.x, warps.y), fmaxf(warps.z, warps.w)));
    shared.rescales[group][row] = old == kMinusInfinity ? 1.f : softmax_weight(old, top, scale);
    shared.references[row].x = finite_top(top);
    shared.limits[row] = __fadd_rd(top, __fdividef(kLargestExponent, scale));
  }
  any_of_group(group);
}

// Turns the scores of the step at `at` into its P. The step before must have been weighed.
__device__ inline void weigh(Shared& shared, Position at, int group, bool has_weighed, float (&s)[kRows / 2],
                             Sums& sums) {
  bool passes = false;
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    passes |= fmaxf(s[first_sum(r)], s[first_sum(r) + 2]) > shared.limits[block_row(r)];
  }
  if (has_weighed) {  // the other warpgroup may still need this one's last P
    const bool wraps = at.stage < 2;
    shared.drained[at.stage - 2 + wraps * kStages].wait(at.parity ^ wraps);
  }
  const bool is_rescaled = any_of_group(group, passes);
  if (is_rescaled) {
    raise_tops(shared, group, s);
    rescale(sums, shared.rescales[group]);
  }
  if (threadIdx.x % 128 == 0) shared.is_rescaled[group] = is_rescaled;
  Slices& half = lane_index() / 8 % 2 ? shared.later_weights[group] : shared.ring[at.stage].rotary;
  const u32 rows = shared_address(&half[threadIdx.x / 32 % 4][lane_index() % 8]);
#pragma unroll
  for (int r = 0; r < kOwnRows; r += 2) {
    const float4 references = reinterpret_cast<const float4&>(shared.references[block_row(r)]);
    float* own = &s[first_sum(r)];
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      own[j] = softmax_weight(own[j], references.x, references.y);
      own[j + 1] = softmax_weight(own[j + 1], references.z, references.w);
    }
    sums[r] += own[0] + own[2], sums[r + 1] += own[1] + own[3];
    store_two_transposed(rows + 64 * r, pack<Dtype::fp16>(own[0], own[1]), pack<Dtype::fp16>(own[2], own[3]));
  }
  fence_async_proxy();
  shared.scored[at.stage].arrive();
}
