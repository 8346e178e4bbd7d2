// A warp's own small products: d += a b, where a has 16 rows, b has 8 columns, and they share 16 or 8.
//
// Lane 4 g + q has rows g and g + 8 of a and d, and column g of b. Of each 8 along the other axis it has the pair from
// 2 q.
#pragma once

#include "numbers.cuh"

template <class T>
void mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]);

template <class T>
void mma(float (&d)[4], u32 upper, u32 lower, u32 b);

#define SNAKEFUSE_MMA(T, types)                                                                             \
  template <>                                                                                               \
  inline void mma<T>(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {                                 \
    asm("mma.sync.aligned.m16n8k16.row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                    \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                \
  }                                                                                                         \
  template <>                                                                                               \
  inline void mma<T>(float (&d)[4], u32 upper, u32 lower, u32 b) {                                          \
    asm("mma.sync.aligned.m16n8k8.row.col." types " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"           \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                    \
        : "r"(upper), "r"(lower), "r"(b));                                                                  \
  }

SNAKEFUSE_MMA(Half, "f32.f16.f16.f32")
SNAKEFUSE_MMA(BFloat, "f32.bf16.bf16.f32")
