// Takes the place of common/cluster.cuh, for kernels that pass the cluster's barrier once and then only send.
#pragma once
#include "common/basics.cuh"

namespace emulator {

// From a whole warp.
static void wait_until(auto holds) {
  __syncwarp();
  while (!__shfl_sync(kAllLanes, int(holds()), 0)) pause(kAtPeer);
}

// Where an address in the cluster points. A block that has left has no memory.
template <class T>
static T& at(u32 address) {
  Block& owner = cluster[address >> 24];
  if (owner.has_ended || address >> 24 >= cluster_blocks) is_broken = true;
  return *reinterpret_cast<T*>(owner.shared + (address & 0xffffff));
}

}  // namespace emulator

inline void fence_barrier_init() {}
inline void arrive_at_cluster() { ++emulator::arrivals, ++emulator::events; }
inline void wait_for_cluster() { emulator::wait_until([] { return emulator::arrivals == emulator::cluster_threads; }); }
inline u32 address_in_block(const void* pointer, u32 rank) {
  return rank << 24 | static_cast<const char*>(pointer) - emulator::block->shared;
}

// One that nobody has initialised holds junk, and so never ends a phase.
struct alignas(8) Barrier {
  int bytes;
  unsigned char arrivals, missing, parity;

  void init(u32 count) { bytes = parity = 0, arrivals = missing = count; }
  void arrive_expecting(u32 more) { --missing, add(more); }
  void wait(u32 ended) { emulator::wait_until([&] { return parity == (ended ^ 1); }); }
  void add(int more) {
    bytes += more, ++emulator::events;
    if (!bytes && !missing) parity ^= 1, missing = arrivals;
  }
};

template <class T>
inline void send(u32 to, T value, u32 arrived) {
  emulator::at<T>(to) = value;
  emulator::at<Barrier>(arrived).add(-int(sizeof(T)));
}
inline void send(u32 to, uint4 value, u32 arrived) { send<uint4>(to, value, arrived); }

// Only for branches that a block on its own never takes.
void sync_cluster();
template <class T> const T* in_block(const T* pointer, u32 rank);
