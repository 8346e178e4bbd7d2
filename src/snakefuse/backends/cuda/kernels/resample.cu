// The anti-aliased activation for any filters, dtype and channels: plain, for what antialias.cu does not take.
// ir/ops/antialias.py has the formulas. A thread computes a run of one channel's samples.

#include "programs.cuh"  // generated

constexpr int kThreads = 256, kRun = 8;
constexpr int kInput = 0, kUp = 1, kDown = 1 + kIsUpGiven, kOutput = kTensors - 1;

struct Params : Tensors {
  int batch, channels, runs;
  float up[kUpTaps], down[kDownTaps];  // the default filters
};

template <class T, bool kIsGiven>
float tap_of(const Params& p, int slot, const float* defaults, int tap) {
  if constexpr (kIsGiven) return to_float(*Site{0, tap}.in<T>(p, slot));
  return defaults[tap];
}

extern "C" __global__ void __launch_bounds__(kThreads) resample(const __grid_constant__ Params p) {
  __shared__ float up[kUpTaps], down[kDownTaps];
  allow_next_kernel();
  wait_for_previous_kernel();
  if (threadIdx.x < kUpTaps) up[threadIdx.x] = kRatio * tap_of<Up, kIsUpGiven>(p, kUp, p.up, threadIdx.x);
  if (threadIdx.x < kDownTaps) down[threadIdx.x] = tap_of<Down, kIsDownGiven>(p, kDown, p.down, threadIdx.x);
  __syncthreads();

  const u32 index = blockIdx.x * kThreads + threadIdx.x, line = index / p.channels;
  const int channel = index % p.channels, first = line % p.runs * kRun, item = line / p.runs;
  if (item >= p.batch || first >= p.lengths[0]) return;
  const int length = p.lengths[1 + item];
  float column_values[Activation::kColumnValues + 1], sums[kRun] = {};
  Activation::hoist(p, item, channel, column_values);

#pragma unroll 2
  for (int n = 0; n < kRatio * (kRun - 1) + kDownTaps && first < length; ++n) {
    const int upsampled = min(max(kRatio * first + n - (kDownTaps - 1) / 2, 0), kRatio * length - 1);
    const int place = upsampled + (kUpTaps - kRatio) / 2;
    float value = 0.0f, activated;
#pragma unroll
    for (int back = 0; back < kUpTaps / kRatio; ++back) {
      const Site at{item, min(max(place / kRatio - back, 0), length - 1)};
      value += up[place % kRatio + kRatio * back] * to_float(at.in<Element>(p, kInput)[channel]);
    }
    Activation::apply(p, value, column_values, {}, 0, &activated);
#pragma unroll
    for (int t = 0; t < kRun; ++t)
      if (static_cast<u32>(n - kRatio * t) < kDownTaps) sums[t] += down[n - kRatio * t] * activated;
  }
#pragma unroll
  for (int t = 0; t < kRun; ++t)
    if (first + t < p.lengths[0])
      Site{item, first + t}.in<Element>(p, kOutput)[channel] = from_float<Element>(first + t < length ? sums[t] : 0.0f);
}
