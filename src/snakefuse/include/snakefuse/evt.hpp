// What the headers from `snakefuse.to_cutlass` are built on. Each kind of tensor knows its node in CUTLASS's epilogue
// visitor tree, and that node's arguments. D is (M, N, L), and strides count elements.
//
// None has a default constructor, so a tensor that is left out is a compile error: CUTLASS would read zeros for it.
#pragma once

#include <cstdint>
#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>

#include "elementwise.hpp"
#include "primitives.hpp"

namespace snakefuse::evt {

namespace fusion = cutlass::epilogue::fusion;

constexpr auto kRound = cutlass::FloatRoundStyle::round_to_nearest;

template <template <class> class Functor, class Output = float>
using Compute = fusion::Sm90Compute<Functor, Output, float, kRound>;

// With no batch stride, every item of the batch reads the same values.
template <class T, int kRowStride, int kColumnStride>
struct Broadcast {
  using Stride = cute::Stride<cute::Int<kRowStride>, cute::Int<kColumnStride>, int64_t>;

  Broadcast(T const* data, int64_t batch_stride = 0) : data(data), stride({}, {}, batch_stride) {}

  T const* data;
  Stride stride;
};

// One value, in device memory.
template <class T>
struct ScalarBroadcast : Broadcast<T, 0, 0> {
  using Broadcast<T, 0, 0>::Broadcast;

  template <class TileShape>
  using Node = fusion::Sm90ScalarBroadcast<T, typename ScalarBroadcast::Stride>;

  template <class TileShape>
  typename Node<TileShape>::Arguments arguments() const {
    return {{T(0)}, {this->data}, {this->stride}};
  }
};

// N adjacent values: one for each column.
template <class T>
struct RowBroadcast : Broadcast<T, 0, 1> {
  using Broadcast<T, 0, 1>::Broadcast;

  template <class TileShape>
  using Node = fusion::Sm90RowBroadcast<0, TileShape, T, float, typename RowBroadcast::Stride>;

  template <class TileShape>
  typename Node<TileShape>::Arguments arguments() const {
    return {this->data, T(0), this->stride};
  }
};

// M adjacent values: one for each row.
template <class T>
struct ColBroadcast : Broadcast<T, 1, 0> {
  using Broadcast<T, 1, 0>::Broadcast;

  template <class TileShape>
  using Node = fusion::Sm90ColBroadcast<0, TileShape, T, float, typename ColBroadcast::Stride>;

  template <class TileShape>
  typename Node<TileShape>::Arguments arguments() const {
    return {this->data, T(0), this->stride};
  }
};

// A row-major (M, N) matrix for each item. Its nodes have no stages: they go between global memory and registers, so
// they take no shared memory from the main loop and need not match the epilogue's schedule. They go one element at a
// time, because CUTLASS tests only the first element of a wider access against N.
template <class T>
struct Matrix {
  using Stride = cute::Stride<int64_t, cute::_1, int64_t>;

  Matrix(T* data, int64_t row_stride, int64_t batch_stride) : data(data), stride(row_stride, {}, batch_stride) {}

  T* data;
  Stride stride;
};

template <class T>
struct AuxLoad : Matrix<T const> {
  using Matrix<T const>::Matrix;

  template <class TileShape>
  using Node = fusion::Sm90AuxLoad<0, void, T, typename AuxLoad::Stride, void, void, 1>;

  template <class TileShape>
  typename Node<TileShape>::Arguments arguments() const {
    return {this->data, T(0), this->stride};
  }
};

template <class T>
struct AuxStore : Matrix<T> {
  using Matrix<T>::Matrix;

  template <class TileShape>
  using Node = fusion::Sm90AuxStore<0, void, T, kRound, typename AuxStore::Stride, void, void, 1>;

  template <class TileShape>
  typename Node<TileShape>::Arguments arguments() const {
    return {this->data, this->stride};
  }
};

}  // namespace snakefuse::evt
