// Clusters and mbarriers, for sm_90 and later. A block must outlive every access that its peers make to its memory.
#pragma once
#include "common/basics.cuh"

// `wait` traps after about two seconds. One try counts for little, since the clock jumps when a block is preempted.
constexpr u32 kPatienceCycles = 0xf0000000, kMostCyclesOfOneTry = 1 << 20;

// True in one lane of a converged warp.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// The two halves of a cluster barrier. They order no memory, which is enough after fence_barrier_init.
__device__ inline void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A whole cluster barrier, after which each block sees what its peers stored before it.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same variable in another block of the cluster, for ordinary loads.
template <class T>
__device__ inline const T* in_block(const T* pointer, u32 rank) {
  const T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return mapped;
}

// The address of the same variable in another block of the cluster.
__device__ inline u32 address_in_block(const void* pointer, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(pointer)), "r"(rank));
  return mapped;
}

// Phases count from 0, and a wait names the parity of the phase that must have ended.
struct Barrier {
  u64 state;

  // Follow with fence_barrier_init and a block or cluster barrier.
  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // One arrival; the phase also stays open until asynchronous copies have delivered `bytes`, zero fill included.
  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Frees a buffer for a peer's TMA. It does not publish this thread's stores to that peer.
  __device__ void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }
  // No arrival, but the phase stays open until this thread's cp.async copies so far have landed.
  __device__ void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // One arrival, once they have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ bool has_ended(u32 parity) {
    u32 ended;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(ended) : "r"(shared_address(this)), "r"(parity) : "memory");
    return ended;
  }
  // It never gives up, and so has no slow path to jump over. It is for inner loops.
  __device__ void wait_without_limit(u32 parity) {
    asm volatile("{.reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
  __device__ void wait(u32 parity) {
    asm volatile(
        "{.reg .pred p; .reg .u32 last, now, cycles, spent;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
        "  mov.u32 last, %%clock; mov.u32 spent, 0;\n"
        "RETRY:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
        "  mov.u32 now, %%clock; sub.u32 cycles, now, last; mov.u32 last, now; min.u32 cycles, cycles, %3;\n"
        "  add.u32 spent, spent, cycles; setp.lt.u32 p, spent, %2; @p bra RETRY;\n"
        "  trap;\n"
        "DONE:}" ::"r"(shared_address(this)), "r"(parity), "n"(kPatienceCycles), "n"(kMostCyclesOfOneTry) : "memory");
  }
};

// A place in a ring of buffers, and the parity of the lap.
struct Position {
  int stage = 0;
  u32 parity = 0;
  template <int kStages>
  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

__device__ inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Stores into block `rank`'s `to[index]`. A peer counts the 16 bytes on its `arrived`; our `own` block does not.
__device__ inline void send_to_block(float4* to, u32 index, float4 value, Barrier& arrived, u32 rank, bool own) {
  asm volatile(
      "{.reg .pred own; setp.ne.u32 own, %7, 0;\n"
      "  @own st.shared.v4.f32 [%0], {%3, %4, %5, %6};\n"
      "  @!own st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%1], {%3, %4, %5, %6}, [%2];}"
      ::"r"(shared_address(to) + 16 * index), "r"(address_in_block(to, rank) + 16 * index),
      "r"(address_in_block(&arrived, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(u32(own))
      : "memory");
}

// Stores into any block of the cluster, and counts the bytes on that block's barrier. Both addresses are from
// address_in_block.
__device__ inline void send(u32 to, u32 value, u32 arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(to), "r"(value), "r"(arrived) : "memory");
}
__device__ inline void send(u32 to, uint4 v, u32 arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.u32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(arrived) : "memory");
}
