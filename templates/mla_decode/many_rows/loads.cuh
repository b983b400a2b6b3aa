// How the value warps of many_rows fill its ring. It follows that template's constants and Shared.
#pragma once

// What goes into the ring next. Every value warp keeps a copy, but one alone loads a step by TMA.
struct Loader {
  int job, sequence, length, step, end;  // with no step left, the seam before job + 1 is next
  int pages[2];  // by TMA: of this step and the next. Otherwise: of this thread's two keys.

  __device__ bool has_more(const Schedule& schedule) const { return job <= schedule.last_job(); }

  // For a loader of lists.
  __device__ void begin_turn(const Schedule&) {}
  __device__ void prepare(Shared&, const Call&, int) {}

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
    sync_threads<kValueBarrier, 32 * kValueWarps>();  // racecheck does not see that a lane frees a stage for its warp
    if (is_step) {
      gather_step(shared, call, at.stage);
      step += schedule.stride();
      look_up(schedule);
    } else if (++job; has_more(schedule)) {
      sequence = schedule.sequence(job), step = schedule.first_step(job);
      look_up(schedule), length = call.length(sequence);
      copy_queries(shared.ring[at.stage], schedule, job, sequence);
      end = schedule.end_step(job, length);
    }
    announce(shared, call, at.stage, is_step, leads);
    return is_step;
  }

 private:
  __device__ void look_up(const Schedule& schedule) {
    const Call& call = schedule.call;
    for (int j = 0; j < 2; ++j) {
      const int key = uses_tma(call) ? (step + j * schedule.stride()) * kKeys : step * kKeys + copied_row(j);
      pages[j] = call.page(sequence, key);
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
      const int key = step * kKeys + copied_row(j);
      const bool inside = call.holds(pages[j], key, length);
      const uint4* from = reinterpret_cast<const uint4*>(call.cache_row(inside ? pages[j] : 0, key));
      if constexpr (kFp8) copy_narrow(shared.ring[stage], copied_row(j), from, inside);
      else copy_row(shared.ring[stage], copied_row(j), from, from + kRowVectors, inside);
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
