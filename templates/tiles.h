// The innermost parts of a matrix product: packing an operand, and one tile of the result.
#pragma once
#include "memory.h"

namespace lf {

// Products of T are summed in this type.
template <class T> using Sum = choose<same<T, f64>, f64, f32>;
template <class S> constexpr int lanes_for = LF_BYTES / sizeof(S);
template <class S> using Lanes = vec<S, lanes_for<S>>;

#if defined(__AVX512F__) || defined(__aarch64__)  // 32 registers
constexpr int tile_vectors = 4, dot_rows = 4;
#else
constexpr int tile_vectors = 2, dot_rows = 2;
#endif
constexpr int tile_rows = 6, dot_columns = 4, line_bytes = 64;
template <class S> constexpr int panel_width = tile_vectors * lanes_for<S>;

// Whether a lane holds two steps of the depth, which one instruction multiplies and adds.
#if defined(__AVX512BF16__)
template <class T> constexpr bool is_paired = same<T, bf16>;
#else
template <class T> constexpr bool is_paired = false;
#endif

template <bool Paired = false, class V> LF_INLINE V multiply_add(V a, V b, V total) {
#if defined(__AVX512BF16__)
  if constexpr (Paired) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
  }
#endif
#if defined(__AVX2__) || defined(__aarch64__)
  return fma(a, b, total);
#else
  return a * b + total;
#endif
}

template <int Half, class V, class F> LF_INLINE auto across_lanes(V v, F merge) {
  if constexpr (Half == 0) return v[0];
  else return across_lanes<Half / 2>(merge(v, swap_lanes<Half>(v)), merge);
}
template <class V> LF_INLINE auto sum_of_lanes(V v) {
  return across_lanes<lanes<V> / 2>(v, [](V a, V b) LF_LAMBDA { return a + b; });
}

// Memory that will be needed next, as evenly spaced runs. Each `step` prefetches a few lines of it.
struct Ahead {
  const char* run = nullptr;
  i64 runs = 0, gap = 0, bytes = 0, at = 0, lines = 0;

  Ahead& over(i64 steps) {
    lines = runs ? u32(runs * (bytes / line_bytes + 1) - 1) / u32(steps) + 1 : 0;
    return *this;
  }
  LF_INLINE void step() {
    if (runs <= 0) return;
    i64 place = at, left = lines;
    do {
      __builtin_prefetch(run + place, 0, 2);
      if ((place += line_bytes) > bytes) {
        place = 0, run += gap;
        if (!--runs) break;
      }
    } while (--left);
    at = place;
  }
};
constexpr int depth_for_a_step = 16;

template <class S> struct Tile {
  const S* rows[tile_rows];
  const i64* offsets;  // of each step of the depth, from the start of a row
  const S* panel;
  i64 panel_pitch, depth;
  S* result;
  i64 pitch;
  bool adds;
  Ahead next_rows, next_panels;
};

// result[i][j] is the sum over k of rows[i][offsets[k]] * panel[k][j].
template <class T, int Rows, int Vectors> __attribute__((noinline)) void outer_tile(Tile<Sum<T>>& tile) {
  using S = Sum<T>;
  using V = Lanes<S>;
  V totals[Rows][Vectors] = {};
  const S *panel = tile.panel, *rows[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) rows[i] = tile.rows[i];
  const i64 *offset = tile.offsets, *end = offset + tile.depth, pitch = tile.panel_pitch;
  auto step = [&](i64 along) LF_LAMBDA {
    V columns[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) columns[j] = read<V>(panel + j * lanes<V>);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      V factor = filled<V>(read<S>(rows[i] + along));
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) totals[i][j] = multiply_add<is_paired<T>>(factor, columns[j], totals[i][j]);
    }
    panel += pitch;
  };
  // With 16 registers a step is so short that the loop's own instructions would slow it.
  if constexpr (tile_vectors == 2 && Rows * Vectors == 2 * tile_rows) {
    for (; end - offset > depth_for_a_step; offset += depth_for_a_step) {
      tile.next_rows.step(), tile.next_panels.step();
#pragma GCC unroll 16
      for (int k = 0; k < depth_for_a_step; ++k) step(offset[k]);
    }
  }
  do {
    tile.next_rows.step(), tile.next_panels.step();
    const i64* stop = least(offset + depth_for_a_step, end);
    do step(*offset); while (++offset != stop);
  } while (offset != end);
  V* result = (V*)tile.result;
  const i64 result_pitch = tile.pitch / lanes<V>;
  const bool adds = tile.adds;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i, result += result_pitch) {
    asm("" : "+r"(result));  // or GCC works out every address ahead, and spills them
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) result[j] = adds ? result[j] + totals[i][j] : totals[i][j];
  }
}

