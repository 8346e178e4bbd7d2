// A program by itself.

#include "finish.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor) pointwise(const __grid_constant__ Strips p) {
  allow_next_kernel();
  const Strip strip(p);
  wait_for_previous_kernel();
  finish(p, strip, p.down, [&](int row, Octet (&inputs)[kRows]) {
    InputReader samples[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) samples[r].load(p, 0, strip.to_read(row + r * p.down));
#pragma unroll
    for (int r = 0; r < kRows; ++r)
#pragma unroll
      for (int e = 0; e < kWidth; ++e) inputs[r][e] = samples[r][e];
  });
}
