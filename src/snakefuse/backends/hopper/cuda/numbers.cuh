// Element types, and the primitives that programs call.
#pragma once

#include "ptx.cuh"
#include "snakefuse/primitives.hpp"

using namespace snakefuse::primitives;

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
