// The running sum of a frequency, in fixed point. See ir/ops/phase.py.
//
// A block takes a segment of one channel. If there are several, a first launch leaves each one's total.

#include "programs.cuh"  // generated

constexpr int kThreads = 256, kRun = 4;
constexpr int kInput = 0, kInitial = 1, kOutput = 1 + kHasState, kFinal = kOutput + 1, kTotals = kTensors - 1;
constexpr int kLowBits = kSumBits - kResultBits;

struct Params : Tensors {
  int channels, segments, segment_rows;
};

// The fraction of a turn lies in a word's high bits, where whole turns overflow. Its lowest bit is set after a NaN.
inline u64 joined(u64 a, u64 b) { return ((a & ~1ull) + (b & ~1ull)) | ((a | b) & 1); }

inline u64 turns_of(float frequency) {
  const float fraction = frequency - truncf(frequency);
  return fraction != fraction ? 1 : static_cast<u64>(static_cast<i64>(fraction * (1ll << kSumBits))) << (64 - kSumBits);
}

// Called by the whole block. Returns what the threads before this one have, and adds what all have to `total`.
inline u64 scan(u64 own, u64& total) {
  __shared__ u64 of_warps[kThreads / 32];
  u64 before = 0;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 other = __shfl_xor_sync(kAllLanes, own, distance);
    before = lane_index() & distance ? joined(before, other) : before, own = joined(own, other);
  }
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
#pragma unroll
  for (u32 warp = 0; warp < kThreads / 32; ++warp) {
    before = warp == threadIdx.x / 32 ? joined(before, total) : before;
    total = joined(total, of_warps[warp]);
  }
  return before;
}

extern "C" __global__ void __launch_bounds__(kThreads) phase(const __grid_constant__ Params p) {
  allow_next_kernel();
  const int channel = blockIdx.x % p.channels, line = blockIdx.x / p.channels;
  const int segment = line % p.segments, item = line / p.segments;
  const int length = p.lengths[1 + item], end = min((segment + 1) * p.segment_rows, p.lengths[0]);
  u64* const totals = reinterpret_cast<u64*>(p.data[kTotals]) + (item * p.channels + channel) * p.segments;
  wait_for_previous_kernel();

  u64 total = 0;
  if constexpr (kHasState && !kOnlyTotals) {
    const float* state = Site{item}.in<float>(p, kInitial) + channel;
    const u64 sum = (static_cast<u64>(state[0]) << kLowBits) + static_cast<u64>(state[p.channels]);
    total = sum << (64 - kSumBits) | (state[2 * p.channels] > 0);
  }
  if (!kOnlyTotals && segment > 0) scan(static_cast<int>(threadIdx.x) < segment ? totals[threadIdx.x] : 0, total);

#pragma unroll 1
  for (int top = segment * p.segment_rows; top < end; top += kThreads * kRun) {
    const int first = top + kRun * threadIdx.x;
    u64 sums[kRun];
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      const float frequency = first + r < length ? Site{item, first + r}.in<float>(p, kInput)[channel] : 0.0f;
      sums[r] = joined(r ? sums[r - 1] : 0, turns_of(frequency));
    }
    const u64 before = scan(sums[kRun - 1], total);
#pragma unroll
    for (int r = 0; r < kRun && !kOnlyTotals; ++r) {
      const u64 sum = joined(before, sums[r]);
      const float turns = sum & 1 ? not_a_number() : static_cast<float>(sum >> (64 - kResultBits)) / (1 << kResultBits);
      if (first + r < end)
        Site{item, first + r}.in<Result>(p, kOutput)[channel] = from_float<Result>(first + r < length ? turns : 0.0f);
    }
  }

  if (threadIdx.x > 0) return;
  if constexpr (kOnlyTotals) {
    totals[segment] = total;
  } else if constexpr (kHasState) {
    if (segment < p.segments - 1) return;
    float* state = Site{item}.in<float>(p, kFinal) + channel;
    state[0] = total >> (64 - kResultBits), state[2 * p.channels] = total & 1;
    state[p.channels] = total >> (64 - kSumBits) & ((1 << kLowBits) - 1);
  }
}
