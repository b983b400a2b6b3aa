// How the value warps of many_rows fill its ring. It follows that template's constants and Shared.
#pragma once

// Where a step of e4m3 lands: each 128 channels in the second of the two tiles that they will fill.
constexpr int kNarrowTiles = cdiv(kTiles, 2);
__device__ constexpr int narrow_tile(int i) { return i < kNarrowTiles - 1 ? 2 * i + 1 : kTiles - 1; }

// Widens a step in place. Four lanes share a row. The next four take row ^ 5, which the swizzle puts on other banks.
__device__ inline void widen_step(Shared& shared, int stage) {
  constexpr u32 kTileBytes = sizeof(Tile<kKeys>);
  const u32 thread = held(threadIdx.x), row = (thread / 32 - 4) * 8 + (thread / 8 % 4 ^ thread / 4 % 2 * 5),
            quarter = thread % 4;
  const u32 from = shared.ring[stage][0].address(row, quarter), to = shared.ring[stage][0].address(row, 2 * quarter);
  uint4 bytes = load_shared(from + kTileBytes);
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    const uint4 own = bytes;
    if (t + 1 < kTiles) bytes = load_shared((from ^ (t + 1) % 2 * 64) + narrow_tile((t + 1) / 2) * kTileBytes);
    __syncwarp();
    store_shared(to + t * kTileBytes, widen(own.x, own.y));
    store_shared((to ^ 16) + t * kTileBytes, widen(own.z, own.w));
  }
  fence_async_proxy();
  __syncwarp();
  if (lane_index() < kParts) shared.filled[stage][lane_index()].arrive();
  __syncwarp();  // lets the compiler keep the loop's state in uniform registers
}

// What goes into the ring next. Every value warp keeps a copy, but one alone loads a step by TMA.
// In a copy by cp.async, eight lanes share a row, and each thread has a part in two rows.
struct Loader {
  int job, sequence, length, step, end;  // with no step left, the seam before job + 1 is next
  int pages[2];  // by TMA: of this step and the next. Otherwise: of this thread's two keys.

  __device__ bool has_more(const Schedule& schedule) const { return job <= schedule.last_job(); }

  // Gives whether it was a step.
  __device__ bool load(Shared& shared, const Schedule& schedule, const TensorMap& map, Position at, bool leads) {
    const Call& call = schedule.call;
    const bool is_step = step < end;
    if (is_step && uses_tma(call)) {
      if (leads) load_boxes(shared, schedule, map, at);
      step += schedule.stride();
      return true;
    }
    shared.drained[at.stage].wait(at.parity);
    if (is_step) {
      gather_step(shared, call, at.stage);
      step += schedule.stride();
      look_up(schedule);
    } else if (++job; has_more(schedule)) {
      sequence = schedule.sequence(job), step = schedule.first_step(job);
      look_up(schedule), length = call.length(sequence);
#pragma unroll 1
      for (int j = 0; j < 2; ++j) {
        const int source = min(schedule.first_row(job) + row(j), call.rows - 1);
        copy_row(shared.ring[at.stage], row(j), call.latent_row(sequence, source), call.rope_row(sequence, source),
                 true);
      }
      end = schedule.end_step(job, length);
    }
    announce(shared, call, at.stage, is_step, leads);
    return is_step;
  }

 private:
  static __device__ int row(int j) { return held(threadIdx.x) / 8 - 16 + 32 * j; }

  __device__ void look_up(const Schedule& schedule) {
    const Call& call = schedule.call;
    for (int j = 0; j < 2; ++j) {
      pages[j] = call.page(sequence, uses_tma(call) ? (step + j * schedule.stride()) * kKeys : step * kKeys + row(j));
    }
  }

  // e4m3 has less than one step's time to land before it is widened, which is too little for DRAM. So it is prefetched.
  __device__ void load_boxes(Shared& shared, const Schedule& schedule, const TensorMap& map, Position at) {
    const Call& call = schedule.call;
    const int page = pages[0], next = step + schedule.stride();
    const int first_row = call.slot(step * kKeys) - padding(call, length, step);
    const int rank = blockIdx.x & call.cluster - 1;
    pages[0] = pages[1];
    shared.drained[at.stage].wait(at.parity);
    if (elect_one()) {
      constexpr int kBoxes = kFp8 ? kNarrowTiles : kTiles, kPartBoxes = kFp8 ? kBoxes : kPartTiles;
      const auto load = [&](int i, unsigned short ranks) {
        Barrier& barrier = kFp8 ? shared.landed[at.stage] : shared.filled[at.stage][i / kPartBoxes];
        Tile<kKeys>& tile = shared.ring[at.stage][kFp8 ? narrow_tile(i) : i];
        if (i % kPartBoxes == 0) barrier.arrive_expecting(kPartBoxes * sizeof(tile));
        if (!ranks || i % 2 == rank)
          tma_load(&tile, map, page, first_row, 128 / kCacheBytes * i, barrier, l2_policy<kEvictFirst>(), ranks);
      };
      if (call.cluster == 1) for (int i = 0; i < kBoxes; ++i) load(i, 0);
      else for (int i = 0; i < kBoxes; ++i) load(i, 0b11);
      if (kFp8 && next < end && blockIdx.x == 0) {
        for (int i = 0; i < kBoxes; ++i) tma_prefetch(map, pages[0], call.slot(next * kKeys), 128 * i);
      }
    }
    __syncwarp();
    pages[1] = call.page(sequence, (next + schedule.stride()) * kKeys);
  }

  __device__ void gather_step(Shared& shared, const Call& call, int stage) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int key = step * kKeys + row(j);
      const uint4* from = reinterpret_cast<const uint4*>(call.cache_row(key < length ? pages[j] : 0, key));
      if constexpr (kFp8) {
        const u32 lane = held(threadIdx.x) % 8, to = shared.ring[stage][0].address(row(j), lane);
#pragma unroll
        for (int i = 0; i < kNarrowTiles; ++i) {
          const int vector = 8 * i + lane;
          if (vector < 4 * kTiles) gather_async(to + narrow_tile(i) * sizeof(Tile<kKeys>), from + vector, key < length);
        }
      } else {
        copy_row(shared.ring[stage], row(j), from, from + kRowVectors, key < length);
      }
    }
  }

  // Lets a stage's barriers end once every value warp's copies have landed.
  static __device__ void announce(Shared& shared, const Call& call, int stage, bool is_step, bool leads) {
    const bool is_narrow = kFp8 && is_step, one_arrives = !kFp8 && uses_tma(call);
    Barrier* barriers = is_narrow ? &shared.landed[stage] : shared.filled[stage];
    const int count = is_narrow ? 1 : kParts;
    for (int i = 0; i < count; ++i) barriers[i].hold_for_copies();
    if (one_arrives) sync_threads<kValueBarrier, 32 * kValueWarps>();
    __syncwarp();
    if (lane_index() < (leads || !one_arrives ? count : 0)) barriers[lane_index()].arrive();
    __syncwarp();
  }
};
