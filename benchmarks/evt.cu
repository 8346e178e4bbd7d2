// snake(A B + bias, alpha) as one CUTLASS SM90 kernel. evt.py builds it once for each tiling, which it gives as macros.
// None of snakefuse is in it: the sine is the hardware's, with no reduction of the angle, which is the fastest there is.
// 1 / alpha is computed beforehand.

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace peer {

namespace fusion = cutlass::epilogue::fusion;
using Half = cutlass::half_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using TileShape = cute::Shape<cute::Int<TILE_ROWS>, cute::Int<TILE_COLUMNS>, cute::Int<TILE_DEPTH>>;
using ClusterShape = cute::Shape<cute::Int<CLUSTER_ROWS>, cute::Int<CLUSTER_COLUMNS>, cute::_1>;
constexpr int kAlignment = 8;  // TMA's 16 bytes

#if PINGPONG
using MainSchedule = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized;
#else
using MainSchedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
#endif

// A tile's rows come in 64s and its columns in 8s. Putting time along the columns lets the tiles fill a wave exactly.
#if SWAPPED
using OutputLayout = ColumnMajor;
using PerChannel = fusion::Sm90ColBroadcast<0, TileShape, float>;
#else
using OutputLayout = RowMajor;
using PerChannel = fusion::Sm90RowBroadcast<0, TileShape, float>;
#endif

template <class Values>
struct BiasAndSnake {
  CUTLASS_DEVICE Values operator()(Values const& sums, Values const& bias, Values const& alpha,
                                   Values const& inverse) const {
    Values results;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Values::kElements; ++i) {
      const float y = sums[i] + bias[i], sine = __sinf(alpha[i] * y);
      results[i] = y + sine * sine * inverse[i];
    }
    return results;
  }
};

using Tree = fusion::Sm90EVT<fusion::Sm90Compute<BiasAndSnake, Half, float, cutlass::FloatRoundStyle::round_to_nearest>,
                             fusion::Sm90AccFetch, PerChannel, PerChannel, PerChannel>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    void, OutputLayout, kAlignment,  // no C
    Half, OutputLayout, kAlignment, EpilogueSchedule, Tree>::CollectiveOp;

using MainLoop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Half, RowMajor, kAlignment, Half, ColumnMajor, kAlignment,
    float, TileShape, ClusterShape,
    cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(sizeof(Epilogue::SharedStorage))>,
    MainSchedule>::CollectiveOp;

using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop, Epilogue>>;

auto rows_apart(int64_t stride) { return cute::make_stride(stride, cute::_1{}, int64_t{0}); }
auto columns_apart(int64_t stride) { return cute::make_stride(cute::_1{}, stride, int64_t{0}); }

}  // namespace peer

// x is (length + taps - 1, channels), weight (columns, taps, channels) and y (length, columns). The rows of x that one
// output reads lie side by side, so they are one row of a matrix whose rows overlap. Returns null, or why it failed.
extern "C" __attribute__((visibility("default"))) char const* run(
    peer::Half const* x, peer::Half const* weight, float const* bias, float const* alpha, float const* inverse,
    peer::Half* y, int length, int channels, int columns, int taps, int multiprocessors, int dependent_launch,
    cudaStream_t stream) {
  using namespace peer;
  const int depth = taps * channels;
  const Tree::Arguments tree{{}, {bias}, {alpha}, {inverse}, {}};
#if SWAPPED
  Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                            {columns, length, depth, 1},
                            {weight, rows_apart(depth), x, rows_apart(channels)},
                            {tree, nullptr, columns_apart(columns), y, columns_apart(columns)}};
#else
  Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                            {length, columns, depth, 1},
                            {x, rows_apart(channels), weight, rows_apart(depth)},
                            {tree, nullptr, rows_apart(columns), y, rows_apart(columns)}};
#endif
  arguments.hw_info.sm_count = multiprocessors;

  cutlass::Status status = Gemm::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = Gemm{}.run(arguments, nullptr, stream, nullptr, dependent_launch);
  if (status == cutlass::Status::kSuccess) return nullptr;
  cudaGetLastError();  // torch shares this runtime, and would take the error for its own
  return cutlassGetStatusString(status);
}
