// What a test hands to `run_tree`, from gemm.hpp or from visit.hpp.
#pragma once

#include <cutlass/numeric_types.h>

#include <cstdint>

struct AnyPointer {
  template <class T>
  operator T*() const {
    return static_cast<T*>(address);
  }

  void* address;
};

struct Strided {
  AnyPointer data;
  int64_t row_stride, batch_stride;
};

// A is (L, M, K), B is (L, N, K) and D is (L, M, N), all dense.
struct Problem {
  int64_t m, n, k, l;
  cutlass::half_t const *a, *b;
  void* d;
};
