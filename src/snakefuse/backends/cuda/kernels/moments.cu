// Each strip's sum over time, and its sum of squares, in doubles. add_up.cu makes the moments of them.
//
// A thread sums its few rows in fp32, about the mean of the first of them, so a large mean costs no digits.

#include "strip.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2) moments(const __grid_constant__ Strips p) {
  allow_next_kernel();
  const Strip strip(p);
  wait_for_previous_kernel();

  Octet centre = {}, deviations = {}, squares = {};
  int count = 0;
#pragma unroll 1
  for (int row = strip.row; row < min(strip.end, strip.length); row += kRows * p.down) {
    InputReader samples[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) samples[r].load(p, 0, strip.to_read(row + r * p.down));
    if (count == 0) {
      const float share = 1.0f / min(kRows, (min(strip.end, strip.length) - 1 - row) / p.down + 1);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
#pragma unroll
        for (int e = 0; e < kWidth; ++e) centre[e] += samples[r][e] * share;  // a row that is not there reads as zero
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (strip.to_read(row + r * p.down).width == 0) break;
      ++count;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const float deviation = samples[r][e] - centre[e];
        deviations[e] += deviation, squares[e] += deviation * deviation;
      }
    }
  }

  double totals[2][8] = {};
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    const double middle = centre[e];
    totals[0][e] = count * middle + deviations[e];
    totals[1][e] = squares[e] + middle * (totals[0][e] + deviations[e]);
  }
  write_share(p, strip, 0, totals[0]);
  write_share(p, strip, 1, totals[1]);
}
