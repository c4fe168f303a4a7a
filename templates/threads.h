// Sharing a kernel's parallel axes among threads.
#pragma once
#include "interface.h"

namespace lf {

// About two microseconds of vector instructions: less is not worth waking a thread for.
constexpr i64 work_per_thread = 12000;

// An axis is cut only at multiples of its granule, and not at all if that is 0.
struct Extent { i64 size, granule; };

// Cuts a box into `parts` boxes, each prime factor along the axis where it wastes the least.
inline bool share(const Extent* axes, int rank, int parts, int part, Range* box) {
  if (parts == 1) {
    for (int axis = 0; axis < rank; ++axis) {
      if (!(box[axis] = {0, axes[axis].size}).stop) return false;
    }
    return true;
  }
  i64 cuts[rank];
  for (int axis = 0; axis < rank; ++axis) cuts[axis] = 1;
  auto units = [&](int axis) {
    return axes[axis].granule ? (axes[axis].size + axes[axis].granule - 1) / axes[axis].granule : 1;
  };
  for (int factor = 2; parts > 1; ++factor) {
    for (; parts % factor == 0; parts /= factor) {
      int best = 0;
      f64 best_share = 2;
      for (int axis = 0; axis < rank; ++axis) {
        auto longest = [&](i64 pieces) { return f64((units(axis) + pieces - 1) / pieces); };
        f64 left = longest(cuts[axis] * factor) / longest(cuts[axis]);
        if (left < 0.92 * best_share) best = axis, best_share = left;  // outer axes win near ties
      }
      cuts[best] *= factor;
    }
  }
  bool has_work = true;
  for (int axis = rank - 1; axis >= 0; part /= cuts[axis--]) {
    i64 mine = part % cuts[axis], granule = axes[axis].granule ? axes[axis].granule : axes[axis].size;
    box[axis] = {units(axis) * mine / cuts[axis] * granule,
                 least(units(axis) * (mine + 1) / cuts[axis] * granule, axes[axis].size)};
    has_work &= box[axis].start < box[axis].stop;
  }
  return has_work;
}

}  // namespace lf
