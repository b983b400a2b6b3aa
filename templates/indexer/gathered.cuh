// A step's keys on their way through shared memory, for pages that start on any word. It follows paged.cuh.
//
// Algorithm  One copy moves a whole key, a word for each lane, so it asks for each of the key's sectors once. Loads
//            straight into the operand's registers would take 16 bytes of each of eight keys, and four times the lines.
// Warps      Each copies the 16 keys that it multiplies, so none waits for another.
// Shared     kStages rows for each key: its codes in their own order, and its scale. Then the keys' addresses.
#pragma once

struct alignas(16) KeyRow {
  u32 codes[kWidth / 4];
  float scale;
};
static_assert(sizeof(KeyRow) == 144, "an odd number of vectors puts eight rows in different banks");

struct Landing {
  KeyRow rows[kStages][kKeys];
  alignas(16) const char* sources[kKeys];
};

// Through L1, as all copies of under 16 bytes are.
__device__ inline void copy_word_async(u32 to, const char* global) {
  asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 4, %2;"
               ::"r"(to), "l"(global), "l"(l2_policy<kEvictFirst>()) : "memory");
}

struct Step {
  int stage;  // of the last load

  static __device__ Landing& landing() {
    __shared__ Landing shared;
    return shared;
  }
  static __device__ int first_row() { return threadIdx.x / 32 * 16; }
  static __device__ int own_row() { return upper_key() + 8 * own_half(); }

  __device__ void load(const Keys& keys, const Keys::Places& places, int first) {
    stage ^= kStages - 1;
    if (first < keys.end) {
      KeyRow* rows = landing().rows[stage];
      __syncwarp();  // every lane has read the rows and the addresses that are now replaced
      if (lane_index() % 4 < 2) {
        landing().sources[own_row()] = keys.codes(places, first, own_half());
        copy_word_async(shared_address(&rows[own_row()].scale), keys.scale(places, first, own_half()));
      }
      __syncwarp();
      const char* sources[16];  // read ahead, because no read of shared memory moves above a copy
#pragma unroll
      for (int i = 0; i < 16; ++i) sources[i] = landing().sources[first_row() + i];
      const u32 to = shared_address(&rows[first_row()].codes[lane_index()]);
#pragma unroll
      for (int i = 0; i < 16; ++i) copy_word_async(to + i * sizeof(KeyRow), sources[i] + 4 * lane_index());
    }
    commit_copies();
  }

  // The oldest of the last kStages loads. Gives half the scale, for sum_over_heads.
  __device__ float take(uint4 (&a)[kSlices]) const {
    const KeyRow* rows = landing().rows[stage ^ (kStages - 1)];
    wait_for_copies<kStages - 1>();
    __syncwarp();
    const u32 from = shared_address(&rows[first_row() + lane_index() % 16]) + 16 * (lane_index() / 16);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) a[slice] = load_matrices(from + 32 * slice);
    return 0.5f * rows[own_row()].scale;
  }
};
