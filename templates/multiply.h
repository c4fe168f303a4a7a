// One thread's part of a matrix product, by the route that suits its real sizes and strides.
//
// The *outer* route broadcasts one operand's elements from where they lie, and multiplies them by
// vectors of the other, which it packs into panels. The *dot* route packs nothing.
#pragma once
#include "tiles.h"

namespace lf {

constexpr i64 round_up(i64 x, i64 step) { return (x + step - 1) / step * step; }

// Pieces of at most `limit` that are as even as multiples of `step` can be.
constexpr i64 even_piece(i64 total, i64 limit, i64 step) {
  i64 count = most<i64>((total + limit - 1) / limit, 1);
  return round_up((total + count - 1) / count, step);
}

// Some axes, the slowest first, counted as one.
struct Walk {
  struct Axis { i64 size, stride; };
  i64 rank;
  const Axis* axes;

  i64 size() const {
    i64 size = 1;
    for (int at = 0; at < rank; ++at) size *= axes[at].size;
    return size;
  }
  bool is_even() const { return rank == 1; }
  i64 stride() const { return axes[rank - 1].stride; }
  bool is_contiguous() const { return is_even() && (stride() == 1 || size() == 1); }

  __attribute__((noinline)) i64 offset(i64 index) const {
    i64 offset = 0;
    for (i64 at = rank - 1; at > 0; index /= axes[at--].size) offset += index % axes[at].size * axes[at].stride;
    return offset + index * axes[0].stride;
  }
  __attribute__((noinline)) void list(i64 start, i64 count, i64* offsets) const {
    auto [run, step] = axes[rank - 1];
    for (i64 done = 0; done < count;) {
      i64 at = offset(start + done), stop = is_even() ? count : least(count, done + run - (start + done) % run);
      for (; done < stop; at += step) offsets[done++] = at;
    }
  }
};

// The lines `range` of an operand. A line is a row of the left one, or a column of the right one.
template <class T> struct Lines {
  const T* data;
  Walk across, depth;
  bool is_panelled;  // packed ahead of time, for the whole depth
  Range range;
  i64 first_step = 0;

  i64 count() const { return range.stop - range.start; }

  Ahead block(i64 line, i64 lines, i64 step, i64 steps) const {
    constexpr i64 bytes = sizeof(T), width = panel_width<Sum<T>>;
    if (lines <= 0) return {};
    if (is_panelled) {
      auto start = (const char*)(data + line * depth.size() + (first_step + step) * width);
      return {start, (lines + width - 1) / width, depth.size() * width * bytes, steps * width * bytes - 1};
    }
    if (!across.is_even() || !depth.is_even()) return {};
    auto start = (const char*)(data + line * across.stride() + (first_step + step) * depth.stride());
    if (depth.stride() == 1) return {start, lines, across.stride() * bytes, steps * bytes};
    if (across.stride() == 1) return {start, steps, depth.stride() * bytes, lines * bytes};
    return {};
  }
};

// Takes finished blocks of the results. That of product p starts at `block + p*gap`.
template <class S> struct Sink {
  virtual void take(S* block, i64 gap, i64 pitch, Range rows, Range columns) = 0;
};

// A thread's memory for products, which it keeps. `Use` tells apart blocks that are needed together.
template <int Use> struct Workspace {
  void* block = nullptr;
  i64 size = 0;
  ~Workspace() { __builtin_free(block); }

  __attribute__((noinline)) static void* of(i64 bytes) {
    static thread_local Workspace own;
    if (bytes > own.size) {
      __builtin_free(own.block);
      own.block = __builtin_malloc(bytes + line_bytes);
      own.size = own.block ? bytes : 0;
    }
    return own.block ? (void*)round_up((i64)own.block, line_bytes) : nullptr;
  }
};

// `left` times each of `rights`. Its methods return whether there was memory for the work.
template <class T> struct Multiplication {
  using S = Sum<T>;
  using V = Lanes<S>;
  static constexpr i64 N = lanes_for<S>, P = panel_width<S>;
  static constexpr i64 summed_depth = 256;  // longer runs of additions would lose accuracy
  static constexpr i64 most_lines = 4096, most_depth = 4096, most_rows = 1026, turned_rows = 96;

  const Lines<T>&left, *rights;
  i64 count, depth, cache_bytes;
  Sink<S>& sink;
  Ahead afterwards = {};  // what the caller will read next

  static bool is_read_in_place(const Lines<T>& vectors, i64 rows) {
    return same<T, S> && !vectors.is_panelled && vectors.across.is_contiguous() && vectors.depth.is_even() &&
           rows <= 2 * tile_rows;
  }

  // Broadcasting from these would touch a distant line at each step, so a strip is packed first.
  static bool is_staged(const Lines<T>& scalars) {
    return scalars.across.is_contiguous() && scalars.count() > N && scalars.depth.is_even() && scalars.depth.stride() > 4 * P;
  }

  // In cycles for each step of the depth.
  static f64 outer_cost(const Lines<T>& scalars, i64 scalar_count, const Lines<T>& vectors, i64 vector_count) {
    if (scalars.is_panelled) return 1e300;
    i64 rows = scalars.count(), columns = round_up(vectors.count(), N) / N;
    f64 packing = vectors.is_panelled || is_read_in_place(vectors, rows) ? 0
                  : vectors.across.is_contiguous()                       ? 2
                  : vectors.depth.is_contiguous()                        ? 4
                                                                         : 1.5 * N;
    f64 tiles = most<f64>(round_up(rows, columns < tile_vectors ? tile_rows : 2), 2) * most<f64>(columns, 1.5) / (is_paired<T> ? 4 : 2);
    f64 staging = is_staged(scalars) ? 4.0 * rows / N * (columns / N + 1) : 0;
    return scalar_count * staging + vector_count * (scalar_count * tiles + packing * columns);
  }

  bool run() {
    const Lines<T>& right = rights[0];
    i64 rows = left.count(), columns = right.count();
    if (rows <= 0 || columns <= 0) return true;
    f64 results = f64(count) * rows * columns / N / most<i64>(depth, 1);
    f64 straight = outer_cost(left, 1, right, count), turned = outer_cost(right, count, left, 1) + 6 * results;
    if (left.depth.is_contiguous() && right.depth.is_contiguous() && !left.is_panelled && !right.is_panelled) {
      f64 dots = f64(count) * most<i64>(rows, 2) * round_up(columns, dot_columns) / N * 0.6 + 3 * N * results;
      if (dots < least(straight, turned)) return dot();
    }
    return straight <= turned ? outer(&left, 1, rights, count, false) : outer(rights, count, &left, 1, true);
  }

  __attribute__((noinline)) bool dot() {
    constexpr i64 height = 4 * dot_rows, width = 256, gap = height * width;
    S* block = (S*)Workspace<0>::of(count * gap * sizeof(S));
    if (!block) return false;
    const Lines<T>& right = rights[0];
    i64 row_offsets[height], column_offsets[width];
    i64 ahead = right.across.stride() * dot_columns * (depth < 256 ? 4 : 1);
    for (i64 row = left.range.start; row < left.range.stop; row += height) {
      i64 rows = least(height, left.range.stop - row);
      left.across.list(row, rows, row_offsets);
      for (i64 column = right.range.start; column < right.range.stop; column += width) {
        i64 columns = least(width, right.range.stop - column);
        right.across.list(column, columns, column_offsets);
        for (i64 p = 0; p < count; ++p) {
          for (i64 j = 0; j < columns; j += dot_columns) {
            const T *x[dot_rows], *y[dot_columns];
            for (i64 at = 0; at < dot_columns; ++at) {
              y[at] = rights[p].data + right.first_step + column_offsets[least(j + at, columns - 1)];
            }
            for (i64 i = 0; i < rows; i += dot_rows) {
              for (i64 at = 0; at < dot_rows; ++at) x[at] = left.data + left.first_step + row_offsets[least(i + at, rows - 1)];
              auto tile = rows - i == 1 ? dot_tile<T, 1> : rows - i == 2 ? dot_tile<T, 2> : dot_tile<T, dot_rows>;
              tile(x, y, depth, ahead, block + p * gap + i * width + j, width);
            }
          }
        }
        sink.take(block, gap, width, {row, row + rows}, {column, column + columns});
      }
    }
    return true;
  }

  // Panels of P lines, each `steps` deep. Lanes past the last line hold harmless numbers.
  __attribute__((noinline)) static void pack(const Lines<T>& from, i64 line, i64 lines, i64 step, i64 steps, S* to) {
    if (lines <= 0) return;
    i64 across[lines], along[steps + 1];
    auto place = [&](i64 j) { return to + j / P * P * steps + j % P; };
    from.across.list(line, from.across.is_contiguous() ? 1 : lines, across);
    step += from.first_step;
    if (from.depth.is_contiguous() && !from.across.is_contiguous()) {
      for (i64 j = 0; j < lines; j += N) pack_transposed(from.data + step, across + j, least(N, lines - j), steps, place(j), P);
      return;
    }
    from.depth.list(step, steps, along);
    for (i64 k = 0; k < steps; ++k) {
      const T* row = from.data + along[k];
      u64 j = 0;
      if (from.across.is_contiguous()) {
        row += across[0];
        for (; j + N <= u64(lines); j += N) *(V*)(place(j) + k * P) = load<N>(row + j, Whole{});
        if (j < u64(lines)) *(V*)(place(j) + k * P) = load<N>(row + j, int(lines - j));
      } else {
        for (; j < u64(lines); j += N) {
          *(V*)(place(j) + k * P) = gather<N>(row, [&](int lane) { return across[j + lane]; }, int(least<i64>(N, lines - j)));
        }
      }
    }
  }

  static void pack_for_tiles(const Lines<T>& from, i64 line, i64 lines, i64 step, i64 steps, S* to) {
    pack(from, line, lines, step, steps, to);
    if constexpr (is_paired<T>) {
      for (i64 j = 0; j < lines; j += N) {
        auto* column = (vec<u32, N>*)(to + j / P * P * steps + j % P);
        for (i64 k = 0; k < steps; k += 2) {
          auto first = column[k * tile_vectors] >> 16;
          column[k / 2 * tile_vectors] = k + 1 < steps ? first | column[(k + 1) * tile_vectors] : first;
        }
      }
    }
  }

  // A half-precision row is widened, or laid out in pairs, once and not at each broadcast.
  static const S* widened(const T* row, const i64* offsets, i64 steps, bool is_contiguous, S* to) {
    if constexpr (same<T, S>) return row;
    if (is_paired<T> && is_contiguous && steps % 2 == 0) return steps ? (const S*)(row + offsets[0]) : to;
    for (i64 k = 0; k < steps; k += N) {
      int count = least(N, steps - k);
      V values = is_contiguous ? load<N>(row + offsets[k], count)
                               : gather<N>(row, [&](int lane) { return offsets[k + lane]; }, count);
      store((choose<is_paired<T>, T, S>*)to + k, values, Whole{});
    }
    return to;
  }

  // If `turns`, the vectors run down the result's columns, and finished blocks are transposed.
  __attribute__((noinline)) bool outer(const Lines<T>* scalars, i64 scalar_count, const Lines<T>* vectors,
                                       i64 vector_count, bool turns) {
    const Lines<T>&a = scalars[0], &b = vectors[0];
    const bool in_place = is_read_in_place(b, a.count());
    const i64 budget = cache_bytes / (is_paired<T> ? 2 : 3) / sizeof(S) / vector_count;
    i64 width = even_piece(b.count(), most(budget / least(most<i64>(depth, 64), 384LL) / P, 1LL) * P, P);
    if (b.is_panelled && a.count() <= most_rows) width = least(width, most(budget / most<i64>(depth, 1) / P, 1LL) * P);
    // Nothing is prefetched for the first block, so with few rows it should be a small share.
    if (a.count() <= 256 && !turns) width = least(width, most(4096 / most<i64>(depth, 1) / 8, 1LL) * P);
    i64 steps = even_piece(depth, least(most(budget / (a.count() <= 256 && !turns ? 2 : 1) / width, summed_depth), most_depth), N);
    if (!b.is_panelled && b.across.is_contiguous() && a.count() <= 256 && depth * b.count() > 4 * budget) {
      // With few rows to pay for it, memory must be read in long runs.
      width = even_piece(b.count(), most(least(budget / count / a.count() / P * P, 2048LL), P), P);
      steps = even_piece(depth, least(most(budget / 2 / width, 32LL), summed_depth), N);
    }
    if (in_place && b.depth.stride() > P && depth * b.count() > budget / 4) {  // walk it as it lies in memory
      width = even_piece(b.count(), most_lines, P), steps = depth_for_a_step;
    }
    steps = most(steps, N);
    const i64 pitch = width + N, passes = most<i64>((depth + steps - 1) / steps, 1);
    const bool stages = is_staged(a);
    const i64 strip = turns ? turned_rows : stages ? 48 : tile_rows * most<i64>(512 / width, 1);
    const i64 height = passes == 1 ? a.count() : even_piece(a.count(), most_rows, strip);
    const i64 gap = (passes == 1 ? strip : round_up(least(height, a.count()), turns ? strip : tile_rows)) * pitch;
    const i64 packed_size = width * steps, turned_gap = turns ? width * turned_rows : 0;

    i64 elements = count * (gap + turned_gap) + vector_count * packed_size + (stages ? round_up(strip, P) : tile_rows) * steps;
    S* const results = (S*)Workspace<0>::of(elements * sizeof(S));
    if (!results) return false;
    S *const turned = results + count * gap, *const packed = turned + count * turned_gap;
    S* const own_rows = packed + vector_count * packed_size;
    i64 along[steps], counting[steps], row_offsets[strip], turned_offsets[turned_rows];
    for (i64 k = 0; (stages || !same<T, S>) && k < steps; ++k) counting[k] = stages ? k * P : k;
    for (i64 i = 0; turns && i < turned_rows; ++i) turned_offsets[i] = i * pitch;

    Tile<S> tile;
    tile.pitch = pitch;
    for (i64 column = b.range.start; column < b.range.stop; column += width) {
      const i64 columns = least(width, b.range.stop - column), panels = (columns + P - 1) / P;
      const i64 unpacked = b.is_panelled ? panels : !in_place ? 0 : columns % N ? panels - 1 : panels;
      for (i64 top = a.range.start; top < a.range.stop; top += height) {
        const i64 bottom = least(top + height, a.range.stop);
        for (i64 pass = 0; pass < passes; ++pass) {
          const i64 step = pass * steps, length = least(steps, depth - step);
          const bool is_last = pass + 1 == passes, moves_on = is_last && bottom == a.range.stop;
          const i64 fetches = most<i64>((length / (1 + is_paired<T>) + depth_for_a_step - 1) / depth_for_a_step, 1) * panels;
          const i64 next_column = column + moves_on * width, next_step = is_last ? 0 : step + steps;
          Ahead upcoming[vector_count];
          for (i64 v = 0; v < vector_count; ++v) {
            S* to = packed + v * packed_size + unpacked * P * length;
            pack_for_tiles(vectors[v], column + unpacked * P, columns - unpacked * P, step, length, to);
            upcoming[v] = vectors[v].block(next_column, least(width, b.range.stop - next_column), next_step,
                                           least(steps, depth - next_step));
            if (!upcoming[v].runs && !v) upcoming[v] = afterwards;
            upcoming[v].over(least<i64>((bottom - top + tile_rows - 1) / tile_rows, 32) * fetches * scalar_count);
          }
          if (length) a.depth.list(a.first_step + step, length, along);

          for (i64 row = top; row < bottom; row += strip) {
            const i64 rows = least(strip, bottom - row);
            S* const block = results + (passes == 1 ? 0 : (row - top) * pitch);
            a.across.list(row, rows, row_offsets);
            for (i64 s = 0; s < scalar_count; ++s) {
              if (stages) {
                pack_for_tiles(scalars[s], row, rows, step, length, own_rows);
                tile.next_rows = scalars[s].block(row + rows, least(strip, bottom - row - rows), step, length);
                tile.next_rows.over(fetches * vector_count * (strip / tile_rows));
              }
              for (i64 i = 0; i < rows; i += tile_rows) {
                for (i64 at = 0; at < tile_rows; ++at) {
                  const u64 line = i + at;
                  tile.rows[at] = i + at >= rows ? tile.rows[0]
                                  : stages       ? own_rows + line / P * P * length + line % P
                                                 : widened(scalars[s].data + row_offsets[line], along, length,
                                                           a.depth.is_contiguous(), own_rows + at * steps);
                }
                if (const i64 below = row + i + tile_rows; a.depth.is_contiguous()) {
                  tile.next_rows = scalars[s].block(below, least<i64>(tile_rows, bottom - below), step, length);
                  tile.next_rows.over(fetches * vector_count);
                }
                for (i64 v = 0; v < vector_count; ++v) {
                  tile.next_panels = upcoming[v];
                  for (i64 panel = 0; panel < panels; ++panel) {
                    const S* start = packed + v * packed_size + panel * P * length;
                    tile.panel_pitch = panel < unpacked && in_place ? b.depth.stride() : P;
                    if (panel < unpacked) {
                      start = (const S*)vectors[v].data + (b.first_step + step) * tile.panel_pitch +
                              (column + panel * P) * (in_place ? 1 : b.depth.size());
                    }
                    tile.result = block + (s + v) * gap + i * pitch + panel * P;
                    sum_tile(tile, start, same<T, S> && !stages ? along : counting, length, pass > 0, rows - i, columns - panel * P);
                  }
                  upcoming[v] = tile.next_panels;
                }
              }
            }
            if (!is_last) continue;
            const Range down{row, row + rows}, sideways{column, column + columns};
            for (i64 p = 0; turns && p < count; ++p) {
              for (i64 i = 0; i < rows; i += N) {
                pack_transposed(block + p * gap, turned_offsets + i, least(N, rows - i), round_up(columns, N),
                                turned + p * turned_gap + i, turned_rows);
              }
            }
            if (turns) sink.take(turned, turned_gap, turned_rows, sideways, down);
            else sink.take(block, gap, pitch, down, sideways);
          }
        }
      }
    }
    return true;
  }

  static void sum_tile(Tile<S>& tile, const S* panel, const i64* offsets, i64 length, bool adds, i64 rows, i64 columns) {
    rows = least<i64>(rows, tile_rows), columns = least(columns, P);
    for (i64 i = 0; !length && i < rows; ++i) __builtin_memset(tile.result + i * tile.pitch, 0, P * sizeof(S));
    auto run = outer_tile_for<T>(rows, (columns + N - 1) / N);
    if (is_paired<T>) length = (length + 1) / 2;
    for (i64 k = 0; k < length; k += tile.depth, adds = true) {
      tile.depth = length - k < summed_depth * 3 / 2 ? length - k : summed_depth;
      tile.panel = panel + k * tile.panel_pitch, tile.offsets = offsets + k, tile.adds = adds;
      run(tile);
    }
  }
};

}  // namespace lf
