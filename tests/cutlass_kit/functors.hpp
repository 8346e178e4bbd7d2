// Applies a functor to lists of values, in its scalar form and in its array form: on the GPU under nvcc, and else here.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include <utility>

constexpr int kWidth = 4;

template <class T>
CUTLASS_HOST_DEVICE cutlass::Array<T, kWidth> read_array(float const* values) {
  cutlass::Array<T, kWidth> array;
  for (int i = 0; i < kWidth; ++i) array[i] = T(values[i]);
  return array;
}

// `inputs` has a row of `count` values for each argument, and `results` a row for each form.
template <template <class> class Functor, class T, class... Arguments>
struct Applied {
  template <size_t... kRows>
  CUTLASS_HOST_DEVICE static void to_array(float const* inputs, float* results, int count,
                                           std::index_sequence<kRows...>) {
    const auto array = Functor<cutlass::Array<T, kWidth>>{}(read_array<Arguments>(inputs + kRows * count)...);
    for (int i = 0; i < kWidth; ++i) {
      results[i] = float(Functor<T>{}(Arguments(inputs[kRows * count + i])...));
      results[count + i] = float(array[i]);
    }
  }

  CUTLASS_HOST_DEVICE static void at(int first, float const* inputs, float* results, int count) {
    to_array(inputs + first, results + first, count, std::index_sequence_for<Arguments...>{});
  }
};

#ifdef __CUDACC__
template <class Work>
__global__ void apply_on_gpu(float const* inputs, float* results, int count) {
  Work::at(blockIdx.x * kWidth, inputs, results, count);
}
#endif

template <class Work>
int apply_functor(float const* inputs, float* results, int count) {
#ifdef __CUDACC__
  apply_on_gpu<Work><<<count / kWidth, 1>>>(inputs, results, count);
  return cudaGetLastError() || cudaDeviceSynchronize();
#else
  for (int first = 0; first < count; first += kWidth) Work::at(first, inputs, results, count);
  return 0;
#endif
}
