// Adds up the shares that strips have left of sums over time, in an order that never changes.

#include "programs.cuh"  // generated

// A block takes as many columns of one item as fill a sector, and its threads lie down the shares. It is large, or
// the first processors to fall free would take all the blocks.
constexpr int kThreads = 1024, kAcross = 4, kDown = kThreads / kAcross, kInFlight = 4;

// The shares are the last tensor, and the outputs come just before.
extern "C" __global__ void __launch_bounds__(kThreads) add_up(const __grid_constant__ Shares p) {
  allow_next_kernel();
  const int blocks = (p.columns + kAcross - 1) / kAcross, item = blockIdx.x / blocks;
  const int column = min(blockIdx.x % blocks * kAcross + threadIdx.x % kAcross, p.columns - 1u);
  const int length = p.lengths[1 + item];
  wait_for_previous_kernel();

  double totals[kOutputs] = {};
  const int span = p.strip_rows * p.phases, strips = (length + span - 1) / span * p.phases;
#pragma unroll 1
  for (int first = threadIdx.x / kAcross; first < strips; first += kInFlight * kDown) {
    double shares[kInFlight][kOutputs];
#pragma unroll
    for (int i = 0; i < kInFlight * kOutputs; ++i) {
      const int strip = first + i / kOutputs * kDown, output = i % kOutputs;
      const int place = __popc(kSums & ((1 << output) - 1)) * p.columns + column;
      const bool exists = strip < strips && kSums >> output & 1;
      shares[i / kOutputs][output] = exists ? Site{item, strip}.in<double>(p, kTensors - 1)[place] : 0.0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kOutputs; ++i) totals[i % kOutputs] += shares[i / kOutputs][i % kOutputs];
  }

  __shared__ double of_warps[kOutputs][kThreads / 32][kAcross];
#pragma unroll
  for (int output = 0; output < kOutputs; ++output) {
#pragma unroll
    for (int distance = kAcross; distance < 32; distance *= 2)
      totals[output] += __shfl_xor_sync(kAllLanes, totals[output], distance);
    if (lane_index() < kAcross) of_warps[output][threadIdx.x / 32][lane_index()] = totals[output];
  }
  __syncthreads();
  if (threadIdx.x >= kAcross) return;

  double mean = 0;
#pragma unroll
  for (int output = 0; output < kOutputs; ++output) {
    if (!(kSums >> output & 1)) continue;
    double total = 0;
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; ++warp) total += of_warps[output][warp][threadIdx.x];
    if (kIsMoments && output == 0) mean = total / length;
    if (kIsMoments && output == 1) total = total < mean * mean * length ? 0.0 : total - mean * mean * length;
    const int slot = kTensors - 1 - kOutputs + output;
    Site{item}.in<float>(p, slot)[column * p.strides[slot].column] = total;
  }
}
