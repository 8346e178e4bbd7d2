// See ledger.cuh.

#include "ledger.cuh"

// A row's padding may hold anything.
inline bool is_spoilt(const Segment& segment, int index, const uint4& vector) {
  const bool is_wide = segment.itemsize == 4;
  const int column = static_cast<u32>(segment.start + index) % static_cast<u32>(segment.pitch) * (is_wide ? 4 : 8);
  const int used = min(static_cast<int>(segment.channels) - column, is_wide ? 4 : 8);
  const u32 exponent = segment.exponent;
  bool found = false;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const u32 bits = is_wide ? word_of(vector, e % 4) : word_of(vector, e / 2) >> e % 2 * 16;
    found |= e < used && (bits & exponent) == exponent;
  }
  return found;
}

extern "C" __global__ void __launch_bounds__(kThreads) step_inspect(const __grid_constant__ Ledger p) {
  allow_next_kernel();
  const Share share(p);
  wait_for_previous_kernel();
  bool found = false;
  if (share.segment) {
    const uint4* newest = share.newest(p);
#pragma unroll
    for (int i = 0; i < kSegment; i += kThreads) {
      const int index = min(i + static_cast<int>(threadIdx.x), static_cast<int>(share.segment->count) - 1);
      found |= is_spoilt(*share.segment, index, newest[index]);
    }
  } else {
    share.for_each_sample(p, [&](u32, Audio sample) { found |= !isfinite(to_float(sample)); });
  }
  if (found) p.fact(kIsSpoilt, share.row) = 1;
}
