// Takes the place of common/copy.cuh, which is all PTX.
#pragma once

extern "C" { int64_t words_loaded; }

inline int load_now(const int* global) { return *static_cast<const volatile int*>(global); }
inline void prefetch_line(const void* global) { load_now(static_cast<const int*>(global)); }
inline unsigned load_word(const void* global, bool inside, unsigned word = 0) {
  words_loaded += inside;
  return inside ? load_now(static_cast<const int*>(global)) : word;
}
