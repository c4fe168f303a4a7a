// Matrix products and attention as kernels. Their sizes and strides are operands, which
// compiler/cpp/products.py lists, so one build serves every graph. Generated kernels finish each block.
#pragma once
#include "elementary.h"
#include "multiply.h"

namespace lf {

// A generated kernel over (batch, row, column), some of whose buffers are blocks of a result.
struct Callback {
  Kernel kernel;
  i64 block_count;
  const Word* places;  // of each block's pointer among `words`, then of its pitch
  Word* words;

  template <class S> void aim(i64 which, S* block, i64 pitch, Range rows, Range columns) const {
    words[places[2 * which].integer].pointer = block - rows.start * pitch - columns.start;
    words[places[2 * which + 1].integer].integer = pitch;
  }
  void operator()(i64 batch, Range rows, Range columns, Fault& fault) const {
    Range box[] = {{batch, batch + 1}, rows, columns};
    kernel(words, box, fault);
  }
};

template <class T> struct Batched {
  Walk batch;
  Lines<T> lines;

  Lines<T> at(i64 index, Range range) const {
    Lines<T> chosen = lines;
    chosen.data += batch.offset(index), chosen.range = range;
    return chosen;
  }
};

// The words are this thread's own copy, so a callback's may be changed.
struct Reader {
  Word* next;

