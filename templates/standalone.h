// Runs kernels without Python, on the OpenMP that the compiler was asked for.
#pragma once
#include "arena.h"
#include "process.h"
#include "threads.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace lf {

struct Argument {
  Word word;
  template <class T> Argument(T integer) { word.integer = integer; }
  template <class T> Argument(T* pointer) { word.pointer = (void*)pointer; }
  Argument(f64 real) { word.real = real; }
};

// `choose(part, parts, box)` gives a thread its share, and says whether that holds any work.
template <int Rank, int Count, class F>
void run_in_parts(Kernel kernel, const Argument (&arguments)[Count], i64 work, Fault& fault, F choose) {
  if (!fault.exception && is_signal_check_due(fault)) check_signals(fault);
  if (fault.exception) return;
  int parts = 1;
  auto run_part = [&](int part) {
    Word words[Count];
    Range box[Rank];
    for (int at = 0; at < Count; ++at) words[at] = arguments[at].word;
    if (choose(part, parts, box)) kernel(words, box, fault);
  };
#ifdef _OPENMP
  parts = most<i64>(least<i64>(omp_get_max_threads(), work / work_per_thread), 1);
  if (parts > 1) {
    auto start_region = [&] {
#pragma omp parallel for schedule(static, 1)
      for (int part = 0; part < parts; ++part) run_part(part);
    };
    if (!loopfuse_nests_regions) return start_region();
#pragma omp parallel num_threads(1)
    start_region();
    return;
  }
#endif
  run_part(0);
}

// Shares `axes` among the threads.
template <int Count, int Rank>
void run(Kernel kernel, const Argument (&arguments)[Count], const Extent (&axes)[Rank], i64 work, Fault& fault) {
  run_in_parts<Rank>(kernel, arguments, work, fault,
                     [&](int part, int parts, Range* box) { return share(axes, Rank, parts, part, box); });
}

// For a kernel that has no parallel axis, or that divides its own work.
template <int Count> void run(Kernel kernel, const Argument (&arguments)[Count], i64 work, Fault& fault) {
  run_in_parts<1>(kernel, arguments, work, fault, [](int part, int parts, Range* box) { return *box = {part, parts}, true; });
}

}  // namespace lf
