// Vectors of any lane count, on GNU vector extensions. A scalar is a vector of one lane.
//
// Registers hold only 32- and 64-bit lanes: narrower types are widened when they are loaded,
// and a bool is an int32 of all ones or all zeros. The few instructions that the extensions
// cannot spell are inline assembly, because <immintrin.h> alone would triple the build time.
#pragma once
#include "interface.h"

#define LF_INLINE inline __attribute__((always_inline))
#define LF_LAMBDA __attribute__((always_inline))

#if defined(__AVX512F__)
#define LF_BYTES 64
#elif defined(__AVX2__)
#define LF_BYTES 32
#else
#define LF_BYTES 16
#endif

#if defined(__clang__)
#define LF_SOURCE "v"  // offered a memory operand, clang always spills to use it
#else
#define LF_SOURCE "vm"
#endif

using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using f32 = float;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

namespace lf {

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool, class A, class> struct Choose { using type = A; };
template <class A, class B> struct Choose<false, A, B> { using type = B; };
template <bool C, class A, class B> using choose = typename Choose<C, A, B>::type;

template <class T, int N> struct Vector { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N> using vec = typename Vector<T, N>::type;
template <class T> T by_value(T);
template <class V> using lane_of = decltype(by_value(V{}[0]));
template <class V> constexpr int lanes = sizeof(V) / sizeof(lane_of<V>);
template <class V> constexpr bool is_single = same<lane_of<V>, f32>;
template <class V> constexpr bool is_float = is_single<V> || same<lane_of<V>, f64>;
template <class V> using bits_of = vec<choose<sizeof(lane_of<V>) == 4, i32, i64>, lanes<V>>;
template <class V> constexpr bool fills_register = sizeof(V) >= 16 && sizeof(V) <= LF_BYTES;

template <int... I> struct Sequence {};
template <int N, int... I> struct Count : Count<N - 1, N - 1, I...> {};
template <int... I> struct Count<0, I...> { using type = Sequence<I...>; };
template <int N> using up_to = typename Count<N>::type;

template <class To, class From> LF_INLINE To reinterpret(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}
template <class T, class V> LF_INLINE auto bitcast(V v) { return (vec<T, lanes<V>>)v; }
template <class T, class V> LF_INLINE auto convert(V v) {
  return __builtin_convertvector(v, vec<T, lanes<V>>);
}

template <class T, int... I> LF_INLINE auto repeat(T x, Sequence<I...>) {
  return vec<T, sizeof...(I)>{((void)I, x)...};
}
template <class T, int... I> LF_INLINE auto count_up(Sequence<I...>) { return vec<T, sizeof...(I)>{I...}; }
template <class T> LF_INLINE vec<T, 1> scalar(T x) { return vec<T, 1>{x}; }
template <int N, class V> LF_INLINE auto splat(V v) { return repeat(v[0], up_to<N>{}); }
template <class V> LF_INLINE V filled(lane_of<V> x) { return repeat(x, up_to<lanes<V>>{}); }
template <class T, int N> LF_INLINE vec<T, N> iota() { return count_up<T>(up_to<N>{}); }

template <class V, class F> LF_INLINE V by_lane(F f) {
  V result;
  for (int lane = 0; lane < lanes<V>; ++lane) result[lane] = f(lane);
  return result;
}

// Lane i of the result is lane Pick::from(i) of a and b laid end to end.
template <class Pick, class V, int... I> LF_INLINE V shuffle(V a, V b, Sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
  using Integer = decltype(a < b);
  return __builtin_shuffle(a, b, Integer{Pick::from(I)...});
#endif
}
template <class Pick, class V> LF_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, up_to<lanes<V>>{});
}
template <int Step> struct Swap { static constexpr int from(int i) { return i ^ Step; } };
template <int Step, int N> struct Shift {
  static constexpr int from(int i) { return i < Step ? N + i : i - Step; }
};
template <int Step, class V> LF_INLINE V swap_lanes(V v) { return shuffle<Swap<Step>>(v, v); }
template <int Step, class V> LF_INLINE V shift_lanes(V v, V entering) {
  return shuffle<Shift<Step, lanes<V>>>(v, entering);
}

