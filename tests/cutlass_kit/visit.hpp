// Runs an epilogue with no GPU. The nodes, their arguments and each thread's share of a tile are CUTLASS's own; this
// stands in for the collective that calls them. Under nvcc the same calls make a kernel, which is only compiled: it
// takes a fraction of the time of a whole GEMM.
#pragma once

#ifndef __CUDACC__
// CUTLASS's headers name these outside any template.
#include <vector_types.h>
extern uint3 threadIdx;
void __syncthreads();

// Sm90TopologicalVisitor visits its nodes as the arguments of one call. nvcc evaluates those from left to right, and
// g++ from right to left. This overload, for that call alone, gives g++ the same order.
#include <cute/tensor.hpp>
namespace cute::detail {
template <class... Edges, class Callbacks, class Values, class Visit, class VisitLast, int... kNodes>
auto tapply(tuple<seq<>, Edges...>&& edges, Callbacks&& callbacks, Values&& values, Visit&& visit, VisitLast&& last,
            seq<kNodes...>) {
  (visit(get<kNodes>(edges), get<kNodes>(callbacks), get<kNodes>(values)), ...);
  return last();
}
}  // namespace cute::detail
#endif

#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>

#include "problem.hpp"

namespace visit {

using namespace cute;

using Tile = Shape<_64, _64, _64>;
using Subtile = Shape<_64, _32>;
constexpr int kThreads = 128, kFragment = size(Subtile{}) / kThreads;

CUTLASS_DEVICE float product(Problem const& problem, int row, int column, int item) {
  float sum = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = 0; i < problem.k; ++i) {
    sum += float(problem.a[(item * problem.m + row) * problem.k + i]) *
           float(problem.b[(item * problem.n + column) * problem.k + i]);
  }
  return sum;
}

// One thread's work on tile (m, n) of item l. `barrier` says whether to go on after the loads to shared memory.
template <class ElementD, class Tree, class Barrier>
CUTLASS_DEVICE void tile(Tree& tree, Problem const& problem, int m, int n, int l, int thread, Barrier barrier) {
  const int rows = problem.m, columns = problem.n;
  auto mma = make_tiled_mma(SM90_64x64x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::K>{});
  using Atom = Copy_Atom<SM90_U32x4_STSM_N, cutlass::half_t>;
  auto copy = make_tiled_copy_S(Atom{}, make_tiled_copy_C_atom(Atom{}, mma));
  auto all = local_tile(make_identity_tensor(make_shape(rows, columns)), take<0, 2>(Tile{}), make_coord(m, n));
  auto own = copy.get_slice(thread).partition_S(flat_divide(all, Subtile{}));
  auto no_source = make_tensor<float>(Int<kFragment>{});

  using cutlass::epilogue::fusion::detail::ConsumerStoreArgs;
  auto callbacks = tree.template get_consumer_store_callbacks<true>(ConsumerStoreArgs(
      make_shape(rows, columns, int(problem.k), int(problem.l)), Tile{}, make_coord(m, n, _, l), mma, Subtile{}, copy,
      make_coord_tensor(all.layout()), make_coord(rows, columns) - all(_0{}), make_coord_tensor(own.layout()),
      make_coord(rows, columns) - own(_0{}), no_source, thread));
  callbacks.begin();
  if (!barrier()) return;

  CUTLASS_PRAGMA_NO_UNROLL
  for (int subtile = 0; subtile < size<4>(own); ++subtile) {
    int offsets[kFragment];
    cutlass::Array<float, kFragment> accumulators;
    for (int i = 0; i < kFragment; ++i) {
      const auto at = own(subtile * kFragment + i);
      const int row = get<0>(at), column = get<1>(at);
      offsets[i] = row < rows && column < columns ? (l * rows + row) * columns + column : -1;
      accumulators[i] = offsets[i] < 0 ? 0.0f : product(problem, row, column, l);
    }
    callbacks.begin_loop(0, subtile);
    const cutlass::Array<ElementD, kFragment> results = callbacks.visit(accumulators, 0, 0, subtile);
    callbacks.end_loop(0, subtile);
    for (int i = 0; i < kFragment; ++i) {
      if (offsets[i] >= 0) static_cast<ElementD*>(problem.d)[offsets[i]] = results[i];
    }
  }
  callbacks.end();
}

#ifdef __CUDACC__
template <class ElementD, class Tree>
__global__ void kernel(Problem problem, __grid_constant__ const typename Tree::Params params) {
  __shared__ typename Tree::SharedStorage storage;
  Tree tree(params, storage);
  tile<ElementD>(tree, problem, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, [] { return __syncthreads_or(1); });
}
#endif

}  // namespace visit

template <class Exported>
int run_tree(Problem const& problem, typename Exported::Tensors const& tensors) {
  using Tree = typename Exported::template Tree<visit::Tile>;
  using ElementD = typename Exported::ElementD;
  const auto shape = cute::make_shape(int(problem.m), int(problem.n), int(problem.k), int(problem.l));
  const auto params = Tree::to_underlying_arguments(shape, Exported::template arguments<visit::Tile>(tensors), nullptr);
  const dim3 tiles((problem.m + 63) / 64, (problem.n + 63) / 64, problem.l);
#ifdef __CUDACC__
  visit::kernel<ElementD, Tree><<<tiles, visit::kThreads>>>(problem, params);
#else
  typename Tree::SharedStorage storage;
  for (unsigned index = 0; index < tiles.x * tiles.y * tiles.z; ++index) {
    // Every thread runs up to the barrier, and then every thread runs again, through it.
    for (const bool goes_on : {false, true}) {
      for (int thread = 0; thread < visit::kThreads; ++thread) {
        Tree tree(params, storage);
        visit::tile<ElementD>(tree, problem, index % tiles.x, index / tiles.x % tiles.y, index / tiles.x / tiles.y,
                              thread, [=] { return goes_on; });
      }
    }
  }
#endif
  return 0;
}
