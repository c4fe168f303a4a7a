// What kernels and the executor that runs them agree on.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using f64 = double;

#define LF_EXPORT extern "C" __attribute__((visibility("default")))

extern "C" {
void* dlsym(void*, const char*) noexcept;
// The handle of PyTorch's library, which whoever loads the kernels may set.
__attribute__((weak, visibility("default"))) void* loopfuse_torch;
}

namespace lf {

struct Range { i64 start, stop; };

union Word { i64 integer; f64 real; void* pointer; };

enum Exception { NoError, IndexError, MemoryError, RuntimeError, Interrupt };

// A kernel that meets bad data records it here and carries on with a harmless value.
struct Fault {
  Exception exception = NoError;
  const char* message = nullptr;
  bool is_claimed = false;
  i64 last_signal_check = 0;

  __attribute__((cold, noinline)) void raise(Exception kind, const char* text) {
    if (!__atomic_test_and_set(&is_claimed, __ATOMIC_RELAXED)) exception = kind, message = text;
  }
};

// It takes its buffers, symbols and params, and covers one range of each parallel axis.
using Kernel = void (*)(const Word* operands, const Range* box, Fault& fault);

template <class T> constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T most(T a, T b) { return a < b ? b : a; }

}  // namespace lf
