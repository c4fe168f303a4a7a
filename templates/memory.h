// Loads and stores. `count` is how many lanes are in range: Whole, or an int in a loop's tail.
// No function here touches a byte outside the span of the elements that it is asked for.
#pragma once
#include "vector.h"

namespace lf {

struct Whole {};
template <int N> constexpr int number(Whole) { return N; }
template <int N> constexpr int number(int count) { return count; }
template <int N> LF_INLINE auto in_range(Whole) { return filled<vec<i32, N>>(-1); }
template <int N> LF_INLINE vec<i32, N> in_range(int count) { return iota<i32, N>() < count; }

template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> using raw = choose<is_half<T>, u16, choose<same<T, bool>, u8, T>>;

template <class V> LF_INLINE vec<i32, lanes<V>> widen(V narrow) {
  using T = lane_of<V>;
  vec<i32, lanes<V>> wide;
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (sizeof(wide) >= 32 && sizeof(wide) <= LF_BYTES) {
    if constexpr (same<T, u8>) asm("vpmovzxbd %1, %0" : "=v"(wide) : LF_SOURCE(narrow));
    if constexpr (same<T, i8>) asm("vpmovsxbd %1, %0" : "=v"(wide) : LF_SOURCE(narrow));
    if constexpr (same<T, u16>) asm("vpmovzxwd %1, %0" : "=v"(wide) : LF_SOURCE(narrow));
    if constexpr (same<T, i16>) asm("vpmovsxwd %1, %0" : "=v"(wide) : LF_SOURCE(narrow));
    return wide;
  }
#endif
  // GCC vectorises a conversion only if it doubles or halves the width.
  if constexpr (sizeof(T) == 1) return convert<i32>(convert<i16>(narrow));
  else return convert<i32>(narrow);
}

template <class T, class V> LF_INLINE vec<T, lanes<V>> narrow(V wide) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) {
    vec<T, lanes<V>> result;
    if constexpr (sizeof(T) == 1) asm("vpmovdb %1, %0" : "=v"(result) : "v"(wide));
    else asm("vpmovdw %1, %0" : "=v"(result) : "v"(wide));
    return result;
  }
#endif
  return convert<T>(convert<u16>(wide));
}

template <class T, class V> LF_INLINE auto unpack(V stored) {
  if constexpr (same<T, f16>) return half_to_single(stored);
  else if constexpr (same<T, bf16>) return bitcast<f32>(widen(stored) << 16);
  else if constexpr (same<T, bool>) return to_mask(widen(stored) != 0);
  else if constexpr (sizeof(T) < 4) return widen(stored);
  else return stored;
}

template <class T, class V> LF_INLINE vec<raw<T>, lanes<V>> pack(V value) {
  if constexpr (same<T, f16>) return single_to_half(value);
  else if constexpr (same<T, bf16>) return narrow<u16>(bitcast<u32>(value) >> 16);
  else if constexpr (same<T, bool>) return narrow<u8>(value & 1);
  else if constexpr (sizeof(T) < 4) return narrow<T>(value);
  else return value;
}

template <class V> LF_INLINE V read(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof(V));
  return v;
}

#if defined(__AVX512F__)
#define LF_BY_SIZE(V, operands, ...)                                               \
  if constexpr (sizeof(lane_of<V>) == 1) asm("vmovdqu8 " operands : __VA_ARGS__);  \
  if constexpr (sizeof(lane_of<V>) == 2) asm("vmovdqu16 " operands : __VA_ARGS__); \
  if constexpr (sizeof(lane_of<V>) == 4) asm("vmovdqu32 " operands : __VA_ARGS__); \
  if constexpr (sizeof(lane_of<V>) == 8) asm("vmovdqu64 " operands : __VA_ARGS__);
#endif

template <class V, class M> LF_INLINE V read_where(const void* from, M mask) {
  V v{};
#if defined(__AVX512F__)
  if constexpr (fills_register<V>) {
    u16 bits = mask_bits(mask);
    LF_BY_SIZE(V, "%1, %0%{%2%}%{z%}", "=v"(v) : "m"(*(const char(*)[sizeof(V)])from), "Yk"(bits))
    return v;
  }
#elif defined(__AVX2__)
  if constexpr (fills_register<V> && sizeof(lane_of<V>) >= 4) {
    auto wide = convert<lane_of<bits_of<V>>>(mask);
    asm("vpmaskmovd %1, %2, %0" : "=x"(v) : "m"(*(const char(*)[sizeof(V)])from), "x"(wide));
    return v;
  }
#endif
  u32 bits = mask_bits(mask);
  if (bits == (1u << lanes<V>) - 1) return read<V>(from);
  lane_of<V> chosen[lanes<V>] = {};
  for (; bits; bits &= bits - 1) {
    chosen[__builtin_ctz(bits)] = ((const lane_of<V>*)from)[__builtin_ctz(bits)];
  }
  return read<V>(chosen);
}

