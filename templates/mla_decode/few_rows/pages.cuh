// Which keys a loading thread of few_rows has. It follows that template's constants.
#pragma once

// Eight lanes copy 128 bytes of a key at a time, and each loading thread has a part in every 16th key.
struct Pages {
  int of_key[kKeySlices];

  static __device__ int key(int step, int j) { return step * kKeys + 16 * j + threadIdx.x % 128 / 8; }
  __device__ void look_up(const Call& call, int sequence, int step) {
#pragma unroll
    for (int j = 0; j < kKeySlices; ++j) of_key[j] = call.page(sequence, key(step, j));
  }
};
