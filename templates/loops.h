// Vector loops, and a thread's scratch memory.
#pragma once
#include "memory.h"

namespace lf {

// Calls step(position, Whole, slot) for the vectors from `at` that end by `stop`, and returns where
// they end. They take turns through `Slots` sets of accumulators, to hide the latency of a merge.
template <int N, int Slots, class F> LF_INLINE i64 whole_vectors(i64 at, i64 stop, F& step) {
  i64 whole = at + most<i64>(stop - at, 0) / N * N;
  if constexpr (Slots > 1) {
    for (; at + Slots * N <= whole; at += Slots * N) {
#pragma GCC unroll 8
      for (int slot = 0; slot < Slots; ++slot) step(at + slot * N, Whole{}, slot);
    }
  }
  for (; at < whole; at += N) step(at, Whole{}, 0);
  return whole;
}

// Calls step(position, count, slot) for each vector in [start, stop).
template <int N, int Slots, class F> LF_INLINE void sweep(i64 start, i64 stop, F step) {
  i64 at = whole_vectors<N, Slots>(start, stop, step);
  if constexpr (N > 1) {
    if (at < stop) step(at, int(stop - at), Slots - 1);
  }
}

// The count is Whole only for the vectors that lie within `interior`.
template <int N, int Slots, class F> LF_INLINE void sweep(i64 start, i64 stop, Range interior, F step) {
  for (i64 at = start; at < stop; at += N) {
    if (at >= interior.start) at = whole_vectors<N, Slots>(at, least(stop, interior.stop), step);
    if (at < stop) step(at, int(least<i64>(stop - at, N)), Slots - 1);
  }
}

// Memory for the length of a scope: on the stack if it is small. `data` is null if there is none.
template <class T> struct Scratch {
  alignas(64) char small[16384];
  void* block = nullptr;
  T* data = (T*)small;

  explicit Scratch(i64 count) {
    u64 bytes = (count + 16) * sizeof(T);  // a last vector may be whole
    if (bytes <= sizeof(small)) return;
    block = __builtin_malloc(bytes + 64);
    data = block ? (T*)(((u64)block + 63) & -64) : nullptr;
  }
  ~Scratch() { __builtin_free(block); }
};

}  // namespace lf