  i64 integer() { return next++->integer; }
  Word* words(i64 count) { return (next += count) - count; }
  Walk walk() {
    i64 rank = integer();
    return {rank, (const Walk::Axis*)words(2 * rank)};
  }
  template <class T> Batched<T> operand() {
    const T* data = (const T*)next++->pointer;
    data += integer();
    return {walk(), {data, walk(), walk(), integer() != 0, {}}};
  }
  Callback callback() {
    Callback callback{(Kernel)next++->pointer, integer(), nullptr, nullptr};
    callback.places = words(2 * callback.block_count);
    callback.words = words(integer());
    return callback;
  }
};

inline Range piece(i64 size, i64 granule, i64 parts, i64 part) {
  i64 units = (size + granule - 1) / granule;
  return {units * part / parts * granule, least(units * (part + 1) / parts * granule, size)};
}

// One thread's batches, rows and columns. Each line that it touches costs it as much as some products.
inline void divide(const i64 (&sizes)[3], const i64 (&granules)[3], Range share, Range (&box)[3]) {
  const i64 part = share.start, parts = share.stop;
  f64 best = 1e300;
  for (i64 batches = parts; batches >= 1; --batches) {
    for (i64 rows = 1; parts % batches == 0 && rows <= parts / batches; ++rows) {
      if (parts / batches % rows) continue;
      const i64 cuts[] = {batches, rows, parts / batches / rows};
      f64 longest[3];
      for (int at = 0; at < 3; ++at) longest[at] = round_up((sizes[at] + cuts[at] - 1) / cuts[at], granules[at]);
      f64 cost = longest[0] * (longest[1] * longest[2] + 4 * longest[1] + 8 * longest[2]);
      if (cost >= best) continue;
      best = cost;
      for (i64 at = 2, rest = part; at >= 0; rest /= cuts[at--]) box[at] = piece(sizes[at], granules[at], cuts[at], rest % cuts[at]);
    }
  }
}

template <class S, class F> struct SinkOf final : Sink<S> {
  F function;
  explicit SinkOf(F function) : function(function) {}
  void take(S* block, i64 gap, i64 pitch, Range rows, Range columns) override { function(block, gap, pitch, rows, columns); }
};
template <class S, class F> SinkOf<S, F> sink_of(F function) { return SinkOf<S, F>(function); }

inline void raise_no_memory(Fault& fault) { fault.raise(MemoryError, "no memory for a matrix product's blocks"); }

template <class T> void product(const Word* operands, const Range* share, Fault& fault) {
  using S = Sum<T>;
  Reader reader{(Word*)operands};
  const i64 cache_bytes = reader.integer(), count = reader.integer();
  const Batched<T> left = reader.operand<T>();
  auto* rights = (Batched<T>*)__builtin_alloca(count * sizeof(Batched<T>));
  auto* chosen = (Lines<T>*)__builtin_alloca(count * sizeof(Lines<T>));
  for (i64 p = 0; p < count; ++p) rights[p] = reader.operand<T>();
  const Callback finish = reader.callback();

  Range box[3];
  const Lines<T>&a = left.lines, &b = rights[0].lines;
  const i64 depth = a.depth.size();
  divide({left.batch.size(), a.across.size(), b.across.size()},
         {1, a.is_panelled ? panel_width<S> : 1, b.is_panelled ? panel_width<S> : lanes_for<S>}, *share, box);
  for (i64 batch = box[0].start; batch < box[0].stop; ++batch) {
    auto sink = sink_of<S>([&](S* block, i64 gap, i64 pitch, Range rows, Range columns) {
      for (i64 p = 0; p < count; ++p) finish.aim(p, block + p * gap, pitch, rows, columns);
      finish(batch, rows, columns, fault);
    });
    for (i64 p = 0; p < count; ++p) chosen[p] = rights[p].at(batch, box[2]);
    Ahead next;
    if (const i64 columns = box[2].stop - box[2].start; batch + 1 < box[0].stop && columns * depth <= cache_bytes / 16) {
      next = rights[0].at(batch + 1, {}).block(box[2].start, columns, 0, depth);
    }
    if (!Multiplication<T>{left.at(batch, box[1]), chosen, count, depth, cache_bytes, sink, next}.run()) {
      return raise_no_memory(fault);
    }
  }
}

// Turns a row's scores into weights, and returns the factor by which its earlier weights shrink.
template <class S> S weigh(S* row, i64 length, S& peak, S& total) {
  using V = Lanes<S>;
  constexpr int N = lanes<V>;
  const V lowest = filled<V>(-infinity);
  V highest = lowest, sum{};
  i64 whole = length / N * N;
  V tail = where(in_range<N>(int(length - whole)), *(V*)(row + whole), lowest);
  for (i64 at = 0; at < whole; at += N) highest = at_least(highest, *(V*)(row + at));
  // A NaN score need not reach the peak: its own weight is NaN.
  S next = across_lanes<N / 2>(at_least(highest, tail), [](V a, V b) LF_LAMBDA { return at_least(a, b); });
  next = most(peak, next);
  const V shift = filled<V>(next == -infinity ? 0 : next);
  for (i64 at = 0; at < whole; at += N) sum += *(V*)(row + at) = decay(*(V*)(row + at) - shift);
  if (whole < length) sum += *(V*)(row + whole) = decay(tail - shift);
  S factor = peak == -infinity ? 0 : decay(filled<V>(peak) - shift)[0];
  peak = next, total = total * factor + sum_of_lanes(sum);
  return factor;
}

// softmax(score(queries keys^T)) values, for a block of queries and of keys at a time.
template <class T> void attention(const Word* operands, const Range* share, Fault& fault) {
  using S = Sum<T>;
  using V = Lanes<S>;
  constexpr i64 N = lanes<V>, P = panel_width<S>, most_queries = 144, most_keys = 512, pitch = most_keys + N;
  Reader reader{(Word*)operands};
  const i64 cache_bytes = reader.integer(), zeroes_masked_rows = reader.integer();
  const i64 causal_rows = reader.integer(), causal_lead = reader.integer();
  const Batched<T> queries = reader.operand<T>(), keys = reader.operand<T>(), values = reader.operand<T>();
  const Callback score = reader.callback(), finish = reader.callback();
  const i64 batches = queries.batch.size(), rows = queries.lines.across.size();
  const i64 length = keys.lines.across.size(), width = values.lines.across.size(), total_pitch = round_up(width, N);
  const i64 depth = keys.lines.depth.size();
  if (!rows) return;

  i64 height = even_piece(rows, causal_rows ? 48 : most_queries, tile_rows);
  if (batches * ((rows + height - 1) / height) < 4 * share->stop && batches % share->stop) {
    height = even_piece(round_up(rows, share->stop) / share->stop, height, 1);
  }
  // Where several blocks of queries share a head's keys and values, those are packed once.
  const i64 key_panels = round_up(length, P) * depth, value_panels = round_up(width, P) * length;
  const bool packs = same<T, S> && rows > height && most(length, most(depth, width)) <= 8192 &&
                     (key_panels + value_panels) * i64(sizeof(S)) <= 4 * cache_bytes;
  const i64 block_size = height * (2 * pitch + total_pitch);
  S* const weights = (S*)Workspace<1>::of((block_size + packs * (key_panels + value_panels)) * sizeof(S));
  if (!weights) return raise_no_memory(fault);
  S* const totals = weights + height * pitch;
  T* const rounded = same<T, S> ? (T*)weights : (T*)(totals + height * total_pitch);
  S peaks[height], sums[height], factors[height];

  const i64 blocks = (rows + height - 1) / height;
  const Range mine = piece(batches * blocks, 1, share->stop, share->start);
  for (i64 task = mine.start; task < mine.stop; ++task) {
    // Long and short blocks of a causal mask alternate, so that any run of tasks is a fair share.
    const i64 batch = task / blocks, turn = task % blocks, block = turn % 2 ? blocks - 1 - turn / 2 : turn / 2;
    const Range band{block * height, least((block + 1) * height, rows)};
    const i64 count = band.stop - band.start;
    Lines<T> some_keys = keys.at(batch, {0, length}), some_values = values.at(batch, {0, width});
    if (packs) {
      S* panels = weights + block_size;
      Lines<T>* const both[] = {&some_keys, &some_values};
      for (Lines<T>* each : both) {
        if (task == mine.start || !turn) Multiplication<T>::pack(*each, 0, each->count(), 0, each->depth.size(), panels);
        each->data = (const T*)panels, each->is_panelled = true, panels += key_panels;
      }
    }
    i64 seen = length;
    if (causal_rows && band.start / causal_rows == (band.stop - 1) / causal_rows) {
      seen = least(length, most<i64>((band.stop - 1) % causal_rows + 1 + causal_lead, 1));
    }
    for (i64 i = 0; i < count; ++i) peaks[i] = -infinity, sums[i] = 0;
    const i64 span = even_piece(seen, most_keys, P);
    if (!seen) __builtin_memset(totals, 0, count * total_pitch * sizeof(S));
    for (i64 key = 0; key < seen; key += span) {
      const Range some{key, least(key + span, seen)};
      auto scoring = sink_of<S>([&](S* block, i64, i64 block_pitch, Range rows, Range columns) {
        score.aim(0, block, block_pitch, rows, columns), score.aim(1, weights, pitch, band, some);
        score(batch, rows, columns, fault);
        for (i64 i = rows.start - band.start; columns.stop == some.stop && i < rows.stop - band.start; ++i) {
          factors[i] = weigh(weights + i * pitch, some.stop - key, peaks[i], sums[i]);
          for (i64 j = 0; !same<T, S> && j < some.stop - key; j += N) {
            if constexpr (!same<T, S>) store(rounded + i * pitch + j, cast<T>(*(V*)(weights + i * pitch + j)), Whole{});
          }
        }
      });
      some_keys.range = some, some_values.first_step = key;
      const Ahead next_values = some_values.block(0, width, 0, some.stop - key);
      Ahead next_keys = some_keys.block(some.stop, least(span, seen - some.stop), 0, depth);
      if (!next_keys.runs && turn + 1 == blocks && batch + 1 < batches) {
        next_keys = keys.at(batch + 1, {}).block(0, span, 0, depth);
      }
      bool has_memory = Multiplication<T>{queries.at(batch, band), &some_keys, 1, depth, cache_bytes, scoring, next_values}.run();

      auto adding = sink_of<S>([&](S* block, i64, i64 block_pitch, Range rows, Range columns) {
        for (i64 i = rows.start; i < rows.stop; ++i, block += block_pitch) {
          V* total = (V*)(totals + i * total_pitch + columns.start);
          for (i64 j = 0; j < columns.stop - columns.start; j += N, ++total) {
            *total = key ? multiply_add(*total, filled<V>(factors[i]), *(V*)(block + j)) : *(V*)(block + j);
          }
        }
      });
      const Walk::Axis down{count, pitch}, along{some.stop - key, 1};
      has_memory &= Multiplication<T>{{rounded, {1, &down}, {1, &along}, false, {0, count}}, &some_values, 1, along.size, cache_bytes, adding, next_keys}.run();
      if (!has_memory) return raise_no_memory(fault);
    }
    for (i64 i = 0; i < count; ++i) {
      const V scale = filled<V>(sums[i] == 0 && (zeroes_masked_rows || !length) ? 0 : 1 / sums[i]);
      for (i64 j = 0; j < width; j += N) *(V*)(totals + i * total_pitch + j) *= scale;
    }
    finish.aim(0, totals, total_pitch, band, {0, width});
    finish(batch, band, {0, width}, fault);
  }
}

}  // namespace lf

#define LF_PRODUCT(name, T)                                                                             \
  LF_EXPORT void loopfuse_##name##_##T(const lf::Word* words, const lf::Range* share, lf::Fault& fault) { \
    lf::name<T>(words, share, fault);                                                                   \
  }
#define LF_PRODUCTS(T) LF_PRODUCT(product, T) LF_PRODUCT(attention, T)
