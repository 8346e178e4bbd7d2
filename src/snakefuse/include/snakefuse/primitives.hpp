// The primitives that CUDA's own functions do not serve, for our own kernels and for CUTLASS epilogues. Private.
// Each also runs on the host.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

#ifdef __CUDACC__
#define SNAKEFUSE_INLINE __host__ __device__ inline
#else
#define SNAKEFUSE_INLINE inline
#endif

namespace snakefuse::primitives {

SNAKEFUSE_INLINE float min_keeping_nan(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

SNAKEFUSE_INLINE float max_keeping_nan(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// Good to 2 ulp over the whole range. The `/` operator would add a subroutine call to every element.
SNAKEFUSE_INLINE float divide(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a / b;
#endif
}

SNAKEFUSE_INLINE float square_root(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return sqrtf(x);
#endif
}

SNAKEFUSE_INLINE float square(float x) { return x * x; }

// Sines. sinf() is not used because its path for huge angles needs a stack frame.

constexpr float kPi = 3.14159274f, kPiRemainder = -8.74227766e-8f, kInversePi = 0.318309886f;
constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits

// sin(x - half_turns * π), where that angle lies within about ±π/2. It keeps its relative accuracy near zero.
SNAKEFUSE_INLINE float reduced_sine(float x, float half_turns) {
  float r = fmaf(half_turns, -kPiRemainder, fmaf(half_turns, -kPi, x));
  r = max_keeping_nan(min_keeping_nan(r, 2.0f), -2.0f);  // past 2^22 π the reduction fails; stay bounded
  const float q = r * r;
  return fmaf(r * q, fmaf(fmaf(fmaf(2.60387128e-6f, q, -1.98087815e-4f), q, 8.33305530e-3f), q, -0.166666597f), r);
}

SNAKEFUSE_INLINE float negate_if_odd(float value, float rounded) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(__float_as_uint(value) ^ __float_as_uint(rounded) << 31);
#else
  return fmodf(rounded, 2.0f) == 0.0f ? value : -value;
#endif
}

SNAKEFUSE_INLINE float sine(float x) {
  const float rounded = fmaf(x, kInversePi, kRounder);
  return negate_if_odd(reduced_sine(x, rounded - kRounder), rounded);
}

SNAKEFUSE_INLINE float cosine(float x) {
  const float rounded = fmaf(x, kInversePi, 0.5f) + kRounder;
  return negate_if_odd(reduced_sine(x, rounded - kRounder - 0.5f), rounded);
}

SNAKEFUSE_INLINE float sine_squared(float x) {
  return square(reduced_sine(x, fmaf(x, kInversePi, kRounder) - kRounder));
}

// For results that are rounded to 16 bits. The hardware reduces the angle to within two ulps of it, and its sine is
// then within 2^-20.5.
SNAKEFUSE_INLINE float fast_sine_squared(float x) {
#ifdef __CUDA_ARCH__
  return square(__sinf(x));
#else
  return square(sinf(x));
#endif
}

// The same goes for these, which build on the hardware's power of two. That is good to 2 ulp.
SNAKEFUSE_INLINE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// Within 3e-5 of the result's own size, as is fast_erf. Near zero, where the subtraction would cancel, it is a series.
SNAKEFUSE_INLINE float fast_expm1(float x) {
  const float near = x * fmaf(x, fmaf(x, 1.0f / 6, 0.5f), 1.0f), far = fast_exp2(x * 1.44269504f) - 1.0f;
  return fabsf(x) < 0.03125f ? near : far;
}

// The polynomial is fitted to log2(erfc(x)) / x, so that erf is within 1e-7 on [0, 4].
SNAKEFUSE_INLINE float fast_erf(float x) {
  const float size = min_keeping_nan(fabsf(x), 4.0f);
  float slope = fmaf(fmaf(1.00170731e-4f, size, -4.61254854e-4f), size, -2.30299583e-3f);
  slope = fmaf(fmaf(fmaf(fmaf(slope, size, 2.94533690e-2f), size, -0.148964136f), size, -0.918328531f), size, -1.62791374f);
  const float near = x * 1.12836769f, far = copysignf(1.0f - fast_exp2(slope * size), x);
  return size < 0.0078125f ? near : far;
}

}  // namespace snakefuse::primitives

#undef SNAKEFUSE_INLINE
