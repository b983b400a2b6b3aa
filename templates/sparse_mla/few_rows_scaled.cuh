// The last warpgroup of few_rows, for rows of 656 bytes. It follows that template's constants and Shared.
#pragma once

// One of the eight lanes' part of a key: 16 codes of each group, and 8 rotary channels.
struct ScaledKey {
  uint4 codes[kGroups], scales, rope;

  __device__ void load(const Call& call, int entry, int key, bool is_wanted) {
    const bool inside = is_wanted && call.holds(entry, key, call.kv_len);
    const uint4* row = reinterpret_cast<const uint4*>(call.cache_row(entry, key));
#pragma unroll
    for (int g = 0; g < kGroups; ++g) codes[g] = load_vector(row + 8 * g + threadIdx.x % 8, inside);
    scales = load_vector(row + kScaleVector, inside);
    rope = load_vector(row + kRopeVector + threadIdx.x % 8, inside);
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
__device__ inline void fill_ring(Shared& shared, const Schedule& schedule, Pages pages, int) {
  const Call& call = schedule.call;
  Position at;
  int job = schedule.first_job();
  do {
    const int token = schedule.sequence(job), end = schedule.end_step(job, call.kv_len);
    int step = schedule.first_step(job);
    if (kBalanced) pages.look_up(call, token, step);
    Pages next;
    next.look_up(call, token, step + schedule.stride());
    ScaledKey keys[kKeySlices];
#pragma unroll
    for (int j = 0; j < kKeySlices; ++j) keys[j].load(call, pages.of_key[j], Pages::key(step, j), step < end);
#pragma unroll 1
    for (; step < end; at.advance<kStages>()) {
      step += schedule.stride(), pages = next;
      next.look_up(call, token, step + schedule.stride());
      shared.drained[at.stage].wait(at.parity ^ 1);
#pragma unroll
      for (int j = 0; j < kKeySlices; ++j) {
        keys[j].store(shared.ring[at.stage], Pages::key(0, j));
        keys[j].load(call, pages.of_key[j], Pages::key(step, j), step < end);
      }
      for (Barrier& part : shared.filled[at.stage]) part.arrive();
    }
  } while (schedule.move_on(job));
}
