// Takes the place of topk_indices/access.cuh, which is all PTX.
#pragma once
#include "common/copy.cuh"

inline void store_word(int* global, int word, bool inside) { if (inside) *global = word; }
inline void prefetch_into_l2(const void* global, bool inside) { if (inside) prefetch_line(global); }
inline void prefetch_into_l1(const void* global, bool inside) { if (inside) prefetch_line(global); }
inline void copy_word_async(float* to, const float* global) { *to = __uint_as_float(load_word(global, true)); }