template <class V> LF_INLINE void write(void* to, V v, Whole) { __builtin_memcpy(to, &v, sizeof(V)); }
template <class V> LF_INLINE void write(void* to, V v, int count) {
#if defined(__AVX512F__)
  if constexpr (fills_register<V>) {
    u16 bits = (1u << count) - 1;
    LF_BY_SIZE(V, "%1, %0%{%2%}", "+m"(*(char(*)[sizeof(V)])to) : "v"(v), "Yk"(bits))
    return;
  }
#endif
  if (count == lanes<V>) return write(to, v, Whole{});
  char* target = (char*)to;
  const char* source = (const char*)&v;
#pragma GCC unroll 4
  for (int part = lanes<V> / 2; part; part /= 2) {
    if (!(count & part)) continue;
    __builtin_memcpy(target, source, part * sizeof(v[0]));
    target += part * sizeof(v[0]), source += part * sizeof(v[0]);
  }
}

template <int N, class T> LF_INLINE auto load(const T* from, Whole) {
  return unpack<T>(read<vec<raw<T>, N>>(from));
}
template <int N, class T> LF_INLINE auto load(const T* from, int count) {
  return unpack<T>(read_where<vec<raw<T>, N>>(from, in_range<N>(count)));
}
template <int N, class T, class C, class M> LF_INLINE auto load(const T* from, C count, M mask) {
  if constexpr (lanes<M> == 1) return mask[0] ? load<N>(from, count) : decltype(load<N>(from, count)){};
  else return unpack<T>(read_where<vec<raw<T>, N>>(from, mask & in_range<N>(count)));
}

// The offsets of lanes that lie `step` apart. From one base, they are one induction variable.
struct Stride {
  i64 step;
  LF_INLINE i64 operator()(int lane) const { return lane * step; }
};

// Lane i is from[address(i)].
template <int N, class T, class F, class C> LF_INLINE auto gather(const T* from, F address, C count) {
  vec<raw<T>, N> v{};
  if constexpr (same<C, Whole>) {
#pragma GCC unroll 16
    for (int lane = 0; lane < N; ++lane) v[lane] = ((const raw<T>*)from)[address(lane)];
  } else {
    for (int lane = 0; lane < count; ++lane) v[lane] = ((const raw<T>*)from)[address(lane)];
  }
  return unpack<T>(v);
}
// A count that is not `Whole` makes it a call, which keeps kernels with many gathers small.
template <int N, class T> __attribute__((noinline)) auto gather(const T* from, Stride stride, int count) {
  auto address = [&](int lane) LF_LAMBDA { return stride(lane); };
  return count == N ? gather<N>(from, address, Whole{}) : gather<N>(from, address, count);
}
template <int N, class T, class F, class C, class M>
LF_INLINE auto gather(const T* from, F address, C count, M mask) {
  if constexpr (lanes<M> == 1) {
    return mask[0] ? gather<N>(from, address, count) : decltype(gather<N>(from, address, count)){};
  } else {
    raw<T> chosen[N] = {};
    for (u32 bits = mask_bits(mask & in_range<N>(count)); bits; bits &= bits - 1) {
      chosen[__builtin_ctz(bits)] = ((const raw<T>*)from)[address(__builtin_ctz(bits))];
    }
    return unpack<T>(read<vec<raw<T>, N>>(chosen));
  }
}

template <int N, class T, class M>
__attribute__((noinline)) auto gather(const T* from, Stride stride, int count, M mask) {
  return gather<N>(from, [&](int lane) LF_LAMBDA { return stride(lane); }, count, mask);
}

// A vector's lanes, one at a time. Reloading a lane is cheaper than extracting it.
template <class V> struct Spilled {
  lane_of<V> memory[lanes<V>];
  LF_INLINE explicit Spilled(V v) {
    __builtin_memcpy(memory, &v, sizeof(V));
    asm("" : "+m"(memory));
  }
  LF_INLINE auto operator()(int lane) const { return memory[lane]; }
};

