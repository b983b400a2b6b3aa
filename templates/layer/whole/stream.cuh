// All that a block of layer/whole reads, in the order of use. Copies that miss L2 hold up the mail, and evenly paced
// prefetches hardly do. So from the keys on, one warp sends each piece to L2 when it is due, and it is copied later.
//
// The timetable, in nanoseconds:
//   pace, late_pace          for each KB: of all up to the keys, and of W_UV and o_proj
//   rush, pause              by which QKV-A is early, and all after it late
//   key_lag, late_lag        from a prefetch to its copy: of the keys, and of what follows. With 0 there is none.
//   early                    the pieces that go to L2 at once
//   window                   the pieces whose copies may be in flight at once
#pragma once

constexpr int kMostPrefetched = 8;  // pieces of a block that may wait in L2

__device__ inline u32 nanoseconds() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

// Nothing is due further ahead than this, so a clock that has been set back holds nothing up.
__device__ inline void wait_until(u32 due) {
  constexpr u32 kFurthest = 20000;
  while (due - nanoseconds() < kFurthest) {}
}

// From the whole block as it starts, since the copying warps take a while to reach their first piece.
__device__ inline void prefetch_first_pieces(const Call& call) {
  const Share share = Share::of(call, kQkvA);
  const int row = share.first + threadIdx.x / 8 % 16, byte = threadIdx.x / 128 * kStepBytes + threadIdx.x % 8 * 128;
  if (row < share.end && byte < min(call.early * kStepBytes, share.row_bytes)) {
    prefetch_line(share.matrix + i64(row) * share.row_bytes + byte);
  }
}

// `row(i)` gives where each of a piece's rows lies.
template <class Row>
struct Piece {
  Row row;
  int rows, bytes, pitch;
};
template <class Row>
Piece(Row, int, int, int) -> Piece<Row>;

struct Timetable {
  u32 due;
  int pace, lag;

  __device__ u32 duration(int bytes) const { return u32(pace * bytes) / 1024; }
};

// Each of its warps has a quarter of a piece's rows.
struct Copier {
  Shared& shared;
  const Call& call;
  const int warp;
  Position at, oldest;
  int count;

  __device__ char* open(const Timetable& time) {
    shared.freed[at.stage].wait_without_limit(at.parity ^ 1);
    if (++count > call.window) {
      shared.filled[oldest.stage].wait_without_limit(oldest.parity);
      oldest.advance<kSlots>();
    }
    wait_until(time.due + time.lag);
    if (threadIdx.x == 32 * kWarps) atomicAdd(&shared.copied, 1);
    __syncwarp();
    return shared.slots[at.stage];
  }

  template <class Row>
  __device__ void move(const Timetable& time, const Piece<Row>& piece, bool are_keys = false) {
    const int own = warp + kCopyWarps * lane_index();
    const char* from = piece.row(own & piece.rows - 1);
    const int token = are_keys && own < piece.rows ? new_token(from) : -1;
    const bool copies = own < piece.rows && token < 0;
    char* slot = open(time);
    const u32 to = shared_address(slot) + own * piece.pitch;
    Barrier& filled = shared.filled[at.stage];
    if (copies) {
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1], %2, [%3], %4;"
                   ::"r"(to), "l"(from), "r"(piece.bytes), "r"(shared_address(&filled)), "l"(l2_policy<true>())
                   : "memory");
    }
    if (are_keys) make_keys(slot, token);
    filled.arrive_expecting(copies ? piece.bytes : 0);  // those that have landed already count too
    at.advance<kSlots>();
  }

  // Rows this short go by cp.async. Each 32 are put in the order in which a lane of `absorb` has its query.
  __device__ void move_absorber(const Timetable& time, const Element* corner) {
    const int row = 4 * warp + lane_index() / 8, vector = lane_index() % 8;
    const u32 to = shared_address(open(time)) + 16 * vector;
#pragma unroll
    for (int top = 0; top < kAbsorberRows; top += 16) {
      const int channel = top + row;
      const int place = channel / 32 * 32 + channel / 2 % 4 * 8 + channel / 8 % 4 * 2 + channel % 2;
      gather_async<true>(to + place * kAbsorberPitch, corner + channel * kLatent + 8 * vector, true);
    }
    shared.filled[at.stage].arrive_after_copies();
    at.advance<kSlots>();
  }

  // The new token whose key belongs at `from`, or -1.
  __device__ int new_token(const char* from) const {
    int found = -1;
#pragma unroll
    for (int token = 0; token < kTokens; ++token) found = shared.plan.tokens[token].cache_row == from ? token : found;
    return found;
  }

  // A warp that would copy a new token's key makes it instead, and caches it. Several may write the same bytes there.
  __device__ void make_keys(char* piece, int own_token) const {
#pragma unroll 1
    for (u32 lanes = __ballot_sync(kAllLanes, own_token >= 0); lanes;) {
      const int token = __shfl_sync(kAllLanes, own_token, __ffs(lanes) - 1);
      const u32 takers = __ballot_sync(kAllLanes, own_token == token);
      const StepPlan::Token& own = shared.plan.tokens[token];
      const auto fill_rows = [&](const Words<2 * kCacheBytes>(&halves)[2], u32 pair) {
#pragma unroll 1
        for (u32 left = takers; left; left &= left - 1) {
          char* row = piece + (warp + kCopyWarps * (__ffs(left) - 1)) * kKeyPitch;
          for (int half = 0; half < 2; ++half) {
            reinterpret_cast<Words<2 * kCacheBytes>*>(row)[32 * half + lane_index()] = halves[half];
            store_channel(row, Key::rotary_channel(call, half), pair >> 8 * kCacheBytes * half);
          }
        }
      };
      received_key(token).store(call, own.page, own.visible - 1, fill_rows);
      fence_async_proxy();  // a later copy lands on these rows
      lanes &= ~takers;
    }
  }

  // The constructor brings the norm and the frequencies, and the mail then replaces what it has read too early.
  __device__ Key received_key(int token) const {
    const Element* row = call.key + token * call.key_stride;
    const auto latent_source = [&](int half) { return Wanted{row + 256 * half + 8 * lane_index()}; };
    const auto rotary_source = [&](int half) { return Wanted{row + (Key::rotary_channel(call, half) & ~1)}; };
    Key key(call, token);
    Inbox<uint4, 2> latent;
    Inbox<u32, 2> rotary;
    shared.cleared[0].wait_without_limit(0);
    latent.ask(latent_source), rotary.ask(rotary_source);
    latent.await(latent_source), rotary.await(rotary_source);
    for (int half = 0; half < 2; ++half) {
      key.halves[half] = __builtin_bit_cast(Words<4>, latent.at[half]);
      key.rotary[half] = rotary.at[half] >> Key::rotary_channel(call, half) % 2 * 16;
    }
    return key;
  }
};

