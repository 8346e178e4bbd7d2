// Bias and Snake in the epilogue of a CUTLASS SM90 kernel, run as a GEMM and as a convolution of seven taps.
// Each result is checked against float64, and a mismatch makes the exit status 1. It needs a Hopper GPU.
//
//   pip install nvidia-cutlass
//   cutlass=$(python -c "import cutlass_library; print(cutlass_library.source_path)")/include
//   snakefuse=$(python -c "import snakefuse; print(snakefuse.get_include())")
//   options="-std=c++17 -O2 -DNDEBUG --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a"
//   nvcc $options -I"$cutlass" -I"$snakefuse" examples/cutlass_snake.cu -o cutlass_snake && ./cutlass_snake

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <snakefuse/snake.hpp>

namespace example {

namespace fusion = cutlass::epilogue::fusion;
using Half = cutlass::half_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using TileShape = cute::Shape<cute::_128, cute::_64, cute::_64>;
using ClusterShape = cute::Shape<cute::_1, cute::_1, cute::_1>;
constexpr int kAlignment = 8;  // TMA's 16 bytes
constexpr auto kRound = cutlass::FloatRoundStyle::round_to_nearest;

// D = snake(A B + bias, alpha), with one bias and one alpha for each column.
using PerColumn = fusion::Sm90RowBroadcast<0, TileShape, float>;
using Biased =
    fusion::Sm90EVT<fusion::Sm90Compute<cutlass::plus, float, float, kRound>, fusion::Sm90AccFetch, PerColumn>;
using Tree = fusion::Sm90EVT<fusion::Sm90Compute<snakefuse::SnakeOp, Half, float, kRound>, Biased, PerColumn>;

// A tree's arguments list its children's first, and then its own.
Tree::Arguments tree_arguments(float const* bias, float const* alpha) { return {{{}, {bias}, {}}, {alpha}, {}}; }

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    void, RowMajor, kAlignment,  // no C
    Half, RowMajor, kAlignment, cutlass::epilogue::TmaWarpSpecializedCooperative, Tree>::CollectiveOp;

using MainLoop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Half, RowMajor, kAlignment, Half, ColumnMajor, kAlignment,
    float, TileShape, ClusterShape,
    cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(sizeof(Epilogue::SharedStorage))>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop, Epilogue>>;

[[noreturn]] void stop(char const* why) {
  std::fprintf(stderr, "cannot run: %s\n", why);
  std::exit(2);
}

void require(cudaError_t status) {
  if (status != cudaSuccess) stop(cudaGetErrorString(status));
}

void require(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess) stop(cutlassGetStatusString(status));
}

template <class T>
struct OnDevice {
  explicit OnDevice(std::vector<T> const& values) {
    require(cudaMalloc(&data, values.size() * sizeof(T)));
    require(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  }
  OnDevice(OnDevice const&) = delete;
  ~OnDevice() { cudaFree(data); }

  T* data = nullptr;
};

// A convolution with "same" padding, channels last. With one tap it is a GEMM of `length` x `outputs` x `inputs`.
struct Layer {
  int length, inputs, outputs, taps;
  std::vector<Half> x;       // (length, inputs)
  std::vector<Half> weight;  // (outputs, taps, inputs)
  std::vector<float> bias, alpha;
};

template <class T>
std::vector<T> random_values(int count, float deviation) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal(0.0f, deviation);
  std::vector<T> values(count);
  for (T& value : values) value = T(normal(generator));
  return values;
}

Layer random_layer(int length, int inputs, int outputs, int taps) {
  Layer layer{length, inputs, outputs, taps,
              random_values<Half>(length * inputs, 1.0f),
              random_values<Half>(outputs * taps * inputs, 1.0f / std::sqrt(float(taps * inputs))),
              random_values<float>(outputs, 1.0f),
              random_values<float>(outputs, 2.0f)};
  layer.alpha[0] = 0.0f;
  layer.alpha[1] = 1e-6f;
  layer.alpha[2] = -37.0f;
  return layer;
}

// The window of output t is rows t to t + taps - 1 of the padded input, which lie side by side. So the convolution is a
// GEMM whose A has rows that overlap: each is taps * inputs long, and starts `inputs` after the last.
std::vector<Half> run(Layer const& layer) {
  const int m = layer.length, n = layer.outputs, k = layer.taps * layer.inputs;
  std::vector<Half> padded((m + layer.taps - 1) * layer.inputs, Half(0)), result(m * n, Half(NAN));
  std::copy(layer.x.begin(), layer.x.end(), padded.begin() + layer.taps / 2 * layer.inputs);
  const OnDevice<Half> a(padded), b(layer.weight), d(result);
  const OnDevice<float> bias(layer.bias), alpha(layer.alpha);

  const auto apart = [](int64_t row_stride) { return cute::make_stride(row_stride, cute::_1{}, int64_t{0}); };
  Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                            {m, n, k, 1},
                            {a.data, apart(layer.inputs), b.data, apart(k)},
                            {tree_arguments(bias.data, alpha.data), nullptr, apart(n), d.data, apart(n)}};
  arguments.hw_info.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count();

  require(Gemm::can_implement(arguments));
  require(Gemm{}.run(arguments));
  require(cudaMemcpy(result.data(), d.data, result.size() * sizeof(Half), cudaMemcpyDeviceToHost));
  return result;
}

double exact(Layer const& layer, int time, int output) {
  double y = layer.bias[output];
  for (int tap = 0; tap < layer.taps; ++tap) {
    const int source = time + tap - layer.taps / 2;
    if (source < 0 || source >= layer.length) continue;
    for (int input = 0; input < layer.inputs; ++input) {
      y += double(layer.x[source * layer.inputs + input]) *
           double(layer.weight[(output * layer.taps + tap) * layer.inputs + input]);
    }
  }
  const double alpha = layer.alpha[output], sine = std::sin(alpha * y);
  return y + sine * sine / (alpha + 1e-9);
}

// Every sample may be off by its rounding to fp16, plus 1e-4 for the fp32 sum before it.
bool check(char const* name, Layer const& layer) {
  const std::vector<Half> result = run(layer);
  int wrong = 0;
  double largest = 0;
  for (int time = 0; time < layer.length; ++time) {
    for (int output = 0; output < layer.outputs; ++output) {
      const double wanted = exact(layer, time, output);
      const double error = std::abs(double(result[time * layer.outputs + output]) - wanted);
      wrong += !(error <= std::abs(wanted) * 0x1p-11 + 1e-4);  // NaN is wrong too
      largest = std::fmax(largest, error);
    }
  }
  std::printf("%s: %d of %zu samples wrong, largest error %.1e\n", name, wrong, result.size(), largest);
  return wrong == 0;
}

}  // namespace example

int main() {
  using namespace example;
  const bool gemm = check("gemm", random_layer(500, 256, 200, 1));
  const bool convolution = check("conv1d k=7", random_layer(1000, 96, 96, 7));
  return gemm && convolution ? 0 : 1;
}
