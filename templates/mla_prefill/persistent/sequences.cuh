// The rows of the sequences, and their order. It follows layout.cuh.

constexpr int kSortedTogether = 256;

struct Span {
  int start, length;

  // Bad offsets are clamped, so that no job leaves the tensor. Empty unless `inside`.
  static __device__ Span of(const int* cu_seqlens, int sequence, int rows, bool inside) {
    const int first = load_word(cu_seqlens + sequence, inside), last = load_word(cu_seqlens + sequence + 1, inside);
    const int start = min(max(first, 0), rows);
    return {start, min(max(last, start), rows) - start};
  }
  __device__ Span in_lane(int lane) const {
    return {__shfl_sync(kAllLanes, start, lane), __shfl_sync(kAllLanes, length, lane)};
  }
  __device__ u32 tiles() const { return cdiv(length, kTileRows); }
};

struct Sequence {
  Span queries, keys;

  // This lane's, of the 32 from `first` on. With kRanked, they count in the order of their jobs.
  template <bool kRanked>
  static __device__ Sequence of_lane(const Call& call, int first) {
    const int rank = first + lane_index();
    const bool inside = rank < call.batch;
    const int sequence = kSorts && kRanked ? load_word(call.order + rank, inside) : rank;
    return {Span::of(call.cu_seqlens_q, sequence, call.tokens, inside),
            Span::of(call.cu_seqlens_k, sequence, call.keys, inside)};
  }
};

// Those with the most keys come first. It also clears the count of claimed jobs.
__device__ inline void order_by_length(const int* cu_seqlens_k, int* order, int batch, int keys) {
  __shared__ int lengths[kSortedTogether];
  const int first = blockIdx.x * kSortedTogether, count = min(batch - first, kSortedTogether), own = threadIdx.x;
  const int length = lengths[own] = Span::of(cu_seqlens_k, first + own, keys, own < count).length;
  __syncthreads();
  int rank = 0;
  for (int other = 0; other < count; ++other) rank += lengths[other] > length - (other < own);
  if (own < count) order[first + rank] = first + own;
  if (first + own == 0) order[batch] = 0;
}
