// A job and the shared memory of one form. It follows call.cuh.

// As the loader has it, its rows are those of the last warpgroup, which see the most keys.
struct Job {
  int head;
  int first_token;  // the row of q in the warpgroup's row 0
  int first_row;    // of its 64. Those before it are not this sequence's.
  int key_start;    // the sequence's first row of k and v
  int key_end;      // how many keys its last row sees
  int origin;       // the first key of step 0, which may be negative
  int steps;        // negative after the block's last job
  int gap;          // how many rows earlier those of the other warpgroup are, if it folds
  union {
    int slack;     // how many more steps the sequence's longest job has
    int part_row;  // if the form splits: the row of scratch in its row 0, or negative for a whole job
  };

  __device__ bool is_the_end() const { return steps < 0; }
  __device__ int first_key(int step) const { return origin + step * kTileKeys; }

  __device__ Job of_group(int group, bool causal) const {
    if (group == kGroups - 1 || is_the_end()) return *this;
    const int rows = kFolds ? gap : 64;
    Job own = *this;
    own.first_token -= rows, own.first_row += rows, own.key_end = max(key_end - causal * rows, 0);
    if (kSplits) own.part_row -= rows;
    if (kFolds) own.steps = own.first_row < 64 && own.key_end > 0 ? cdiv(own.key_end - origin, kTileKeys) : 0;
    return own;
  }
};

struct Ring {
  Barrier filled[kStages], drained[kStages];

  // From every warp that multiplies. One whose group is `alone` stands in for a warp of the other.
  __device__ void release(Position& at, bool alone) {
    if (lane_index() == 0) drained[at.stage].arrive();
    if (lane_index() == 0 && alone) drained[at.stage].arrive();
    at.advance<kStages>();
  }
};

struct Shared {
  Tile<64> queries[kGroups][kKeyTiles];
  Tile<kTileKeys> keys[kStages][kKeyTiles], values[kStages][kValueTiles];
  Barrier queries_filled[kGroups], queries_drained[kGroups];  // they guard `jobs` too
  Ring key_ring, value_ring;
  Job jobs[kGroups];
  int common_steps[kGroups];  // that both warpgroups take
  u32 claimed[2];

  __device__ void start_barriers() {
    constexpr int kFillers = kWidens ? kLoadingThreads : 1;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      queries_filled[group].init(kFillers), queries_drained[group].init(128);
    }
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      key_ring.filled[stage].init(kFillers), key_ring.drained[stage].init(kMathThreads / 32);
      value_ring.filled[stage].init(kFillers), value_ring.drained[stage].init(kMathThreads / 32);
    }
    fence_barrier_init();
  }
};