// Lane i is from[offsets[i]]. Lanes that lie close together, as in resampling, are loaded as two
// vectors and permuted.
template <class T, class V, class C, class... M>
LF_INLINE auto gather_at(const T* from, V offsets, C count, M... mask) {
  constexpr int N = lanes<V>;
#if !defined(__clang__)  // which cannot spell the permutation
  using Loaded = decltype(load<N>(from, count));
  if constexpr (N >= 8 && fills_register<Loaded>) {
    auto wanted = (in_range<N>(count) & ... & mask);
    u32 bits = sizeof...(M) ? mask_bits(wanted) : (1u << number<N>(count)) - 1;
    if (!bits) return Loaded{};
    i64 first = offsets[__builtin_ctz(bits)], last = offsets[31 - __builtin_clz(bits)];
    i64 low = least(first, last), span = most(first, last) - low;
    if (span < 2 * N) {
      V distances = offsets - lane_of<V>(low);
      auto places = convert<i32>(distances), strays = to_mask(bitcast<u32>(places) > u32(span));
      if constexpr (sizeof(lane_of<V>) == 8) strays |= to_mask(convert<i32>(distances >> 32) != 0);
      if (!any(strays & wanted)) {
        auto part = [&](int start) LF_LAMBDA { return load<N>(from + low + start, int(span) + 1 - start); };
        return __builtin_shuffle(part(0), part(N), convert<lane_of<bits_of<Loaded>>>(places));
      }
    }
  }
#endif
  Spilled<V> spilled(offsets);
  return gather<N>(from, [&](int lane) LF_LAMBDA { return spilled(lane); }, count, mask...);
}

// The same, from a table of `Size` elements that fits in four vectors.
template <int Size, class T, class V, class C> LF_INLINE auto look_up(const T* table, V offsets, C count) {
#if !defined(__clang__)
  constexpr int N = lanes<V>;
  using Loaded = decltype(load<N>(table, count));
  if constexpr (N >= 8 && fills_register<Loaded>) {
    auto part = [&](int at) LF_LAMBDA { return load<N>(table + at * N, least(Size - at * N, N)); };
    auto places = convert<lane_of<bits_of<Loaded>>>(offsets);
    Loaded low = __builtin_shuffle(part(0), part(1), places);
    return Size <= 2 * N ? low : places < 2 * N ? low : __builtin_shuffle(part(2), part(3), places);
  }
#endif
  return gather_at(table, offsets, count);
}

// Takes, from the vector that starts at element Start, those of elements 0, Stride, ... that it has.
template <int Stride, int Start, int N> struct Sieve {
  static constexpr int from(int i) {
    return i * Stride >= Start && i * Stride < Start + N ? N + i * Stride - Start : i;
  }
};
// `fetch(start)` gives the vector that starts at that element.
template <int Stride, int N, class F, int... Part> LF_INLINE auto sieve(F fetch, Sequence<Part...>) {
  constexpr int lowest = Stride < 0 ? (N - 1) * Stride : 0;
  constexpr int last = (Stride < 0 ? 0 : (N - 1) * Stride) - (N - 1);
  decltype(fetch(0)) v{};
  ((v = shuffle<Sieve<Stride, (lowest + Part * N < last ? lowest + Part * N : last), N>>(
        v, fetch(least(lowest + Part * N, last)))),
   ...);
  return v;
}
template <int Stride> using parts_of = up_to<(Stride < 0 ? -Stride : Stride)>;

// Whatever lies between two lanes that are asked for is in the buffer, so it may be read too.
template <int N, int Stride, class T> LF_INLINE auto load_between(const T* from, int first, int last) {
  int low = (Stride < 0 ? last : first) * Stride, high = (Stride < 0 ? first : last) * Stride;
  auto fetch = [&](int start) LF_LAMBDA {
    auto at = iota<i32, N>() + start;
    return read_where<vec<raw<T>, N>>(from + start, (at >= low) & (at <= high));
  };
  return unpack<T>(sieve<Stride, N>(fetch, parts_of<Stride>{}));
}
template <int N, int Stride, class T> LF_INLINE auto load_strided(const T* from, Whole) {
  auto fetch = [&](int start) LF_LAMBDA { return read<vec<raw<T>, N>>(from + start); };
  return unpack<T>(sieve<Stride, N>(fetch, parts_of<Stride>{}));
}
template <int N, int Stride, class T> LF_INLINE auto load_strided(const T* from, int count) {
  return load_between<N, Stride>(from, 0, count - 1);
}
template <int N, int Stride, class T, class C, class M> LF_INLINE auto load_strided(const T* from, C count, M mask) {
  using V = decltype(load_strided<N, Stride>(from, count));
  if constexpr (lanes<M> == 1) {
    return mask[0] ? load_strided<N, Stride>(from, count) : V{};
  } else {
    u32 bits = mask_bits(mask & in_range<N>(count));
    return bits ? load_between<N, Stride>(from, __builtin_ctz(bits), 31 - __builtin_clz(bits)) : V{};
  }
}

// Field `Field` of records of Stride elements, all of which may be read. Its loads are the same for
// every field, so the compiler shares them.
template <int N, int Stride, int Field, class T, int... Part>
LF_INLINE auto pick_field(const T* records, Sequence<Part...>) {
  vec<raw<T>, N> v{};
  ((v = shuffle<Sieve<Stride, Part * N - Field, N>>(v, read<decltype(v)>(records + Part * N))), ...);
  return unpack<T>(v);
}
template <int N, int Stride, int Field, class T, class C> LF_INLINE auto load_field(const T* from, C count) {
  if constexpr (same<C, Whole>) return pick_field<N, Stride, Field>(from - Field, up_to<Stride>{});
  else return load_strided<N, Stride>(from, count);
}

