// Runs an epilogue on the GPU, in a kernel from CUTLASS's builders.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "problem.hpp"

template <class Exported>
int run_tree(Problem const& problem, typename Exported::Tensors const& tensors) {
  using namespace cutlass;
  using Tile = cute::Shape<cute::_64, cute::_64, cute::_64>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using ElementD = typename Exported::ElementD;
  constexpr int kAlignmentD = 16 / sizeof(ElementD);

  // Ping-pong, since the example is cooperative.
  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      arch::Sm90, arch::OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, void,
      layout::RowMajor, kAlignmentD, ElementD, layout::RowMajor, kAlignmentD, epilogue::TmaWarpSpecialized,
      typename Exported::template Tree<Tile>>::CollectiveOp;
  using MainLoop = typename gemm::collective::CollectiveBuilder<
      arch::Sm90, arch::OpClassTensorOp, half_t, layout::RowMajor, 8, half_t, layout::ColumnMajor, 8, float, Tile,
      Cluster, gemm::collective::StageCount<3>, gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
  using Gemm = gemm::device::GemmUniversalAdapter<
      gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop, Epilogue>>;

  const auto [m, n, k, l, a, b, d] = problem;
  const auto dense = [](int64_t rows, int64_t width) { return cute::make_stride(width, cute::_1{}, rows * width); };
  typename Gemm::Arguments arguments{
      gemm::GemmUniversalMode::kGemm,
      {int(m), int(n), int(k), int(l)},
      {a, dense(m, k), b, dense(n, k)},
      {Exported::template arguments<Tile>(tensors), nullptr, dense(m, n), static_cast<ElementD*>(d), dense(m, n)}};
  arguments.hw_info.sm_count = 2;  // so that each block takes several tiles

  if (const Status status = Gemm::can_implement(arguments); status != Status::kSuccess) return -int(status);
  if (const Status status = Gemm{}.run(arguments); status != Status::kSuccess) return -int(status);
  return cudaDeviceSynchronize();
}
