// SnakeOp and SnakeBetaOp in a tree as a user writes it, behind the members that an exported struct has.
#pragma once

#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>
#include <snakefuse/snake.hpp>

struct ByHand {
  using ElementD = cutlass::half_t;

  template <template <class> class Functor, class Output, class... Inputs>
  using Apply = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<Functor, Output, float, cutlass::FloatRoundStyle::round_to_nearest>,
      Inputs...>;

  // With the exported trees' stride type, which saves building a second kind of node.
  template <class TileShape>
  using Row = cutlass::epilogue::fusion::Sm90RowBroadcast<0, TileShape, float, float,
                                                          cute::Stride<cute::_0, cute::_1, int64_t>>;

  template <class TileShape>
  using Tree = Apply<snakefuse::SnakeBetaOp, ElementD,
                     Apply<snakefuse::SnakeOp, float, cutlass::epilogue::fusion::Sm90AccFetch, Row<TileShape>>,
                     Row<TileShape>, Row<TileShape>>;

  struct Tensors {
    float const *first_alpha, *second_alpha, *beta;
  };

  template <class TileShape>
  static typename Tree<TileShape>::Arguments arguments(Tensors const& tensors) {
    return {{{}, {tensors.first_alpha}, {}}, {tensors.second_alpha}, {tensors.beta}, {}};
  }
};
