// The first of a row's largest channels, where NaN counts as infinity. See ir/ops/argmax.py.

#include "row.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) argmax(const __grid_constant__ Rows p) {
  allow_next_kernel();
  const Row row(p);
  wait_for_previous_kernel();

  float best = -infinity();
  int place = 0;
  const auto consider = [&](float value, int column) {
    if (value > best || (value == best && column < place)) best = value, place = column;
  };
#pragma unroll 2
  for (int octet = 0; 8 * kLanes * octet < p.columns; ++octet) {
    const Site at = row.site(p, octet, row.is_live);
    InputReader samples;
    samples.load(p, 0, at);
#pragma unroll
    for (int e = 0; e < 8; ++e)
      if (e < at.width) consider(samples[e] != samples[e] ? infinity() : samples[e], at.column + e);
  }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float value = __shfl_xor_sync(kAllLanes, best, distance);
    consider(value, __shfl_xor_sync(kAllLanes, place, distance));
  }
  if (row.exists && threadIdx.x % kLanes == 0) *Site{row.item, row.row}.in<float>(p, 1) = place;
}