struct Prefetcher {
  Shared& shared;
  const Call& call;
  int count;

  // Gives whether the next piece is wanted.
  __device__ bool open(const Timetable& time) {
    int ahead;
    do {
      ahead = count - __shfl_sync(kAllLanes, lane_index() ? 0 : atomicOr(&shared.copied, 0), 0);
    } while (ahead >= kMostPrefetched);
    ++count;
    return time.lag && ahead >= 0;
  }

  template <class Row>
  __device__ void move(const Timetable& time, const Piece<Row>& piece, bool = false) {
    if (!open(time)) return;
#pragma unroll 1
    for (int top = 0; top < piece.rows; top += 4) {
      const char* row = piece.row(top + lane_index() / 8);
      wait_until(time.due + time.duration(top * piece.bytes));
#pragma unroll
      for (int first = 0; first < kKeyBytes || first < kStepBytes; first += 8 * 128) {
        if (const int byte = first + lane_index() % 8 * 128; byte < piece.bytes) prefetch_line(row + byte);
      }
    }
  }

  __device__ void move_absorber(const Timetable& time, const Element*) { open(time); }
};

template <class Mover>
__device__ inline void stream_absorbers(const Call& call, Timetable& time, Mover& mover) {
  const HeadShare own(call);
#pragma unroll 1
  for (int i = 0; i < own.slices * (kNope / kAbsorberRows); ++i, time.due += time.duration(128 * kAbsorberRows)) {
    const int slice = own.first_slice + i / (kNope / kAbsorberRows), top = i % (kNope / kAbsorberRows) * kAbsorberRows;
    mover.move_absorber(time, call.w_uk + own.head * call.w_uk_stride + top * kLatent + 64 * slice);
  }
}

// A last piece is filled up with its first key, as a weight of 0 would not undo a NaN.
// Keys beyond a ring's worth wait for attention and hold up no mail, so they are due at once.
template <class Mover>
__device__ inline void stream_keys(Shared& shared, const Call& call, Timetable& time, Mover& mover) {
  shared.planned.wait_without_limit(0);
  const int* pages = call.table + shared.plan.sequence * call.table_stride;
  int count = 0;
  const int end = __shfl_sync(kAllLanes, shared.plan.end_key, 0);
#pragma unroll 1
  for (int first = __shfl_sync(kAllLanes, shared.plan.first_key, 0); first < end; first += kPieceKeys) {
    const auto row = [&](int i) -> const char* {
      const u32 key = first + i < end ? first + i : first;
      return call.cache_row(pages[key / call.page_size], key);
    };
    mover.move(time, Piece{row, kPieceKeys, kKeyBytes, kKeyPitch}, true);
    if (++count < kSlots) time.due += time.duration(kPieceKeys * kKeyBytes);
  }
}

template <class Mover>
__device__ inline void stream(Shared& shared, const Call& call, Mover mover) {
  Timetable time = {shared.start - call.rush, call.pace, 0};
#pragma unroll 1
  for (int projection = kQkvA; projection <= kO; ++projection) {
    if (projection == kQB) time.due += call.rush + call.pause;
    if (projection == kWUV) {
      stream_absorbers(call, time, mover);
      time.lag = call.key_lag;
      stream_keys(shared, call, time, mover);
      time.pace = call.late_pace, time.lag = call.late_lag;
    }
    const Share share = Share::of(call, projection);
#pragma unroll 1
    for (int pass = share.first; pass < share.end; pass += 16 * share.tiles) {
#pragma unroll 1
      for (int byte = 0; byte < share.row_bytes; byte += kStepBytes) {
#pragma unroll 1
        for (int top = pass; top < min(pass + 16 * share.tiles, share.end); top += 16) {
          const auto row = [&](int i) { return share.matrix + i64(top + i) * share.row_bytes + byte; };
          const Piece piece = {row, min(share.end - top, 16), min(share.row_bytes - byte, kStepBytes), kWeightPitch};
          mover.move(time, piece);
          time.due += time.duration(piece.rows * piece.bytes);
        }
      }
    }
  }
}
