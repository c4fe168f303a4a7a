// The memory for a call's temporaries.
#pragma once
#include "interface.h"

extern "C" int madvise(void*, __SIZE_TYPE__, int) noexcept;

namespace lf {

// Touching a fresh block costs a fault for each page. Huge pages make that several times cheaper.
inline void prefer_huge_pages(void* start, i64 bytes) {
#if defined(__linux__)
  constexpr u64 huge = 2 << 20;
  constexpr int advise_huge_pages = 14;
  u64 first = ((u64)start + huge - 1) & -huge, last = ((u64)start + bytes) & -huge;
  if (bytes >= i64(2 * huge)) madvise((void*)first, last - first, advise_huge_pages);
#endif
}

// The process keeps one block between calls, up to a limit. A call that finds it taken gets its own.
class Arena {
  static constexpr i64 most_kept = 256 << 20, alignment = 64;
  static inline i64* kept = nullptr;  // a block starts with its size
  i64* block = nullptr;

 public:
  explicit Arena(i64 bytes) {
    if (!bytes) return;
    block = __atomic_exchange_n(&kept, nullptr, __ATOMIC_ACQ_REL);
    if (block && *block >= bytes) return;
    __builtin_free(block);
    if ((block = (i64*)__builtin_malloc(bytes + alignment))) prefer_huge_pages(block, bytes), *block = bytes;
  }
  ~Arena() {
    if (block && *block <= most_kept) block = __atomic_exchange_n(&kept, block, __ATOMIC_ACQ_REL);
    __builtin_free(block);
  }
  static void release() { __builtin_free(__atomic_exchange_n(&kept, nullptr, __ATOMIC_ACQ_REL)); }
  void* start() const { return block ? (void*)(((u64)block + alignment) & -alignment) : nullptr; }
};

}  // namespace lf
