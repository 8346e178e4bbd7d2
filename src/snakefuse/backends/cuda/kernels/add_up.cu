// Adds up the shares that strips have left of sums over time, in an order that never changes.

#include "strip.cuh"

// A warp takes one column of one item. The shares are the last tensor, and the outputs come just before.
extern "C" __global__ void __launch_bounds__(kThreads) add_up(const __grid_constant__ Strips p) {
  allow_next_kernel();
  const int blocks = (p.columns + kThreads / 32 - 1) / (kThreads / 32), item = blockIdx.x / blocks;
  const int column = min(blockIdx.x % blocks * (kThreads / 32) + threadIdx.x / 32, p.columns - 1u);
  const int length = p.lengths[1 + item];
  wait_for_previous_kernel();

  double mean = 0;
#pragma unroll
  for (int output = 0; output < kOutputs; ++output) {
    if (!(kSums >> output & 1)) continue;
    const int place = __popc(kSums & ((1 << output) - 1)) * p.columns + column;
    double total = 0;
#pragma unroll 4
    for (int strip = lane_index(); strip * p.strip_rows < length; strip += 32)
      total += Site{item, strip}.in<double>(p, kTensors - 1)[place];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);

    if (kIsMoments && output == 0) mean = total / length;
    if (kIsMoments && output == 1) total = total < mean * mean * length ? 0.0 : total - mean * mean * length;
    const int slot = kTensors - 1 - kOutputs + output;
    if (lane_index() == 0) Site{item}.in<float>(p, slot)[column * p.strides[slot].column] = total;
  }
}
