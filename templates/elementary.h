// Elementary functions. The common ones are inlined polynomials; the rest are library calls.
// docs/numerics.md gives their measured errors.
#pragma once
#include "vector.h"

namespace lf {

template <class V> LF_INLINE V horner(V, V sum) { return sum; }
template <class V, class... Rest> LF_INLINE V horner(V x, V sum, f64 next, Rest... rest) {
  return horner(x, fma(sum, x, filled<V>(next)), rest...);
}
// Coefficients run from the highest degree down.
template <class V, class... Rest> LF_INLINE V polynomial(V x, f64 highest, Rest... rest) {
  return horner(x, filled<V>(highest), rest...);
}

template <class V> struct Format {
  static constexpr int fraction = is_single<V> ? 23 : 52, bias = is_single<V> ? 127 : 1023;
  // Adding it rounds to an integer, which is then in the low bits of the sum.
  static constexpr lane_of<V> rounder = is_single<V> ? 0x1.8p23 : 0x1.8p52;
  static constexpr lane_of<V> ln2_high = is_single<V> ? 0x1.62e4p-1 : 0x1.62e42fee00000p-1;
  static constexpr lane_of<V> ln2_low = is_single<V> ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;
  static constexpr lane_of<V> overflows = is_single<V> ? 89 : 710, vanishes = is_single<V> ? -104 : -746;
  static LF_INLINE V power_of_two(bits_of<V> exponent) { return (V)((exponent + bias) << fraction); }
};
constexpr f64 log2_e = 0x1.71547652b82fep0, ln_2 = 0x1.62e42fefa39efp-1, infinity = __builtin_inf();

template <class V> LF_INLINE V clamp(V x, f64 low, f64 high) {
  return at_most(at_least(x, filled<V>(low)), filled<V>(high));
}

#if defined(__AVX512F__)
// x * 2^floor(exponent)
template <class V> LF_INLINE V scale(V x, V exponent) {
  asm("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(exponent));
  return x;
}
#endif

// exp(r) - 1, for r within ln(2) / 2 of zero.
template <class V> LF_INLINE V exp_excess(V r) {
  V q;
  if constexpr (is_single<V>) {
    q = polynomial(r, 0.00139465544, 0.00836664438, 0.0416662805, 0.16666542, 0.5);
  } else {
    q = polynomial(r, 1 / 6227020800., 1 / 479001600., 1 / 39916800., 1 / 3628800., 1 / 362880.,
                   1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5);
  }
  return fma(r * r, q, r);
}

// x = exponent * ln 2 + r. Returns exp(r) - 1.
template <class V> LF_INLINE V exp_parts(V x, bits_of<V>& exponent) {
  using F = Format<V>;
  V rounded = fma(x, filled<V>(log2_e), filled<V>(F::rounder)), n = rounded - F::rounder;
  exponent = (bits_of<V>)rounded - (bits_of<V>)filled<V>(F::rounder);
  return exp_excess(fma(n, filled<V>(-F::ln2_low), fma(n, filled<V>(-F::ln2_high), x)));
}

// (1 + excess) * 2^exponent
template <class V> LF_INLINE V assemble(V excess, bits_of<V> exponent) {
#if defined(__AVX512F__)
  if constexpr (is_single<V> && fills_register<V>) return scale(excess + 1, convert<f32>(exponent));
#endif
  V first = Format<V>::power_of_two(exponent >> 1);  // two factors reach the subnormals and infinity
  return fma(excess, first, first) * Format<V>::power_of_two(exponent - (exponent >> 1));
}

template <class V> LF_INLINE V exp(V x) {
  bits_of<V> exponent;
  V excess = exp_parts(clamp(x, Format<V>::vanishes, Format<V>::overflows), exponent);
  return assemble(excess, exponent);
}

template <class V> LF_INLINE V exp2(V x) {
  using F = Format<V>;
  x = clamp(x, F::vanishes * log2_e, F::overflows * log2_e);
  V rounded = x + F::rounder, excess = exp_excess((x - (rounded - F::rounder)) * filled<V>(ln_2));
  return assemble(excess, (bits_of<V>)rounded - (bits_of<V>)filled<V>(F::rounder));
}

// exp for x <= 0, within 2 ULP of 1 rather than of the result. A subnormal result may be zero.
template <class V> LF_INLINE V decay(V x) {
  using F = Format<V>;
  if constexpr (!is_single<V>) {
    bits_of<V> exponent;
    V excess = exp_parts(at_least(x, filled<V>(-709)), exponent), power = F::power_of_two(exponent);
    return fma(excess, power, power);
#if defined(__AVX512F__)
  } else if constexpr (fills_register<V>) {
    V power = x * f32(log2_e), fraction;
    asm("vreduceps $9, %1, %0" : "=v"(fraction) : "v"(power));  // power - floor(power)
    return scale(polynomial(fraction, 0.00186713052, 0.00901702885, 0.0557999127, 0.240164444, 0.693151295, 1), power);
#endif
  } else {
    x = at_least(x, filled<V>(-88));
    V biased = fma(x, filled<V>(log2_e), filled<V>(F::rounder + F::bias));
    V fraction = fma(x, filled<V>(log2_e), (F::rounder + F::bias) - biased);
    V power = (V)((bits_of<V>)biased << F::fraction);
    return polynomial(fraction, 0.00132647273, 0.00967151299, 0.0555073358, 0.240222424, 0.693147004, 1) * power;
  }
}

template <class V> LF_INLINE V expm1(V x) {
  using F = Format<V>;
  bits_of<V> exponent;
  V excess = exp_parts(clamp(x, -40, F::overflows), exponent);
  V half = F::power_of_two(exponent - 1);
  return abs(x) < filled<V>(0x1p-60) ? x : fma(excess, half, half - filled<V>(0.5)) * 2;
}

template <class V> LF_INLINE V with_sign_of(V magnitude, V x) {
  return (V)((bits_of<V>)magnitude | sign_bit(x));
}

template <class V> LF_INLINE V tanh(V x) {
  bits_of<V> exponent;
  V excess = exp_parts(at_most(abs(x), filled<V>(20)) * 2, exponent);
  V scale = Format<V>::power_of_two(exponent), grown = fma(excess, scale, scale - 1);
  return with_sign_of(grown / (grown + 2), x);
}

template <class V> LF_INLINE V sinh(V x) {
  bits_of<V> exponent;
  V excess = exp_parts(at_most(abs(x), filled<V>(Format<V>::overflows + 1)), exponent);
  V scale = Format<V>::power_of_two(exponent), grown = fma(excess, scale, scale - 1);
  V moderate = (grown + grown / (grown + 1)) * filled<V>(0.5);
  return with_sign_of(abs(x) < 20 ? moderate : assemble(excess, exponent - 1), x);
}

template <class V> LF_INLINE V cosh(V x) {
  bits_of<V> exponent;
  V excess = exp_parts(at_most(abs(x), filled<V>(Format<V>::overflows + 1)), exponent);
  V half = assemble(excess, exponent - 1);
  return half + filled<V>(0.25) / half;
}

// x = 2^exponent * m, with m near 1. Returns log(m).
template <class V> LF_INLINE V log_parts(V x, V& exponent) {
  using F = Format<V>;
  using Bits = bits_of<V>;
  auto is_subnormal = x < F::power_of_two(filled<Bits>(1 - F::bias));
  Bits bits = (Bits)(is_subnormal ? x * filled<V>(0x1p54) : x);
  Bits power = (bits - (Bits)filled<V>(0.70710678118654752)) >> F::fraction;
  exponent = convert<lane_of<V>>(convert<i32>(is_subnormal ? power - 54 : power));
  // log(1 + f) = 2 atanh(s), and 2s = f - s f.
  V f = (V)(bits - (power << F::fraction)) - 1, s = f / (f + 2), z = s * s, series;
  if constexpr (is_single<V>) {
    series = polynomial(z, 2 / 9., 2 / 7., 2 / 5., 2 / 3.);
  } else {
    series = polynomial(z, 2 / 21., 2 / 19., 2 / 17., 2 / 15., 2 / 13., 2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3.);
  }
  return fma(s, fma(z, series, -f), f);
}

template <class V> LF_INLINE V with_log_limits(V x, V ordinary) {
  V outside = x == 0 ? filled<V>(-infinity) : filled<V>(__builtin_nan(""));
  return x > 0 ? (x == filled<V>(infinity) ? x : ordinary) : outside;
}

template <class V> LF_INLINE V log(V x) {
  using F = Format<V>;
  V n, rest = log_parts(x, n);
  return with_log_limits(x, fma(n, filled<V>(F::ln2_high), fma(n, filled<V>(F::ln2_low), rest)));
}

template <class V> LF_INLINE V log2(V x) {
  V n, rest = log_parts(x, n);
  return with_log_limits(x, fma(rest, filled<V>(log2_e), n));
}

template <class V> LF_INLINE V log1p(V x) {
  V sum = x + 1, rough = log(sum);
  V corrected = rough + (x - (sum - 1)) / sum;  // by what the addition rounded away
  return sum == 1 ? x : abs(rough) == filled<V>(infinity) ? rough : corrected;
}

// The last sum rounds only once, so a power of ten has its exact logarithm.
template <class V> LF_INLINE V log10(V x) {
  constexpr f64 high = is_single<V> ? 0x1.3442p-2 : 0x1.34413509f6000p-2;
  constexpr f64 low = is_single<V> ? -0x1.95ec10c0219dcp-19 : 0x1.9fef311f12b36p-42;
  V n, rest = log_parts(x, n);
  V small = fma(rest, filled<V>(0.43429448190325183), n * filled<V>(low));
  return with_log_limits(x, fma(n, filled<V>(high), small));
}

// Past this, x + sqrt(x^2 + 1) is 2x, and x^2 may overflow.
constexpr f64 huge_for_squares = 0x1p28;

template <class V> LF_INLINE V asinh(V x) {
  V a = abs(x);
  auto is_huge = a > filled<V>(huge_for_squares);
  V logarithm = log1p(is_huge ? a - 1 : a + a * a / (1 + sqrt(fma(a, a, filled<V>(1)))));
  return with_sign_of(is_huge ? logarithm + filled<V>(ln_2) : logarithm, x);
}

template <class V> LF_INLINE V acosh(V x) {
  auto is_huge = x > filled<V>(huge_for_squares);
  V t = x - 1, logarithm = log1p(is_huge ? t : t + sqrt(fma(t, t, t + t)));
  return x < 1 ? filled<V>(__builtin_nan("")) : is_huge ? logarithm + filled<V>(ln_2) : logarithm;
}

template <class V> LF_INLINE V atanh(V x) {
  V a = at_most(abs(x), filled<V>(2));
  return with_sign_of(log1p((a + a) / (1 - a)) * filled<V>(0.5), x);
}

template <class V> LF_INLINE V hypot(V x, V y) {
  V far = filled<V>(is_single<V> ? 0x1p45 : 0x1p400), size = abs(x) + abs(y), one = filled<V>(1);
  V down = one / (far * far), up = far * far;
  V factor = size > far ? down : size < one / far ? up : one, a = x * factor, b = y * factor;
  V length = sqrt(fma(a, a, b * b)) * (size > far ? up : size < one / far ? down : one);
  return (abs(x) == filled<V>(infinity)) | (abs(y) == filled<V>(infinity)) ? filled<V>(infinity) : length;
}

// PyTorch has SLEEF's vector functions. Without them, libm does each lane.
template <class V> __attribute__((cold, noinline)) void* find_sleef(const char* function, const char* accuracy) {
  char name[32];
  __builtin_snprintf(name, sizeof(name), "Sleef_%s%c%d_%s", function, is_single<V> ? 'f' : 'd', lanes<V>, accuracy);
  return loopfuse_torch && fills_register<V> ? dlsym(loopfuse_torch, name) : nullptr;
}

#define LF_LIBRARY(name, accuracy)                                                       \
  template <class V, class... More> __attribute__((noinline)) V library_##name(V x, More... more) { \
    static const auto vectorised = (V(*)(V, More...))find_sleef<V>(#name, #accuracy);    \
    if (vectorised) return vectorised(x, more...);                                       \
    LF_BY_LANE(name, x[i], more[i]...)                                                   \
  }
LF_LIBRARY(erfc, u15)
LF_LIBRARY(lgamma, u10)
LF_LIBRARY(pow, u10)
LF_LIBRARY(sin, u35)
LF_LIBRARY(cos, u35)
LF_LIBRARY(tan, u35)
LF_LIBRARY(asin, u35)
LF_LIBRARY(acos, u35)
LF_LIBRARY(atan, u35)
LF_LIBRARY(atan2, u35)

template <class V> __attribute__((noinline)) V exact_fmod(V x, V y) { LF_BY_LANE(fmod, x[i], y[i]) }

// With a quotient that is a small enough integer, the multiply-add is exact.
template <class V> LF_INLINE V fmod(V x, V y) {
  V a = abs(x), b = abs(y), quotient = trunc(a / b), rest = fma(-quotient, b, a);
  auto is_hard = (quotient >= Format<V>::rounder) | (b == filled<V>(infinity));
  if (any(is_hard & (b > 0))) return exact_fmod(x, y);
  return with_sign_of(abs(rest < 0 ? rest + b : rest), x);
}

template <class V> LF_INLINE V erf(V x) {
  if constexpr (!is_single<V>) {
    V a = at_most(abs(x), filled<V>(6));
    V near = polynomial(a * a, -7.783072047256754e-10, 1.3712628814674872e-08, -1.6206608356867929e-07,
                        1.6447154868122808e-06, -1.4924712509522804e-05, 0.0001205529346521502, -0.000854832591965114,
                        0.005223977605729029, -0.026866170643026575, 0.11283791670943219, -0.3761263890318347,
                        0.12837916709551256);
    // log(erfc(a)) + a^2, as exactly as its weight in erf needs
    V far = polynomial(a - 1, -4.7260753114125815e-12, 1.1628151601367878e-10, -1.2892048051264936e-09,
                       8.344562205393465e-09, -3.27193152956636e-08, 5.61990205770342e-08, 2.083344451406718e-07,
                       -2.13694641624554e-06, 9.676607226001474e-06, -2.7202975781342773e-05, 2.6298547029844577e-05,
                       0.00023731555996654507, -0.0019779009782490203, 0.010033825136651905, -0.041561098020416756,
                       0.15689274364030611, -0.6389675142347682, -0.8496055099332483);
    return with_sign_of(a < 1 ? fma(a, near, a) : 1 - decay(fma(-a, a, far)), x);
  } else {
    V a = at_most(abs(x), filled<V>(4));
    V near = polynomial(a * a, -0.00059768965, 0.00499098096, -0.0267655682, 0.112818025, -0.376124948, 0.128379151);
    V far = polynomial(a, 0.000213532025, -0.00321131083, 0.0228785891, -0.105244629, -0.635730982, -0.128510758);
    return with_sign_of(a < 0.925f ? fma(a, near, a) : 1 - decay(fma(a, far, -a)), x);
  }
}

template <class V> LF_INLINE V erfc(V x) {
  if constexpr (!is_single<V>) {
    return library_erfc(x);
  } else {
    V a = at_most(abs(x), filled<V>(11)), square = a * a, inverse = 1 / (a + 2);
    V t = (a - 2) * inverse;
    t = fma(fma(-t, a, fma(t + 1, filled<V>(-2), a)), inverse, t);  // what the quotient lost
    V excess = polynomial(t, 2.68610928e-5, -0.000362295492, -0.00124995839, 0.00127345517, 0.00863576043,
                          -0.00804556518, -0.0542045392, 0.164053421, -0.166031403, -0.0927639115, 0.27697839);
    V half = 1 / fma(a, filled<V>(4), filled<V>(2)), rough = fma(excess, half, half) * 2;
    V rest = fma(-2 * rough, a, 1 - rough) + excess;  // of the division of 1 + excess by 1 + 2a
    V lost = fma(rest * 2, half, -rough * fma(a, a, -square)), bell = exp(-square);
    V tail = fma(bell, rough, bell * lost);
    return x < 0 ? 2 - tail : tail;
  }
}

// sin(x + Quarters * pi/2), for float32 of moderate size.
template <int Quarters, class V> LF_INLINE V turned_sine(V x) {
  V rounded = fma(x, filled<V>(0.63661977236758134), filled<V>(Format<V>::rounder));
  V n = rounded - Format<V>::rounder, r = fma(n, filled<V>(-0x1.921fb6p+0), x);
  r = fma(n, filled<V>(0x1.ee59dap-50), fma(n, filled<V>(0x1.777a5cp-25), r));
  auto quadrant = (bits_of<V>)rounded + Quarters;
  V z = r * r, sine = fma(z * r, polynomial(z, -0.000195166562, 0.00833217334, -0.166666552), r);
  V cosine = polynomial(z, 2.43896338e-05, -0.00138867553, 0.0416666232, -0.5, 1.0);
  return (V)((bits_of<V>)((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2) << 30);
}
template <class V> LF_INLINE V sin(V x) {
  if constexpr (is_single<V>) {
    if (!any(abs(x) > 1e5f)) return x == 0 ? x : turned_sine<0>(x);
  }
  return library_sin(x);
}
template <class V> LF_INLINE V cos(V x) {
  if constexpr (is_single<V>) {
    if (!any(abs(x) > 1e5f)) return turned_sine<1>(x);
  }
  return library_cos(x);
}

template <class V> LF_INLINE V tan(V x) { return library_tan(x); }
template <class V> LF_INLINE V asin(V x) { return library_asin(x); }
template <class V> LF_INLINE V acos(V x) { return library_acos(x); }
template <class V> LF_INLINE V atan(V x) { return library_atan(x); }
template <class V> LF_INLINE V atan2(V y, V x) { return library_atan2(y, x); }
template <class V> LF_INLINE V lgamma(V x) { return library_lgamma(x); }

// x^y in float64 to about 32 bits, for an x that is positive and normal.
template <class V> LF_INLINE V rough_power(V x, V y) {
  using F = Format<V>;
  using Bits = bits_of<V>;
  Bits biased = ((Bits)x - (Bits)filled<V>(0.70710678118654752) + (Bits)filled<V>(1)) >> 52;
  V m = (V)((Bits)x - ((biased - F::bias) << 52)), s = (m - 1) / (m + 1), z = s * s;
  V n = (V)(biased + (Bits)filled<V>(F::rounder)) - (F::rounder + F::bias);
  V series = polynomial(z, 2 / 11. * log2_e, 2 / 9. * log2_e, 2 / 7. * log2_e, 2 / 5. * log2_e, 2 / 3. * log2_e, 2 * log2_e);
  V t = clamp(y * fma(s, series, n), -200, 200), rounded = t + (F::rounder + F::bias);
  V r = (t - (rounded - (F::rounder + F::bias))) * ln_2, square = r * r;
  V even = polynomial(square, 1 / 40320., 1 / 720., 1 / 24., 0.5, 1), odd = polynomial(square, 1 / 5040., 1 / 120., 1 / 6., 1);
  return fma(odd, r, even) * (V)((Bits)rounded << 52);
}

template <class V> LF_INLINE V pow(V x, V y) {
  if constexpr (!is_single<V>) {
    return library_pow(x, y);
  } else {
    V a = abs(x), far = filled<V>(infinity), zero{};
    auto power = [](auto base, auto exponent) LF_LAMBDA { return rough_power(base, exponent); };
    V size = convert<f32>(by_register(power, convert<f64>(a), convert<f64>(y)));
    if (!any(~((x > 0) & (a + abs(y) < far)))) return size;
    size = a == 0 ? (y < 0 ? far : zero) : a == far ? (y < 0 ? zero : far) : a == 1 ? a : size;
    size = (y == 0) | (x == 1) ? zero + 1 : (x != x) | (y != y) ? x + y : size;
    V whole = trunc(y * 0.5f) * 2 != y ? with_sign_of(size, x) : size;
    return trunc(y) == y ? whole : (x < 0) & (a != far) ? filled<V>(__builtin_nanf("")) : size;
  }
}

}  // namespace lf
