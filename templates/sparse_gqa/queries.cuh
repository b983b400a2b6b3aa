// Stages rows of Q in shared memory. It follows channels.cuh.
//
// For an INT8 cache the keys' scales are folded in, and a power of two makes each row fill the range of its Format.
#pragma once

enum class Format {
  halves,  // fp16, in the order of channels.cuh
  digits,  // integers of 24 bits, as kDigits sets of tiles with one byte of each. The last byte has the sign.
};
constexpr int kDigits = 3;

// A row is too large for its format above these, with every scale applied. For halves the bound is on 128 times its
// length: below it, rounding the query matters less than rounding the output does. For digits it is on their step.
constexpr float kMostScore = 0.999f * (kDtype == Dtype::bf16 ? 16.f : 2.f), kMostStep = 0x1p-19f;

// Of one staged row.
struct Size {
  float unit;  // its scores times this are in powers of two. For a row that is too large, they are the plain ones.
  bool is_too_large;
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
    for (int i = 0; kCodes && i < 4; ++i) scales[i] = load(call.key_scales(kv_head) + 16 * slice() + 4 * i);
  }

  // For a 16-bit cache the rows stay as they are.
  template <Format kFormat>
  __device__ void stage(const Call& call, Tiles* to, Size (&sizes)[kRows]) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kRows * kSlices % kThreads && row(pass) >= kRows) break;
      const auto put = [&](int set, int place, uint4 vector) { to[set][place / 8].at(row(pass), place % 8) = vector; };
      float unit = call.softmax_scale;
      bool fits = true;
      if constexpr (kCodes) {
        float x[16];
        const float step = unit * scale(values[pass], kFormat == Format::digits ? 8 * kDigits - 1 : 15, x);
        if constexpr (kFormat == Format::digits) put_digits(x, put), fits = step <= kMostStep;
        else fits = 128.f * step * put_halves(x, put) <= kMostScore;
        if (fits) unit = step;
      } else {
        for (int half = 0; half < 2; ++half) put(0, 2 * slice() + half, values[pass][half]);
      }
      // The unit is never zero, which would turn a masked score into NaN.
      if (slice() == 0) sizes[row(pass)] = {fmaxf(unit * kLog2E, 0x1p-120f), !fits};
    }
  }

 private:
  static __device__ int slice() { return threadIdx.x % kSlices; }
  static __device__ int row(int pass) { return (pass * kThreads + threadIdx.x) / kSlices; }

  // Brings the row's largest product just below 2^bits, and gives the divisor that does so: NaN if it is not finite.
  __device__ float scale(const uint4 (&own)[2], int bits, float (&x)[16]) const {
    constexpr u32 kExponent = 0x7f800000;
    u32 exponent = __float_as_uint(0x1p-90f);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 pair = unpack<kDtype>(reinterpret_cast<const u32*>(own)[i / 2]);
      x[i] = (i % 2 ? pair.y : pair.x) * reinterpret_cast<const float*>(scales)[i];
      exponent = max(exponent, __float_as_uint(x[i]) & kExponent);
    }
    const float power = max_of_lanes<1, kSlices>(__uint_as_float(exponent));
    const u32 divisor = __float_as_uint(power) - (bits - 1 << 23);
    for (float& value : x) value *= __uint_as_float(2 * __float_as_uint(1.f) - divisor);
    return fmaf(power, 0.f, __uint_as_float(divisor));
  }

  template <class Put>
  static __device__ void put_digits(const float (&x)[16], Put put) {
    u32 words[kDigits][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto whole = [&](int j) { return min(__float2int_rn(x[4 * i + j]), (1 << 8 * kDigits - 1) - 1); };
      const u32 a = whole(0), b = whole(1), c = whole(2), d = whole(3);
      const u32 first = permute(a, b, 0x5140), second = permute(c, d, 0x5140);
      words[0][i] = permute(first, second, kLowerHalves), words[1][i] = permute(first, second, kUpperHalves);
      words[2][i] = permute(permute(a, b, 0x62), permute(c, d, 0x62), kLowerHalves);
    }
    for (int d = 0; d < kDigits; ++d) put(d, slice(), {words[d][0], words[d][1], words[d][2], words[d][3]});
  }

  // Gives the row's length.
  template <class Put>
  static __device__ float put_halves(const float (&x)[16], Put put) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto pair = [&](int i) { return pack<kMath>(x[4 * i + half], x[4 * i + 2 + half]); };
      put(0, 2 * slice() + half, {pair(0), pair(1), pair(2), pair(3)});
    }
    float squares = 0.f;
    for (float value : x) squares = fmaf(value, value, squares);
    return sqrtf(sum_of_lanes<1, kSlices>(squares));
  }
};
