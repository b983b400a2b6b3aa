// Stages rows of Q in shared memory. It follows channels.cuh.
//
// For an INT8 cache the keys' scales are folded in, and a power of two brings each row near the top of fp16's range.
// What rounding it to fp16 loses can be kept as a second, low part.
#pragma once

// Of one staged row.
struct Size {
  float unit;        // its scores times this are in powers of two
  float most_score;  // for an INT8 cache: 128 times its length, with every scale
};

// The block's first kThreads threads each hold 16 channels of some rows.
template <int kRows, int kThreads>
struct Queries {
  static constexpr int kPasses = cdiv(kRows * kSlices, kThreads);
  using Tiles = Tile<kRows>[kTiles];

  uint4 values[kPasses][2], scales[4];

  // Starts the loads, in a way that ptxas does not put off. Rows from `count` on repeat the last one.
  template <class RowOf>
  __device__ Queries(const Call& call, u32 kv_head, int count, RowOf row_of) {
    const auto load = [](const void* global) { return __builtin_bit_cast(uint4, Words<4>::load_in_order(global)); };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Element* from = call.query(row_of(min(row(pass), count - 1))) + 16 * slice();
      for (int half = 0; half < 2; ++half) values[pass][half] = load(from + 8 * half);
    }
    for (int i = 0; kCodes && i < 4; ++i) {
      scales[i] = load(call.k_scale + kv_head * call.k_scale_stride + 16 * slice() + 4 * i);
    }
  }

  // `parts` is 1 or 2 sets of tiles: the high part, and the low one.
  template <int kParts>
  __device__ void stage(const Call& call, Tiles* parts, Size (&sizes)[kRows]) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kRows * kSlices % kThreads && row(pass) >= kRows) break;
      const auto put = [&](int part, int half, uint4 vector) {
        parts[part][slice() / 4].at(row(pass), slice() % 4 * 2 + half) = vector;
      };
      Size size = {call.softmax_scale};
      if constexpr (kCodes) size = put_scaled<kParts>(values[pass], call.softmax_scale, put);
      else put(0, 0, values[pass][0]), put(0, 1, values[pass][1]);
      // The unit is never zero, which would turn a masked score into NaN.
      if (slice() == 0) sizes[row(pass)] = {fmaxf(size.unit * kLog2E, 0x1p-120f), size.most_score};
    }
  }

 private:
  static __device__ int slice() { return threadIdx.x % kSlices; }
  static __device__ int row(int pass) { return (pass * kThreads + threadIdx.x) / kSlices; }

  template <int kParts, class Put>
  __device__ Size put_scaled(const uint4 (&own)[2], float softmax_scale, Put put) const {
    float x[16], largest = 0x1p-90f, squares = 0.f;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 pair = unpack<kDtype>(reinterpret_cast<const u32*>(own)[i / 2]);
      x[i] = (i % 2 ? pair.y : pair.x) * reinterpret_cast<const float*>(scales)[i];
      largest = fmaxf(largest, fabsf(x[i]));
    }
    const u32 exponent = __float_as_uint(max_of_lanes<1, kSlices>(largest)) & 0x7f800000;
    const u32 divisor = exponent - (14 << 23), factor = 2 * __float_as_uint(1.f) - divisor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 high[4], low[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float a = x[4 * i + half] * __uint_as_float(factor), b = x[4 * i + 2 + half] * __uint_as_float(factor);
        const float2 rounded = unpack<kMath>(high[i] = pack<kMath>(a, b));
        low[i] = pack<kMath>(a - rounded.x, b - rounded.y);
        squares = fmaf(a, a, fmaf(b, b, squares));
      }
      put(0, half, {high[0], high[1], high[2], high[3]});
      if constexpr (kParts > 1) put(1, half, {low[0], low[1], low[2], low[3]});
    }
    const float unit = softmax_scale * __uint_as_float(divisor);
    return {unit, kParts > 1 ? 0.f : 128.f * unit * sqrtf(sum_of_lanes<1, kSlices>(squares))};
  }
};
