// A convolution that is too thin for tensor cores, as a depthwise one is. Each thread sums for its own octets.
//
// The weight is fp32, as [channel in the group][tap][column].

#include "finish.cuh"

constexpr int kInput = 0, kWeight = 1;

struct Params : Strips {
  int input_rows, channels, group_columns, taps, stride, left, dilation;
};

// Each column's sample from one channel of its group.
struct Samples {
  InputReader whole;
  Element each[8];

  void load(const Params& p, const Site& at, int channel) {
    if constexpr (kIsDepthwise) return whole.load(p, kInput, at);
    const Element* row = at.in<Element>(p, kInput) + channel;
#pragma unroll
    for (int e = 0; e < (kIsGrouped ? kWidth : 1); ++e)
      each[e] = e < at.width ? row[kIsGrouped ? (at.column + e) / p.group_columns * p.channels : 0] : Element{};
  }

  float operator[](int e) const { return kIsDepthwise ? whole[e] : to_float(each[kIsGrouped ? e : 0]); }
};

// `source_of(row)` is the input's row that this tap meets.
template <class Source>
void add_tap(const Params& p, const Strip& strip, int row, int tap, Source source_of, Octet (&sums)[kRows]) {
#pragma unroll(kIsDepthwise ? 1 : kWidth == 1 ? 16 : 4)
  for (int channel = 0; channel < (kIsDepthwise ? 1 : p.channels); ++channel) {
    WeightReader weights;
    weights.load(Site{0, channel * p.taps + tap}.in<float>(p, kWeight) + strip.column, strip.width);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Site at = strip.to_read(row + r * p.down);
      at.row = source_of(at.row);
      at.width = static_cast<u32>(at.row) < static_cast<u32>(p.input_rows) ? at.width : 0;
      Samples samples;
      samples.load(p, at, channel);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sums[r][e] += samples[e] * weights[e];
    }
  }
}

// A sliding filter's weights for the strip's columns. In registers they would leave no room for its samples.
__shared__ float4 sliding_weights[kSlidingTaps + 1][2][kStripColumns / 8];

inline void stage_sliding_weights(const Params& p, const Strip& strip) {
  const int own = threadIdx.x, column = min(strip.first_column + own, p.columns - 1);
#pragma unroll
  for (int tap = 0; tap < kSlidingTaps; ++tap)
    (&sliding_weights[tap][own / 4 % 2][own / 8].x)[own % 4] = Site{0, tap}.in<float>(p, kWeight)[column];
}

// A depthwise convolution of a few taps. A thread's rows lie a dilation apart, so they share their samples.
inline void slide(const Params& p, const Strip& strip, int row, Octet (&sums)[kRows]) {
  constexpr int kSamples = kRows + kSlidingTaps - (kSlidingTaps > 0);
  InputReader samples[kSamples];
#pragma unroll
  for (int s = 0; s < kSamples; ++s) {
    const int source = row + s * p.dilation - p.left;
    const bool exists = static_cast<u32>(source) < static_cast<u32>(p.input_rows);
    samples[s].load(p, kInput, {strip.item, source, strip.column, exists ? strip.width : 0});
  }
#pragma unroll
  for (int tap = 0; tap < kSlidingTaps; ++tap) {
    const float4 low = sliding_weights[tap][0][strip.lane], high = sliding_weights[tap][1][strip.lane];
    const float weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int r = 0; r < kRows; ++r)
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sums[r][e] += samples[tap + r][e] * weights[e];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor) direct(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Strip strip(p);
  wait_for_previous_kernel();
  stage_sliding_weights(p, strip);  // `finish` begins with a barrier
  finish(p, strip, kSlidingTaps ? p.dilation : p.down, [&](int row, Octet (&sums)[kRows]) {
    if constexpr (kSlidingTaps > 0) {
      slide(p, strip, row, sums);
    } else if constexpr (kIsTransposed) {
      // A row meets only some taps, so a thread takes one row at a time
      const int place = row + p.left, step = p.dilation == 1 ? p.stride : 1;
#pragma unroll 1
      for (int tap = p.dilation == 1 ? place % p.stride : 0; tap < p.taps; tap += step) {
        const int reach = place - tap * p.dilation, source = reach / p.stride;
        if (reach >= 0 && source * p.stride == reach) add_tap(p, strip, row, tap, [=](int) { return source; }, sums);
      }
    } else {
#pragma unroll 4
      for (int tap = 0; tap < p.taps; ++tap)
        add_tap(p, strip, row, tap, [&](int at) { return at * p.stride + tap * p.dilation - p.left; }, sums);
    }
  });
}
