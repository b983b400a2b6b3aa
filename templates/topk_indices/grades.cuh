// Reads scores into grades, and compares those with a bar. It follows the template's constants.
#pragma once
#include "topk_indices/scales.cuh"

// The scores at the places from `first`, which is below 4, up to `end`. Place 0 is aligned to 16 bytes.
struct Stretch {
  const float* base;
  int first, end;

  static __device__ Stretch of(const float* scores, int length) {
    const int first = reinterpret_cast<u64>(scores) / 4 % 4;
    return {scores - first, first, first + length};
  }
  // For a rare pass. The compiler would otherwise keep what that has in common with the first pass in registers.
  __device__ Stretch afresh() const { return {held(base), held(first), held(end)}; }
  // `from` is a multiple of 4, and not 0.
  __device__ Stretch piece(int from, int most) const { return {base + from, 0, min(end - from, most)}; }

  // A bit for each of the kRun places from `place` on that has a score. `place` is below `end`.
  __device__ u32 run_mask(int place) const {
    return ~0u >> (32 - min(end - place, kRun)) & ~0u << (place == 0 ? first : 0);
  }
};

// A byte of shared memory for each of the first `room` places of a stretch.
struct Grades {
  u32* words;
  int room;
};

// The grades of kRun neighbouring places.
struct Run {
  static_assert(kRun == 16 || kRun == 32, "a run is whole vectors of grades, and its marks are one word");
  uint4 vectors[kRun / 16];

  __device__ Run(Grades grades, int place) {
#pragma unroll
    for (int i = 0; i < kRun / 16; ++i) vectors[i] = reinterpret_cast<const uint4*>(grades.words)[u32(place) / 16 + i];
  }

  // A bit for each grade above `bar`. Those are the bytes that carry when 255 - bar is added to them.
  __device__ u32 above(u32 bar) const {
    constexpr u32 kTops = 0x80808080, kTopsToNibble = 0x00204081;
    const u32 addend = (255 - bar) * 0x01010101;
    u32 marks = 0;
    const auto prepend = [&](u32 word) {
      const u32 low_sums = (word & ~kTops) + (addend & ~kTops);
      const u32 carries = (word & addend | (word | addend) & low_sums) & kTops;
      marks = __funnelshift_l(carries * kTopsToNibble, marks, 4);
    };
#pragma unroll
    for (int i = kRun / 16 - 1; i >= 0; --i) {
      prepend(vectors[i].w), prepend(vectors[i].z), prepend(vectors[i].y), prepend(vectors[i].x);
    }
    return marks;
  }
};

// One pass of a block over a stretch. A thread reloads each of its two batches as soon as it has graded that one.
// The up to three scores before the first whole vector and after the last have a thread each.
template <int kBatch>
struct Reader {
  // Starts the loads.
  __device__ Reader(Stretch stretch) {
    const int first_vector = stretch.first > 0, end_vector = max(stretch.end >> 2, first_vector);
    vector = first_vector + threadIdx.x, left = end_vector - vector;
    from = reinterpret_cast<const uint4*>(stretch.base) + vector;
    load(0, 0), load(1, kBatch);
    const int in_head = stretch.first + threadIdx.x;
    const int place = in_head < 4 * first_vector ? in_head : in_head + 4 * (end_vector - first_vector);
    odd_place = held(place < stretch.end ? place : -1);
    odd_score = __uint_as_float(load_word(stretch.base + place, odd_place >= 0));
  }

  // Stores the grades that there is room for, and calls count(grade) for all.
  template <class Scale, class Count>
  __device__ void grade(const Scale scale, Grades grades, Count count) {
    const auto counted = [&](float score) {
      const u32 grade = scale(score);
      count(grade);
      return grade;
    };
    const auto grade_batch = [&](int batch) {
      u32* to = grades.words + vector;
      const int room_left = held(int(u32(grades.room) / 4) - vector);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int step = (batch * kBatch + i) * kThreads;
        if (step >= left) break;
        const uint4 v = batches[batch][i];
        const u32 x = counted(__uint_as_float(v.x)), y = counted(__uint_as_float(v.y));
        const u32 z = counted(__uint_as_float(v.z)), w = counted(__uint_as_float(v.w));
        const u32 word = __byte_perm(x + 256 * y, z + 256 * w, 0x5410);
        if (step < room_left) to[step] = word;
      }
    };
    constexpr int kRound = 2 * kBatch * kThreads;
#pragma unroll 1
    for (; left > 0; left -= kRound, vector += kRound, from += kRound) {
      grade_batch(0), load(0, 2 * kBatch);
      grade_batch(1), load(1, 3 * kBatch);
    }
    if (odd_place >= 0) {
      const u32 grade = counted(odd_score);
      if (odd_place < grades.room) reinterpret_cast<unsigned char*>(grades.words)[odd_place] = grade;
    }
  }

 private:
  uint4 batches[2][kBatch];
  const uint4* from;
  int vector, left;  // this thread's next, and the stretch's whole vectors from that one on
  int odd_place;     // or -1
  float odd_score;

  __device__ void load(int batch, int first_step) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int step = (first_step + i) * kThreads;
      reload_vector<kReadOnce>(batches[batch][i], from + step, step < left);
    }
  }
};
