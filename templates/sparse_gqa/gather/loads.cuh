// How a warp of gather.cu.j2 fills its 16 keys of each step. It follows layout.cuh.
#pragma once

// Lanes l and l + 16 look up the warp's key l. Every call of `fill` makes one group of copies.
struct Loader {
  static_assert(kStages <= 5, "`marks` holds four steps");

  const Call& call;
  const int* list;
  const char *keys, *values;
  int stated_length;
  u32 visible;
  int place, unfilled;  // this lane's place in the list at the next fill, and the block's steps from that one on
  u32 entries[kStages];
  u64 marks = 0;  // 16 bits for each step under way: which of the warp's keys count

  // Starts the look-ups.
  __device__ Loader(const Call& call, const Job& job, int steps) : call(call), unfilled(steps) {
    list = call.list(job.first.pair.sequence, job.first.token);
    place = block_rank() * kKeys + threadIdx.x / 32 * 16 + threadIdx.x % 16;
    for (int stage = 0; stage < kStages; ++stage) entries[stage] = look_up(stage);
    stated_length = call.stated_length(job.first.pair.sequence);
    visible = call.visible(stated_length, job.first.token);
    keys = held(call.keys(job.first.pair) + 16 * (threadIdx.x % kLanes));
    values = held(call.values(job.first.pair) + 16 * (threadIdx.x % kLanes));
  }

  __device__ void begin(Shared& shared) {
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) marks |= u64(fill(shared.ring[i], entries[i])) << 16 * i;
  }

  // Waits for the warp's part of the oldest step, and gives its marks.
  __device__ u32 land() const {
    wait_for_copies<kStages - 2>();
    __syncwarp();
    return marks & 0xffff;
  }

  __device__ void refill(Stage& stage) {
    marks = marks >> 16 | u64(fill(stage, entries[kStages - 1])) << 16 * (kStages - 2);
    entries[kStages - 1] = look_up(0);
  }

 private:
  static constexpr int kLanes = kRowVectors < 8 ? kRowVectors : 8;  // that share a key

  __device__ u32 look_up(int ahead) const { return load_now(list + min(place + ahead * kSplits * kKeys, call.k - 1)); }

  // Padding becomes zeros.
  __device__ u32 fill(Stage& stage, u32 entry) {
    if (place >= call.k) entry = -1;
    place += kSplits * kKeys;
    if (unfilled-- > 0) {
#pragma unroll
      for (int turn = 0; turn < kLanes / 2; ++turn) {
        const int own = 32 / kLanes * turn + lane_index() / kLanes, key = threadIdx.x / 32 * 16 + own;
        const u32 listed = __shfl_sync(kAllLanes, entry, own), position = listed < visible ? listed : 0;
        const auto copy = [&](CacheRows& to, const char* cache, u32 stride) {
          const char* from = cache + u64(position) * (stride * kCacheBytes);
#pragma unroll
          for (int line = 0; line < kRowVectors / kLanes; ++line) {
            const u32 address = to.address(key, threadIdx.x % kLanes) + 128 * line;
            gather_async<kEvictFirst>(address, from + 128 * line, listed < visible);
          }
        };
        copy(stage.keys, keys, call.k_slot_stride);
        copy(stage.values, values, call.v_slot_stride);
      }
    }
    commit_copies();
    return __ballot_sync(kAllLanes, entry < visible) & 0xffff;
  }
};
