// How results pass between the blocks of layer/whole: as words in L2, each of which is its own flag, so that no fence
// is needed. The blocks clear all mail as they start, and meet before any of it is posted or read.
#pragma once

constexpr u32 kEmpty = 0xffffffff;  // a NaN that no rounding and no arithmetic gives

// A row is token * heads + head. In a query and a part, the words of each 64 channels are in the order of `dealt`.
struct Mail {
  const Call& call;

  __device__ u32* qkv() const { return call.mail; }
  __device__ u32* heads(int row = 0) const { return call.mail + call.heads_mail + row * (kHeadWidth / 2); }
  __device__ u32* query(int row) const { return call.mail + call.query_mail + row * (kWidth / 2); }
  __device__ u32* tally(int row, int split) const {
    return call.mail + call.tally_mail + 2 * (row * call.splits + split);
  }
  __device__ u32* part(int row, int slice, int split) const {
    return call.mail + call.part_mail + 32 * ((row * kSlices + slice) * call.splits + split);
  }
  __device__ u32* latent(int row) const { return call.mail + call.latent_mail + row * (kLatent / 2); }
  __device__ u32* values() const { return call.mail + call.value_mail; }
};

// Of 32 words, attention's lane q has 8, as ldmatrix deals out the cache's bytes. Its two vectors are q and 4 + q.
__device__ inline int dealt(int word) {
  const int lane = kCacheBytes == 2 ? word % 4 : word / 2 % 4;
  const int own = kCacheBytes == 2 ? word / 4 : word / 8 * 2 + word % 2;
  return own / 4 * 16 + 4 * lane + own % 4;
}
__device__ inline int undealt(int place) {
  const int lane = place / 4 % 4, own = place / 16 * 4 + place % 4;
  return kCacheBytes == 2 ? 4 * own + lane : own / 2 * 8 + 2 * lane + own % 2;
}

__device__ inline void post(u32* global, u32 word, bool inside = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.gpu.global.u32 [%0], %1;}"
               ::"l"(global), "r"(word), "r"(u32(inside)) : "memory");
}
__device__ inline void post(u32* global, uint4 v, bool inside = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};}"
               ::"l"(global), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(u32(inside)) : "memory");
}

// Each leaves what it is given as it is, unless `wanted`.
__device__ inline void peek(u32& word, const void* global, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.u32 %0, [%1];}"
               : "+r"(word) : "l"(global), "r"(u32(wanted)) : "memory");
}
__device__ inline void peek(uint4& v, const void* global, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(global), "r"(u32(wanted)) : "memory");
}

__device__ inline bool has_gap(u32 word) { return word == kEmpty; }
__device__ inline bool has_gap(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)) == kEmpty; }

// Words or vectors that a lane expects. `source(i)` gives each as a Wanted. The unwanted are zeros.
template <class Letter, int kCount>
struct Inbox {
  Letter at[kCount];

  template <class Source>
  __device__ void ask(Source source) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = {}, peek(at[i], source(i).global, source(i).is_wanted);
  }

  // From a whole warp. It asks again for those that have not come.
  template <class Source>
  __device__ void await(Source source) {
    for (;;) {
      bool lacks[kCount], lacks_any = false;
#pragma unroll
      for (int i = 0; i < kCount; ++i) lacks_any |= lacks[i] = has_gap(at[i]);
      if (!__any_sync(kAllLanes, lacks_any)) return;
#pragma unroll
      for (int i = 0; i < kCount; ++i) peek(at[i], source(i).global, lacks[i]);
    }
  }

  template <class Source>
  __device__ void receive(Source source) {
    ask(source);
    await(source);
  }
};

struct Wanted {
  const void* global;
  bool is_wanted = true;
};

// Each meeting adds kLap. Launches on different streams share it, as no two can have a block on every SM at once.
__device__ u32 arrivals;
constexpr u32 kLap = 1024;

// From one warp: clears the block's share of the mail, and meets the other blocks. The parts are most of it, and are
// needed last, so they have a turn of their own. Clearing also brings the mail into L2.
__device__ inline void clear_mail(const Call& call, Barrier (&cleared)[2]) {
  prefetch_line(&arrivals);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    const int first = turn * call.part_mail + 4 * (32 * blockIdx.x + lane_index());
#pragma unroll 4
    for (int word = first; word < (turn ? call.mail_words : call.part_mail); word += 4 * 32 * gridDim.x) {
      post(call.mail + word, uint4{kEmpty, kEmpty, kEmpty, kEmpty});
    }
    __syncwarp();
    if (lane_index() == 0) {
      u32 before, now;
      asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                   : "=r"(before) : "l"(&arrivals), "r"(blockIdx.x ? 1 : kLap + 1 - gridDim.x) : "memory");
      do {
        asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(now) : "l"(&arrivals) : "memory");
      } while ((now ^ before) < kLap);
      asm volatile("fence.acquire.gpu;" ::: "memory");
      cleared[turn].arrive();
    }
    __syncwarp();
  }
}
