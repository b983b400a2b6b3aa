// A token's scores, and how its cluster turns them into its list. It follows the template's constants.
#pragma once
#include "common/cluster.cuh"
#include "common/copy.cuh"
#include "common/numbers.cuh"
#include "topk_indices/select.cuh"

#define TOPK_PARAMETERS                                                                                          \
  const float *logits, const int *ends, const int *starts, const int *table, const int *seq_ids, int *out, int k, \
      int kv_len, int reach, int page_size, int table_rows, i64 logits_stride, i64 table_stride, i64 out_stride,  \
      int *too_long
#define TOPK_ROW(token)                                                                                             \
  Row(token, logits + token * logits_stride, ends, starts, table, seq_ids, kv_len, reach, table_rows, table_stride, \
      too_long)

// A token's range of scores. Positions count from its start. One that the table cannot address is empty.
struct Row {
  const float* scores;
  const int* pages = nullptr;
  int start, length;

  __device__ Row(int token, const float* logits, const int* ends, const int* starts, const int* table,
                 const int* seq_ids, int kv_len, int reach, int table_rows, i64 table_stride, int* too_long) {
    const int end = ends[token], sequence = seq_ids ? seq_ids[token] : token;
    start = min(max(starts ? starts[token] : 0, 0), kv_len);
    length = max(min(max(end, 0), kv_len) - start, 0);
    scores = logits + start;
    if (table && u32(sequence) >= table_rows) length = 0;
    else if (table) pages = table + sequence * table_stride;
    if (length > reach) *too_long = length, length = 0;
  }

  __device__ int result(u32 position, u32 page_size) const {
    if (!pages) return start + position;
    const int page = pages[position / page_size];
    return page < 0 ? -1 : page * page_size + position % page_size;
  }

  __device__ void bring_page_into_l1(u32 position, u32 page_size) const {
    if (pages) load_now(pages + position / page_size);
  }
};

// Fills a list of k from a whole cluster, where there is no choice to make.
template <class Store>
__device__ inline void take_all(int length, int k, Store store) {
  for (int i = block_rank() * kThreads + threadIdx.x; i < k; i += kCluster * kThreads) store(i, i < length);
}

__device__ inline void list_all(const Row& row, int k, int page_size, int* out) {
  take_all(row.length, k, [&](int i, bool is_real) { out[i] = is_real ? row.result(i, page_size) : -1; });
}

// The row has more than k scores.
__device__ inline void list_best(Selection& selection, const Row& row, int k, int page_size, int* out) {
  const auto store = [&](int i, int position) { out[i] = row.result(position, page_size); };
  selection.run(row.scores, row.length, k, store, [&](int position) { row.bring_page_into_l1(position, page_size); });
}
