// Element types, and the primitives that programs call.
#pragma once

#include "ptx.cuh"
#include "snakefuse/primitives.hpp"

using namespace snakefuse::primitives;

inline float infinity() { return __uint_as_float(0x7F800000); }
inline float not_a_number() { return __uint_as_float(0x7FFFFFFF); }

struct Half {
  u16 bits;
};

struct BFloat {
  u16 bits;
};

template <class A, class B>
constexpr bool kIsSame = false;
template <class T>
constexpr bool kIsSame<T, T> = true;

template <class T>
float to_float(T value) {
  return static_cast<float>(value);
}

inline float to_float(BFloat value) { return __uint_as_float(static_cast<u32>(value.bits) << 16); }

inline float to_float(Half value) { return half_to_float(value.bits); }

// Rounds two values into one word.
template <class T>
u32 round_pair(float low, float high) {
  return kIsSame<T, Half> ? half_pair(low, high) : bfloat_pair(low, high);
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

// A vector is 16 bytes of numbers.
template <class T>
constexpr int kPerVector = 16 / sizeof(T);

template <class T>
uint4 round_vector(const float* v) {
  if constexpr (kIsSame<T, float>) {
    return {__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]), __float_as_uint(v[3])};
  } else {
    return {round_pair<T>(v[0], v[1]), round_pair<T>(v[2], v[3]), round_pair<T>(v[4], v[5]), round_pair<T>(v[6], v[7])};
  }
}

inline u32 word_of(const uint4& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

template <class T>
float element_of(const uint4& vector, int index) {
  if constexpr (kIsSame<T, float>) {
    return __uint_as_float(word_of(vector, index));
  } else {
    return to_float(T{static_cast<u16>(word_of(vector, index / 2) >> index % 2 * 16)});
  }
}
