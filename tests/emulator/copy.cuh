// Takes the place of common/copy.cuh, which is all PTX.
#pragma once

extern "C" { int64_t words_loaded; }

inline int load_now(const int* global) { return *static_cast<const volatile int*>(global); }
inline void prefetch_line(const void* global) { load_now(static_cast<const int*>(global)); }
inline unsigned load_word(const void* global, bool inside, unsigned word = 0) {
  words_loaded += inside;
  return inside ? load_now(static_cast<const int*>(global)) : word;
}
template <bool kReadOnce>
inline void reload_vector(uint4& v, const void* global, bool inside) {
  words_loaded += 4 * inside;
  if (inside) v = *static_cast<const uint4*>(global);
}
inline void commit_copies() {}
template <int kStillRunning>
inline void wait_for_copies() {}