// GCC compares and selects a lane at a time in a vector that takes two registers.
template <class V> constexpr bool takes_two = sizeof(V) > LF_BYTES;
template <class V> struct Pair { vec<lane_of<V>, lanes<V> / 2> low, high; };
template <class F, class V> LF_INLINE auto by_register(F f, V a, V b) {
  if constexpr (takes_two<V>) {
    auto x = reinterpret<Pair<V>>(a), y = reinterpret<Pair<V>>(b);
    using Result = vec<lane_of<decltype(f(x.low, y.low))>, lanes<V>>;
    return reinterpret<Result>(Pair<Result>{f(x.low, y.low), f(x.high, y.high)});
  } else {
    return f(a, b);
  }
}

// GCC would move a sum of two registers to its place through the stack, 16 bytes at a time.
template <class W, class V> LF_INLINE void add_in_double(W& total, V v) {
  if constexpr (takes_two<W>) {
    auto [low, high] = reinterpret<Pair<W>>(convert<f64>(v));
    ((Pair<W>&)total).low += low, ((Pair<W>&)total).high += high;
  } else {
    total += convert<f64>(v);
  }
}

template <class M> LF_INLINE auto to_mask(M comparison) { return convert<i32>(comparison); }
template <class V> LF_INLINE auto lt(V a, V b) { return to_mask(by_register([](auto x, auto y) LF_LAMBDA { return x < y; }, a, b)); }
template <class V> LF_INLINE auto le(V a, V b) { return to_mask(by_register([](auto x, auto y) LF_LAMBDA { return x <= y; }, a, b)); }
template <class V> LF_INLINE auto eq(V a, V b) { return to_mask(by_register([](auto x, auto y) LF_LAMBDA { return x == y; }, a, b)); }
template <class V> LF_INLINE auto ne(V a, V b) { return to_mask(by_register([](auto x, auto y) LF_LAMBDA { return x != y; }, a, b)); }
template <class V> LF_INLINE auto is_negative(V v) { return lt(v, V{}); }

template <class M, class V> LF_INLINE V where(M mask, V yes, V no) {
  auto bits = convert<lane_of<bits_of<V>>>(mask);
  if constexpr (lanes<V> == 1) return V{mask[0] ? yes[0] : no[0]};
  else if constexpr (takes_two<V>) return (V)((bits & (bits_of<V>)yes) | (~bits & (bits_of<V>)no));
  else return bits != 0 ? yes : no;
}
template <class V> LF_INLINE auto below(V x, V limit) {
  using Unsigned = choose<sizeof(x[0]) == 4, u32, u64>;
  if constexpr (lanes<V> == 1) return scalar<i32>(Unsigned(x[0]) < Unsigned(limit[0]) ? -1 : 0);
  else return lt(bitcast<Unsigned>(x), bitcast<Unsigned>(limit));
}

