// The arguments, a job and the shared memory of `attend`.
#pragma once

// Strides are in elements. `order` has the sequences' ranking, and then the count of claimed jobs.
#define CALL_ARGUMENTS(X)                                                                                          \
  X(const char*, q) X(const char*, k) X(const char*, k_rope) X(const char*, v)                                     \
  X(const int*, cu_seqlens_q) X(const int*, cu_seqlens_k)                                                          \
  X(const float*, q_scale) X(const float*, k_scale) X(const float*, v_scale)                                       \
  X(Element*, out) X(float*, lse) X(int*, order) X(float, softmax_scale) X(float, v_factor) X(int, causal)         \
  X(u32, heads) X(int, batch) X(int, tokens) X(int, keys) X(int, rope_offset)                                      \
  X(i64, q_token_stride) X(i64, q_head_stride) X(i64, k_token_stride) X(i64, k_head_stride)                        \
  X(i64, rope_token_stride) X(i64, rope_head_stride) X(i64, v_token_stride) X(i64, v_head_stride)                  \
  X(i64, out_token_stride) X(i64, out_head_stride) X(i64, lse_token_stride) X(i64, lse_head_stride)

struct Call {
  CALL_ARGUMENTS(AS_FIELD)
};

struct Maps {
  const TensorMap &q, &k, &rope, &v;
};

// A scale that the device holds, or 1.
__device__ inline float scalar(const float* global) {
  return kWidens ? __uint_as_float(load_word(global, global, __float_as_uint(1.f))) : 1.f;
}

struct Job {
  int head;
  int first_token;  // the row of q in the tile's row 0
  int first_row;    // of the tile. Those before it are not this sequence's.
  int key_start;    // the sequence's first row of k and v
  int key_end;      // how many keys the tile's last row sees
  int steps;        // negative after the block's last job

  __device__ bool is_the_end() const { return steps < 0; }
  // Within the sequence. That of step 0 may be negative.
  __device__ int first_key(int step) const { return key_end - (steps - step) * kTileKeys; }
};

struct Ring {
  Barrier filled[kStages], drained[kStages];

  // From every warp that multiplies.
  __device__ void release(Position& at) {
    if (lane_index() == 0) drained[at.stage].arrive();
    at.advance<kStages>();
  }
};

struct Shared {
  Tile<kTileRows> queries[kKeyTiles];
  Tile<kTileKeys> keys[kStages][kKeyTiles], values[kStages][kValueTiles];
  Barrier queries_filled, queries_drained;  // they guard `job` too
  Ring key_ring, value_ring;
  Job job;
  u32 claimed[2];

  __device__ void start_barriers() {
    constexpr int kFillers = kWidens ? kLoadingThreads : 1;
    queries_filled.init(kFillers), queries_drained.init(kMathThreads);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      key_ring.filled[stage].init(kFillers), key_ring.drained[stage].init(kMathThreads / 32);
      value_ring.filled[stage].init(kFillers), value_ring.drained[stage].init(kMathThreads / 32);
    }
    fence_barrier_init();
  }
};
