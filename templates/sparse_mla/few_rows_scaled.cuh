// The last two warpgroups of few_rows, for rows of 656 bytes. It follows that template's constants and Shared.
#pragma once

// Where a loading thread's keys of a step lie.
struct Rows {
  const uint4* of_key[kLoadedKeys];
  bool inside[kLoadedKeys];

  __device__ Rows(const Call& call, const Pages& pages, int step, int end) {
#pragma unroll
    for (int j = 0; j < kLoadedKeys; ++j) {
      inside[j] = step < end & call.holds(pages.of_key[j], Pages::key(step, j), call.kv_len);
      of_key[j] = held(reinterpret_cast<const uint4*>(call.cache_row(inside[j] ? pages.of_key[j] : 0, 0)));
    }
  }
};

// One of the eight lanes' part of a key: 16 codes of each group, and 8 rotary channels.
struct ScaledKey {
  uint4 codes[kGroups], scales, rope;

  __device__ void load(const uint4* row, bool inside) {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) codes[g] = gather_exactly<kEvictFirst>(row + 8 * g + threadIdx.x % 8, inside);
    scales = gather_exactly<kEvictFirst>(row + kScaleVector, inside);
    rope = gather_exactly<kEvictFirst>(row + kRopeVector + threadIdx.x % 8, inside);
  }

  // Four lanes fill a row of one tile and four of the next. Those store their odd vector first, to use other banks.
  __device__ void store(Step& step, int row) const {
    const int lane = threadIdx.x % 8, odd = lane / 4;
    const u32 to = step[odd].address(row, lane % 4 * 2 + odd), factors[] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const uint4 own = odd ? uint4{codes[g].z, codes[g].w, codes[g].x, codes[g].y} : codes[g];
      store_shared(to + 2 * g * sizeof(step[0]), scaled(own.x, own.y, __uint_as_float(factors[g])));
      store_shared((to ^ 16) + 2 * g * sizeof(step[0]), scaled(own.z, own.w, __uint_as_float(factors[g])));
    }
    store_shared(step[kValueTiles].address(row, lane), from_bf16(rope));
  }
};

// A step is always on its way into registers, whether or not the ring has room. A dealt block has its first `pages`.
// ptxas waits for all loads at once, and memory idles from then until the next ones. So their addresses are ready.
__device__ inline void fill_ring(Shared& shared, const Schedule& schedule, Pages pages, int) {
  const Call& call = schedule.call;
  const int stride = schedule.stride();
  Position at;
  int job = schedule.first_job();
  do {
    const int token = schedule.sequence(job), end = schedule.end_step(job, call.kv_len);
    int step = schedule.first_step(job);
    if (kBalanced) pages.look_up(call, token, step);
    Pages ahead;
    ahead.look_up(call, token, step + stride);
    ScaledKey keys[kLoadedKeys];
    const Rows first(call, pages, step, end);
#pragma unroll
    for (int j = 0; j < kLoadedKeys; ++j) keys[j].load(first.of_key[j], first.inside[j]);
    Rows next(call, ahead, step + stride, end);
    ahead.look_up(call, token, step + 2 * stride);
#pragma unroll 1
    for (; step < end; at.advance<kStages>()) {
#pragma unroll
      for (int j = 0; j < kLoadedKeys; ++j) {
        // Only the first wait is needed. The others keep ptxas from putting all the loads off until the end.
        shared.drained[at.stage].wait(at.parity ^ 1);
        keys[j].store(shared.ring[at.stage], Pages::key(0, j));
        for (int part = 0; j == kLoadedKeys - 1 && part < kParts; ++part) shared.filled[at.stage][part].arrive();
        keys[j].load(next.of_key[j], next.inside[j]);
      }
      step += stride;
      next = Rows(call, ahead, step + stride, end);
      ahead.look_up(call, token, step + 2 * stride);
    }
  } while (schedule.move_on(job));
}
