// What each block of layer/whole does, and the pieces in which it reads that. A piece fills one slot of the ring.
#pragma once

// The pitches spread a warp's reads over the banks.
constexpr int kStepBytes = 1024, kWeightPitch = kStepBytes + 64;  // of 16 rows of weights
constexpr int kKeyBytes = kWidth * kCacheBytes, kKeyPitch = kKeyBytes + 16, kPieceKeys = 32 / kCacheBytes;
constexpr int kAbsorberRows = kNope > 128 ? kNope / 2 : kNope, kAbsorberPitch = 128 + 16;  // of a slice of W_UK
constexpr int kSlotBytes = 32 * (kWidth + 16);
constexpr int kStepKeys = 1024 / kRows, kStepPieces = kStepKeys / kPieceKeys, kFewestKeys = 32;

// A power of two of blocks, up to kSlices, share each head's W_UK and W_UV.
struct HeadShare {
  int head, first_slice, slices;

  __device__ explicit HeadShare(const Call& call)
      : head(blockIdx.x >> call.head_shift), first_slice((blockIdx.x * kSlices >> call.head_shift) % kSlices),
        slices(head < call.heads ? kSlices >> call.head_shift : 0) {}
};

enum Projection { kQkvA, kQB, kWUV, kO };

// A block's rows of one projection. They come in passes of some tiles of 16, each pass by steps along the rows.
struct Share {
  const char* matrix;
  int row_bytes, first, end, tiles;

  static __device__ Share of(const Call& call, int projection) {
    const auto dealt_out = [](const char* matrix, int columns, int first, int each, int rows, int tiles) {
      return Share{matrix, columns * kWeightBytes, first + int(blockIdx.x) * each,
                   first + min(int(blockIdx.x + 1) * each, rows), tiles};
    };
    if (projection == kQkvA) return dealt_out(call.qkv_a, call.k, 0, call.qkv_a_rows, call.n, 1);
    if (projection == kO) return dealt_out(call.o, call.heads * call.value, 0, call.o_rows, call.k, 4);
    if (projection == kQB) {
      return dealt_out(call.q_b, call.rank ? call.rank : call.k, call.first_row, call.q_b_rows,
                       call.heads * kHeadWidth, 2);
    }
    const HeadShare own(call);
    const int each = call.value / kSlices;
    return {reinterpret_cast<const char*>(call.w_uv + own.head * call.w_uv_stride), 2 * kLatent,
            own.first_slice * each, (own.first_slice + own.slices) * each, 1};
  }
};

// What only the device knows of the step. Attention has `groups` of kRows rows for each sequence, and `splits` blocks
// for each group.
struct alignas(16) StepPlan {
  struct Token {
    const char* cache_row;  // or null, if it has no key to cache
    u32 page;
    int visible;  // keys, of which the last is its own
    int parts;    // of its sequence's splits, those that have keys
    u32 padding;  // what it attends to where there are none: zeros, or NaN after a broken promise
  } tokens[8];
  int sequence, split, first_row, end_row, first_key, end_key;  // of this block

  // From one warp. It checks the promises too.
  __device__ void make(const Call& call) {
    const int lane = lane_index(), group = blockIdx.x / call.splits, own = group / call.groups;
    if (lane < kLatent / 32) prefetch_line(call.kv_norm + 32 * lane);
    if (lane < 2) prefetch_line(call.frequencies + 32 * lane);
    wait_for_previous_kernel();
    const Sequence lanes(call, lane);
    if (const int channel = 64 * blockIdx.x; lane < call.tokens && channel < call.k) {
      prefetch_line(call.x + lane * call.x_stride + channel);
    }
    const bool is_void = __any_sync(kAllLanes, lane < call.batch && voids_the_call(call, lanes, blockIdx.x == 0));
    const int length = is_void ? 0 : lanes.length(call), each = max(cdiv(length, call.splits), kFewestKeys);
    const auto of = [](int value, int number) { return __shfl_sync(kAllLanes, value, number); };

    int number = 0;  // of the sequence that has this lane's token
#pragma unroll
    for (int other = 0; other < 8; ++other) number += of(lanes.end, other) <= lane;
    const int end = of(lanes.end, number), visible = of(length, number) - (end - 1 - lane);
    const bool is_owned = (of(lanes.first, number) <= lane) & (number < call.batch) & !is_void;
    const bool is_placed = is_owned && visible > 0;
    const u32 page = call.page(number, visible - 1, is_placed);

    const int own_split = blockIdx.x - group * call.splits, first = own_split * of(each, own);
    const int last = min(first + of(each, own), of(length, own));
    if (const u32 entry = first / call.page_size + 32 * lane; u64(entry) * call.page_size < last) {
      prefetch_line(call.table + own * call.table_stride + entry);
    }
    const bool lacks_page = is_placed && page >= call.pages;
    if (lacks_page) *call.bad_page = page;
    const u32 broken = __reduce_or_sync(kAllLanes, u32(lacks_page) << number);
    const bool is_broken = is_void || is_owned && broken >> number & 1, attends = is_placed && !is_broken;
    const int parts = of(cdiv(length, each), number);
    if (lane < 8) {
      tokens[lane] = {attends ? call.cache_row(page, visible - 1) : nullptr, page, attends ? visible : 0,
                      attends ? parts : 0, is_broken ? 0x7fff7fffu : 0};
    }
    const int top = of(lanes.first, own) * call.heads + (group - own * call.groups) * kRows;
    const int bottom = min(of(lanes.end, own) * call.heads, top + kRows);
    if (lane > 0) return;
    sequence = own, split = own_split, first_row = top, end_row = bottom, first_key = first;
    end_key = own < call.batch && top < bottom && !(broken >> own & 1) ? last : 0;
  }
};