// The smallest tile with at least `rows` rows. Those past the last must repeat a valid one.
template <class T, int Vectors = tile_vectors> auto outer_tile_for(int rows, int vectors) -> void (*)(Tile<Sum<T>>&) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return outer_tile_for<T, Vectors - 1>(rows, vectors);
  }
  if constexpr (Vectors == tile_vectors) {
    if (rows == 1) return outer_tile<T, 1, Vectors>;
    if (rows <= 2) return outer_tile<T, 2, Vectors>;
    if (rows <= 4) return outer_tile<T, 4, Vectors>;
  }
  return outer_tile<T, tile_rows, Vectors>;
}

// result[i][j] is the dot product of rows[i] and columns[j], which are contiguous.
template <class T, int Rows>
__attribute__((noinline)) void dot_tile(const T* const* rows, const T* const* columns, i64 depth, i64 ahead,
                                        Sum<T>* result, i64 pitch) {
  using V = Lanes<Sum<T>>;
  V totals[Rows][dot_columns] = {};
  auto step = [&](i64 k, auto count) LF_LAMBDA {
    V factors[Rows];
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) factors[i] = load<lanes<V>>(rows[i] + k, count);
#pragma GCC unroll 8
    for (int j = 0; j < dot_columns; ++j) {
      V column = load<lanes<V>>(columns[j] + k, count);
      __builtin_prefetch(columns[j] + k + ahead, 0, 2);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) totals[i][j] = multiply_add(factors[i], column, totals[i][j]);
    }
  };
  i64 k = 0;
  for (; k + lanes<V> <= depth; k += lanes<V>) step(k, Whole{});
  if (k < depth) step(k, int(depth - k));
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < dot_columns; ++j) result[i * pitch + j] = sum_of_lanes(totals[i][j]);
  }
}

// to[k*pitch + j] = from[offsets[j] + k], for one vector of j. Lanes past `count` repeat the last.
template <class T>
__attribute__((noinline)) void pack_transposed(const T* from, const i64* offsets, int count, i64 depth, Sum<T>* to,
                                               i64 pitch) {
  using V = Lanes<Sum<T>>;
  constexpr int N = lanes<V>;
  const T* sources[N];
  for (int j = 0; j < N; ++j) sources[j] = from + offsets[least(j, count - 1)];
  if (depth < N) {
    for (i64 k = 0; k < depth; ++k) {
      for (int j = 0; j < N; ++j) to[k * pitch + j] = load<1>(sources[j] + k, Whole{})[0];
    }
    return;
  }
  for (i64 next = 0; next < depth; next += N) {
    i64 k = least(next, depth - N);  // the last square may overlap the one before it
    V square[N];
#pragma GCC unroll 16
    for (int j = 0; j < N; ++j) square[j] = load<N>(sources[j] + k, Whole{});
    transpose<N / 2>(square);
#pragma GCC unroll 16
    for (int j = 0; j < N; ++j) *(V*)(to + (k + j) * pitch) = square[j];
  }
}

}  // namespace lf
