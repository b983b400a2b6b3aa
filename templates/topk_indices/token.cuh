// A token's range of scores, and what its list says for each of them. It follows the template's constants.
#pragma once
#include "common/numbers.cuh"
#include "topk_indices/access.cuh"

// Positions count from the start of the range.
struct Token {
  const float* scores;
  int* out;
  int start, length;
  const int* pages = nullptr;
  u32 page_size;
  u64 per_page;

  __device__ Token(const float* logits, int any_start, int any_end, int width, int* out) : out(out) {
    start = min(max(any_start, 0), width);
    length = max(min(max(any_end, 0), width) - start, 0);
    scores = logits + start;
  }
  __device__ void page_by(const int* row, u32 size, u64 reciprocal) {
    pages = held(row), page_size = size, per_page = reciprocal;
  }

  __device__ int slot(u32 position) const {
    const auto [entry, within] = divide(position, page_size, per_page);
    const int page = load_now(pages + entry);
    return page < 0 ? -1 : page * page_size + within;
  }

  // Of those positions, as far as one sector of the table for each thread goes.
  __device__ void bring_pages_into_l1(int first, int count) const {
    if (!pages || count == 0) return;
    const u32 entry = divide(first, page_size, per_page).quotient + 8 * threadIdx.x;
    const u32 last = divide(first + count - 1, page_size, per_page).quotient;
    prefetch_into_l1(pages + min(entry, last), entry < last + 8);
  }

  // From a whole cluster, where there is no choice to make. A batch's pages are all read before it is stored.
  __device__ void list_all(int k, int thread) const {
    constexpr int kBatch = 4, kStep = kCluster * kThreads;
#pragma unroll 1
    for (int first = thread; first < k; first += kBatch * kStep) {
      int results[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) results[i] = start + first + i * kStep;
      if (pages && first < length) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) results[i] = slot(min(first + i * kStep, length - 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int position = first + i * kStep;
        store_word(out + first + i * kStep, position < length ? results[i] : -1, position < k);
      }
    }
  }
};