// One bit for each lane of an int32 mask.
template <class M> LF_INLINE u32 mask_bits(M mask) {
  u32 bits = 0;
#if defined(__AVX512F__)
  if constexpr (fills_register<M>) {
    u16 packed;
    asm("vpmovd2m %1, %0" : "=k"(packed) : "v"(mask));
    return packed;
  }
#elif defined(__AVX2__)
  if constexpr (fills_register<M>) {
    asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
    return bits;
  }
#endif
  for (int lane = 0; lane < lanes<M>; ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
}
template <class M> LF_INLINE bool any(M comparison) {
  return lanes<M> == 1 ? comparison[0] != 0 : mask_bits(to_mask(comparison)) != 0;
}

// LF_FLOAT_ASM(x86 mnemonic and operands, NEON's, constraints) runs on a full register and returns v.
#if defined(__AVX2__)
#define LF_FLOAT_ASM(x86, x86_operands, neon, neon_operands, ...)     \
  if constexpr (fills_register<V> && is_float<V>) {                   \
    if constexpr (is_single<V>) asm(x86 "ps " x86_operands : __VA_ARGS__); \
    else asm(x86 "pd " x86_operands : __VA_ARGS__);                   \
    return v;                                                         \
  }
#define LF_REGISTER "v"
#elif defined(__aarch64__)
#define LF_FLOAT_ASM(x86, x86_operands, neon, neon_operands, ...)     \
  if constexpr (fills_register<V> && is_float<V>) {                   \
    if constexpr (is_single<V>) asm(neon " " neon_operands(".4s") : __VA_ARGS__); \
    else asm(neon " " neon_operands(".2d") : __VA_ARGS__);            \
    return v;                                                         \
  }
#define LF_REGISTER "w"
#undef LF_SOURCE
#define LF_SOURCE "w"
#else
#define LF_FLOAT_ASM(...)
#endif
#define LF_TWO(shape) "%0" shape ", %1" shape
#define LF_THREE(shape) "%0" shape ", %1" shape ", %2" shape

#define LF_BY_LANE(function, ...)                                  \
  return by_lane<V>([&](int i) LF_LAMBDA {                         \
    if constexpr (is_single<V>) return __builtin_##function##f(__VA_ARGS__); \
    else return __builtin_##function(__VA_ARGS__);                 \
  });

template <class V> LF_INLINE V fma(V a, V b, V v) {
  LF_FLOAT_ASM("vfmadd231", "%2, %1, %0", "fmla", LF_THREE, "+" LF_REGISTER(v) : LF_REGISTER(a), LF_SOURCE(b))
  LF_BY_LANE(fma, a[i], b[i], v[i])
}
template <class V> LF_INLINE V sqrt(V v) {
  LF_FLOAT_ASM("vsqrt", "%1, %0", "fsqrt", LF_TWO, "=" LF_REGISTER(v) : LF_REGISTER(v))
  LF_BY_LANE(sqrt, v[i])
}
template <class V> LF_INLINE V rsqrt(V v) { return 1 / sqrt(v); }

#if defined(__AVX512F__)
#define LF_ROUND "vrndscale"
#else
#define LF_ROUND "vround"
#endif
#define LF_ROUNDING(name, x86_mode, neon)                                                         \
  template <class V> LF_INLINE V name(V v) {                                                      \
    LF_FLOAT_ASM(LF_ROUND, x86_mode ", %1, %0", neon, LF_TWO, "=" LF_REGISTER(v) : LF_REGISTER(v)) \
    LF_BY_LANE(name, v[i])                                                                        \
  }
LF_ROUNDING(nearbyint, "$8", "frintn")
LF_ROUNDING(floor, "$9", "frintm")
LF_ROUNDING(ceil, "$10", "frintp")
LF_ROUNDING(trunc, "$11", "frintz")

// On one lane, a comparison would become a branch.
#define LF_IN_REGISTER(name)                                            \
  if constexpr (lanes<V> == 1 && is_float<V>) {                         \
    return splat<1>(name(splat<16 / sizeof(V)>(v), splat<16 / sizeof(V)>(bound))); \
  }

// These two keep a NaN in v. `bound` must not be one.
template <class V> LF_INLINE V at_least(V v, V bound) {
  LF_IN_REGISTER(at_least)
  LF_FLOAT_ASM("vmax", "%2, %1, %0", "fmax", LF_THREE, "=" LF_REGISTER(v) : LF_REGISTER(bound), LF_REGISTER(v))
  return by_register([](auto x, auto y) LF_LAMBDA { return x < y ? y : x; }, v, bound);
}
template <class V> LF_INLINE V at_most(V v, V bound) {
  LF_IN_REGISTER(at_most)
  LF_FLOAT_ASM("vmin", "%2, %1, %0", "fmin", LF_THREE, "=" LF_REGISTER(v) : LF_REGISTER(bound), LF_REGISTER(v))
  return by_register([](auto x, auto y) LF_LAMBDA { return y < x ? y : x; }, v, bound);
}
template <class V> LF_INLINE V maximum(V a, V b) { return b != b ? b : at_least(a, b); }
template <class V> LF_INLINE V minimum(V a, V b) { return b != b ? b : at_most(a, b); }

template <class V> LF_INLINE auto sign_bit(V v) { return (bits_of<V>)v & (bits_of<V>)-V{}; }
template <class V> LF_INLINE V abs(V v) {
  if constexpr (is_float<V>) return (V)((bits_of<V>)v ^ sign_bit(v));
  else return v < 0 ? -v : v;
}

// No vector unit divides integers, but a float64 quotient truncates exactly below 2^53.
template <class V> LF_INLINE V quotient(V x, V y) {
  constexpr bool is_long = sizeof(lane_of<V>) == 8;
  if (lanes<V> == 1 || (!is_long && __builtin_constant_p(y[0]))) return x / y;
  if constexpr (is_long) {
    if (any((abs(x) | abs(y)) >> 53 != 0)) return x / y;
  }
  return convert<lane_of<V>>(convert<f64>(x) / convert<f64>(y));
}
template <class V> LF_INLINE V remainder(V x, V y) { return x - quotient(x, y) * y; }

template <class V> LF_INLINE auto half_to_single(V halves) {
  using Single = vec<f32, lanes<V>>;
#if defined(__F16C__)
  if constexpr (sizeof(V) >= 16 && fills_register<Single>) {
    Single singles;
    asm("vcvtph2ps %1, %0" : "=v"(singles) : "v"(halves));
    return singles;
  }
#elif defined(__aarch64__)
  if constexpr (lanes<V> == 4) {
    Single singles;
    asm("fcvtl %0.4s, %1.4h" : "=w"(singles) : "w"(halves));
    return singles;
  }
#endif
  // Moving the fields into place and scaling by 2^112 is exact, for subnormals too.
  auto bits = convert<u32>(halves), magnitude = (bits & 0x7fff) << 13;
  auto finite = bitcast<u32>((Single)magnitude * 0x1p112f);
  return (Single)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

template <class V> LF_INLINE auto single_to_half(V singles) {
  using Halves = vec<u16, lanes<V>>;
#if defined(__F16C__)
  if constexpr (sizeof(Halves) >= 16 && fills_register<V>) {
    Halves halves;
    asm("vcvtps2ph $8, %1, %0" : "=v"(halves) : "v"(singles));
    return halves;
  }
#elif defined(__aarch64__)
  if constexpr (lanes<V> == 4) {
    Halves halves;
    asm("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(singles));
    return halves;
  }
#endif
  auto bits = bitcast<u32>(abs(singles));
  auto normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
  auto subnormal = bitcast<u32>(abs(singles) + 0.5f) - 0x3f000000;  // the addition rounds
  auto half = bits < 0x38800000 ? subnormal : normal;
  half = bits >= 0x477ff000 ? filled<decltype(half)>(0x7c00) : half;
  half = bits > 0x7f800000 ? filled<decltype(half)>(0x7e00) : half;
  return convert<u16>(half | bitcast<u32>(sign_bit(singles)) >> 16);
}

// The value as type T holds it, in the lanes that T is widened to.
template <class T, class V> LF_INLINE auto cast(V v) {
  if constexpr (same<T, f16>) {
    return half_to_single(single_to_half(v));
  } else if constexpr (same<T, bf16>) {
    auto bits = bitcast<u32>(v);
    auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return v != v ? filled<V>(__builtin_nanf("")) : (V)rounded;
  } else if constexpr (same<T, u8>) {
    return v & 0xff;
  } else if constexpr (sizeof(T) < 4) {
    return v << (32 - 8 * sizeof(T)) >> (32 - 8 * sizeof(T));
  } else {
    return convert<T>(v);
  }
}

}  // namespace lf
