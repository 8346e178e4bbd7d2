// Element types, and the primitives that CUDA's own functions do not serve.
#pragma once

#include "ptx.cuh"

struct Half {
  u16 bits;
};

struct BFloat {
  u16 bits;
};

template <class T>
float to_float(T value) {
  return static_cast<float>(value);
}

inline float to_float(BFloat value) { return __uint_as_float(static_cast<u32>(value.bits) << 16); }

inline float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Rounds two values into one word.
template <class T>
u32 round_pair(float low, float high);

template <>
inline u32 round_pair<Half>(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <>
inline u32 round_pair<BFloat>(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
uint4 round_octet(const float (&v)[8]) {
  return {round_pair<T>(v[0], v[1]), round_pair<T>(v[2], v[3]), round_pair<T>(v[4], v[5]), round_pair<T>(v[6], v[7])};
}

template <class T>
T from_float(float value) {
  return static_cast<T>(value);
}

template <>
inline Half from_float<Half>(float value) {
  return {static_cast<u16>(round_pair<Half>(value, 0.0f))};
}

template <>
inline BFloat from_float<BFloat>(float value) {
  return {static_cast<u16>(round_pair<BFloat>(value, 0.0f))};
}

inline float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Good to 2 ulp over the whole range. The `/` operator would add a subroutine call to every element.
inline float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline float square_root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float square(float x) { return x * x; }

// Sines. sinf() is not used because its path for huge angles needs a stack frame.

constexpr float kPi = 3.14159274f, kPiRemainder = -8.74227766e-8f, kInversePi = 0.318309886f;
constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits

// sin(x - half_turns * π), where that angle lies within about ±π/2. It keeps its relative accuracy near zero.
inline float reduced_sine(float x, float half_turns) {
  float r = fmaf(half_turns, -kPiRemainder, fmaf(half_turns, -kPi, x));
  r = max_keeping_nan(min_keeping_nan(r, 2.0f), -2.0f);  // past 2^22 π the reduction fails; stay bounded
  const float q = r * r;
  return fmaf(r * q, fmaf(fmaf(fmaf(2.60387128e-6f, q, -1.98087815e-4f), q, 8.33305530e-3f), q, -0.166666597f), r);
}

inline float negate_if_odd(float value, float rounded) {
  return __uint_as_float(__float_as_uint(value) ^ __float_as_uint(rounded) << 31);
}

inline float sine(float x) {
  const float rounded = fmaf(x, kInversePi, kRounder);
  return negate_if_odd(reduced_sine(x, rounded - kRounder), rounded);
}

inline float cosine(float x) {
  const float rounded = fmaf(x, kInversePi, 0.5f) + kRounder;
  return negate_if_odd(reduced_sine(x, rounded - kRounder - 0.5f), rounded);
}

inline float sine_squared(float x) { return square(reduced_sine(x, fmaf(x, kInversePi, kRounder) - kRounder)); }

// For results that are rounded to 16 bits. On the reduced angle the hardware's sine is within 2^-20.5. π's own
// rounding moves the angle by less than x's did.
inline float fast_sine_squared(float x) {
  const float half_turns = fmaf(x, kInversePi, kRounder) - kRounder;
  return square(__sinf(fmaf(half_turns, -kPi, x)));
}
