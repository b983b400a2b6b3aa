// Which keys a loading thread of few_rows or widening has. It follows the template's constants.
#pragma once

// Eight lanes copy 128 bytes of a key at a time, and each loading thread has a part in kLoadedKeys keys of a step.
struct Pages {
  int of_key[kLoadedKeys];

  static __device__ int key(int step, int j) {
    return step * kKeys + kLoadThreads / 8 * j + threadIdx.x % kLoadThreads / 8;
  }
  __device__ void look_up(const Call& call, int sequence, int step) {
#pragma unroll
    for (int j = 0; j < kLoadedKeys; ++j) of_key[j] = call.page(sequence, key(step, j));
  }
};
