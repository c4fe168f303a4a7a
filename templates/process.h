// What a launch needs of its process: the clock, Python's signal handlers, and whether it was forked.
#pragma once
#include "interface.h"

// Under names of their own, these cannot clash with the C library's declarations.
#if defined(__APPLE__)
#define LF_C_NAME(name) "_" name
#else
#define LF_C_NAME(name) name
#endif
extern "C" {
int loopfuse_yield() asm(LF_C_NAME("sched_yield"));
int loopfuse_clock(int, long*) asm(LF_C_NAME("clock_gettime"));
}

// Python sets these when it loads the kernels, in `connect_process`.
extern "C" {
// Whether OpenMP's thread pool may be a parent process's. A nested region starts threads of its own.
__attribute__((weak, visibility("default"))) bool loopfuse_nests_regions;
// PyGILState_Ensure, PyErr_CheckSignals, PyErr_GetRaisedException and PyGILState_Release.
__attribute__((weak, visibility("default"))) void* loopfuse_python[4];
// The exception that a signal handler raised, after a launch ends with `Interrupt`.
__attribute__((weak, visibility("default"))) void* loopfuse_interrupt;
}

namespace lf {

inline i64 nanoseconds() {
  long time[2];
  loopfuse_clock(0, time);  // the one clock with the same number everywhere. A jump costs only speed
  return time[0] * 1000000000LL + time[1];
}

// Taking the GIL may wait for another thread, so signals are handled only at this interval.
inline bool is_signal_check_due(Fault& fault) {
  constexpr u64 interval = 100'000'000;
  if (!loopfuse_python[0]) return false;
  if (!fault.last_signal_check) return fault.last_signal_check = nanoseconds(), false;
  return u64(nanoseconds() - fault.last_signal_check) > interval;
}

// Runs Python's pending signal handlers. Call it outside any parallel region.
inline void check_signals(Fault& fault) {
  const int state = ((int (*)())loopfuse_python[0])();
  if (((int (*)())loopfuse_python[1])()) {
    loopfuse_interrupt = ((void* (*)())loopfuse_python[2])();
    fault.raise(Interrupt, "a signal handler raised an exception");
  }
  ((void (*)(int))loopfuse_python[3])(state);
  fault.last_signal_check = nanoseconds();
}

}  // namespace lf
