// A warp's own small products: d += a b, where a has 16 rows, b has 8 columns, and they share 16 or 8.
//
// Lane 4 g + q has rows g and g + 8 of a and d, and column g of b. Of each 8 along the other axis it has the pair from
// 2 q.
#pragma once

#include "numbers.cuh"

template <class T>
void mma(float (&d)[4], u32 upper, u32 lower, u32 b) {
  if constexpr (kIsSame<T, Half>) {
    mma_halves(d, upper, lower, b);
  } else {
    mma_bfloats(d, upper, lower, b);
  }
}

// Floats are taken as TF32. A word then holds one number, so they share only 8.
template <class T>
void mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (kIsSame<T, float>) {
    mma_tf32(d, a, b[0], b[1]);
  } else if constexpr (kIsSame<T, BFloat>) {
    mma_bfloats(d, a, b[0], b[1]);
  } else if constexpr (kArchitecture >= 80) {
    mma_halves(d, a, b[0], b[1]);
  } else {
    mma_halves(d, a[0], a[1], b[0]);
    mma_halves(d, a[2], a[3], b[1]);
  }
}