template <class T, class V, class C> LF_INLINE void store(T* to, V value, C count) {
  write(to, pack<T>(value), count);
}

// Past the caches, which saves reading each line before it is written. Call `finish_streams` after.
template <class T, class V, class C> LF_INLINE void stream(T* to, V value, C count, bool is_large) {
#if defined(__AVX2__)
  auto packed = pack<T>(value);
  if constexpr (same<C, Whole> && sizeof(packed) >= 32 && sizeof(packed) <= LF_BYTES) {
    if (is_large && (u64)to % sizeof(packed) == 0) {
      asm volatile("vmovntps %1, %0" : "=m"(*(decltype(packed)*)to) : "v"(packed));
      return;
    }
  }
#endif
  store(to, value, count);
}
LF_INLINE void finish_streams() {
#if defined(__AVX2__)
  asm volatile("sfence" ::: "memory");
#endif
}

// In lane order, so that the last of several writes to one element wins. A `merge` that does more
// than return the new value takes 32- and 64-bit types only.
template <class T, class F, class V, class C, class Merge>
LF_INLINE void scatter(T* to, const F& address, V value, C count, Merge merge) {
  auto packed = pack<T>(value);
  Spilled<decltype(packed)> values(packed);
  using One = vec<raw<T>, 1>;
  const int lane_count = number<lanes<V>>(count);
#pragma GCC unroll 16
  for (int lane = 0; lane < lane_count; ++lane) {
    raw<T>& element = ((raw<T>*)to)[address(lane)];
    element = merge(One{element}, One{values(lane)})[0];
  }
}

// Fills the lanes of output vector Part that come from the Field-th of Stride inputs.
template <int Stride, int Part, int Field, int N> struct Weave {
  static constexpr int from(int i) { return (Part * N + i) % Stride == Field ? N + (Part * N + i) / Stride : i; }
};
template <int Part, class V, int... Field> LF_INLINE V weave(const V* fields, Sequence<Field...>) {
  V v{};
  ((v = shuffle<Weave<sizeof...(Field), Part, Field, lanes<V>>>(v, fields[Field])), ...);
  return v;
}
template <class T, class V, class C, int... Part>
LF_INLINE void store_woven(T* to, const V* fields, C count, Sequence<Part...> parts) {
  constexpr int N = lanes<V>, stride = sizeof...(Part);
  if constexpr (same<C, Whole>) {
    (write(to + Part * N, weave<Part>(fields, parts), count), ...);
  } else {
    V woven[] = {weave<Part>(fields, parts)...};
    __builtin_memcpy(to, woven, count * stride * sizeof(T));
  }
}
// to[i*S + k] = lane i of the k-th of S values.
template <class T, class C, class V, class... More>
LF_INLINE void store_interleaved(T* to, C count, V first, More... more) {
  decltype(pack<T>(first)) fields[] = {pack<T>(first), pack<T>(more)...};
  store_woven(to, fields, count, up_to<1 + sizeof...(More)>{});
}

template <int Step, int High, int N> struct Exchange {
  static constexpr int from(int i) { return (i & Step ? N + i - Step : i) + High * Step; }
};
template <int Step, class V> LF_INLINE void transpose(V* rows) {
  constexpr int N = lanes<V>;
  if constexpr (Step > 0) {
#pragma GCC unroll 16
    for (int row = 0; row < N; ++row) {
      if (row & Step) continue;
      V low = rows[row], high = rows[row + Step];
      rows[row] = shuffle<Exchange<Step, 0, N>>(low, high);
      rows[row + Step] = shuffle<Exchange<Step, 1, N>>(low, high);
    }
    transpose<Step / 2>(rows);
  }
}
// tile[j][i] = from[i*stride + j], for i < count and j < height. It prefetches the tile at `ahead`.
template <class V, class T>
__attribute__((noinline)) void load_transposed(V* tile, const T* from, i64 stride, int count, int height, i64 ahead) {
  constexpr int N = lanes<V>;
  auto square = [&](auto length) LF_LAMBDA {
    V rows[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      rows[i] = load<N>(from + i * stride, length);
      __builtin_prefetch(from + i * stride + ahead + N - 1);  // the hardware follows too few rows at once
    }
    transpose<N / 2>(rows);
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) tile[i] = rows[i];
  };
  if (count == N && height >= N) return square(Whole{});
  if (count == N && height > N / 4) return square(height);
  for (int j = 0; j < least(height, N); ++j) tile[j] = gather<N>(from + j, [=](int i) { return i * stride; }, count);
}

}  // namespace lf
