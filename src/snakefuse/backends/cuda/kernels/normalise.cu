// Layer norm and RMS norm. A row stays in registers. See ir/ops/normalise.py.

#include "row.cuh"

constexpr int kInput = 0, kGain = 1, kBias = 2, kOutput = 3;

// Called by the whole block.
inline float sum_over_row(float value) {
#pragma unroll
  for (int distance = 1; distance < min(kLanes, 32); distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  if constexpr (kLanes > 32) {
    __shared__ float of_warps[kThreads / 32];
    if (kIsCentred) __syncthreads();  // it is called twice
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kLanes / 32; ++warp) value += of_warps[threadIdx.x / kLanes * (kLanes / 32) + warp];
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) normalise(const __grid_constant__ Rows p) {
  allow_next_kernel();
  const Row row(p);
  wait_for_previous_kernel();
  InputReader samples[kOctets];
  GainReader gains[kOctets];
  BiasReader biases[kOctets];
#pragma unroll
  for (int o = 0; o < kOctets; ++o) {
    const Site at = row.site(p, o, row.is_live);
    samples[o].load(p, kInput, at), gains[o].load(p, kGain, at), biases[o].load(p, kBias, at);
  }

  float mean = 0.0f, squares = 0.0f;
  if constexpr (kIsCentred) {
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) mean += samples[i / 8][i % 8];
    mean = divide(sum_over_row(mean), p.columns);
  }
#pragma unroll
  for (int i = 0; i < 8 * kOctets; ++i)
    squares += i % 8 < row.site(p, i / 8, true).width ? square(samples[i / 8][i % 8] - mean) : 0.0f;
  const float scale = rsqrtf(divide(sum_over_row(squares), p.columns) + p.eps);

#pragma unroll
  for (int o = 0; o < kOctets; ++o) {
    Octet results;
#pragma unroll
    for (int e = 0; e < 8; ++e)
      results[e] = row.is_live ? (samples[o][e] - mean) * scale * gains[o][e] + biases[o][e] : 0.0f;
    Writer::store(p, kOutput, row.site(p, o, row.exists), results);
  }
}
