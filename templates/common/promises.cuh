// The checks of what only the device knows. A report is a word of the host's memory, where any value but 0 makes a
// later call raise. runtime/promises.py has the messages.
#pragma once
#include "common/basics.cuh"

constexpr u32 kNaNBits = 0xffffffff;  // as a float, and as two values of 16 bits
constexpr float kNaN = __builtin_bit_cast(float, 0x7fffffffu);

// A length that is negative or over the bound has no key to read.
__device__ inline int length_within(int length, int bound) { return u32(length) > u32(bound) ? 0 : length; }

// 0, or NaN for a length over the bound. A sum of weights that starts from it takes the NaN into every result.
__device__ inline float poison_if_over(int length, int bound, int* report) {
  if (length <= bound) return 0.f;
  *report = length;
  return kNaN;
}

// Of a sequence that has the rows from `first` up to `end`.
__device__ inline bool are_bad_offsets(int first, int end, int rows) { return first < 0 | end < first | end > rows; }
