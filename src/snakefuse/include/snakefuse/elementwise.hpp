// Makes a formula over floats into a CUTLASS functor, for scalars and for arrays. Private.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

namespace snakefuse::detail {

// Each argument is widened from its own type, so an fp32 parameter is not rounded to a narrower T on its way in.
template <class Formula, class T>
struct Elementwise {
  template <class... Inputs>
  CUTLASS_HOST_DEVICE T operator()(Inputs const&... inputs) const {
    return static_cast<T>(Formula::apply(static_cast<float>(inputs)...));
  }
};

template <class Formula, class T, int N>
struct Elementwise<Formula, cutlass::Array<T, N>> {
  template <class... Inputs>
  CUTLASS_HOST_DEVICE cutlass::Array<T, N> operator()(cutlass::Array<Inputs, N> const&... inputs) const {
    cutlass::Array<T, N> results;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) results[i] = Elementwise<Formula, T>{}(inputs[i]...);
    return results;
  }
};

}  // namespace snakefuse::detail
