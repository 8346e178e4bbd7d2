// Snake as CUTLASS functors. T is a scalar type or a cutlass::Array of one; the arithmetic is fp32 whatever it is.
//
//   using namespace cutlass::epilogue::fusion;
//   using Tree = Sm90EVT<Sm90Compute<snakefuse::SnakeOp, ElementD, float, cutlass::FloatRoundStyle::round_to_nearest>,
//                        Sm90AccFetch, Sm90RowBroadcast<0, TileShape, float>>;
//   Tree::Arguments arguments{{}, {alpha}, {}};
//
// Give Sm90Compute float as its compute type, as here: it rounds x and alpha to that type before the functor sees them.
#pragma once

#include "elementwise.hpp"
#include "primitives.hpp"

namespace snakefuse {
namespace detail {

constexpr float kSnakeEpsilon = 1e-9f;

// The reciprocals depend on no sample, so the compiler takes them once for all of a thread's elements in a column.

struct Snake {
  // The hardware's sine has an absolute error, but here that is scaled by sin(αx) / α, which is at most |x|.
  CUTLASS_HOST_DEVICE static float apply(float x, float alpha) {
    return x + primitives::fast_sine_squared(alpha * x) * primitives::divide(1.0f, alpha + kSnakeEpsilon);
  }
};

struct SnakeBeta {
  // A small β would magnify that error without bound, so this takes the polynomial, whose error is relative.
  CUTLASS_HOST_DEVICE static float apply(float x, float alpha, float beta) {
    return x + primitives::sine_squared(alpha * x) * primitives::divide(1.0f, beta + kSnakeEpsilon);
  }
};

}  // namespace detail

// (x, alpha) -> x + sin²(αx) / (α + 1e-9). α may be zero, tiny or negative.
template <class T>
struct SnakeOp : detail::Elementwise<detail::Snake, T> {};

// (x, alpha, beta) -> x + sin²(αx) / (β + 1e-9). Take the exponential of log-scale parameters first.
template <class T>
struct SnakeBetaOp : detail::Elementwise<detail::SnakeBeta, T> {};

}  // namespace snakefuse
