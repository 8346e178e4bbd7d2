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

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor) direct(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Strip strip(p);
  wait_for_previous_kernel();
  finish(p, strip, [&](int row, Octet (&sums)[kRows]) {
    if constexpr (kIsTransposed) {
      // A row meets only some taps, so a thread takes one row at a time
      const int place = row + p.left, step = p.dilation == 1 ? p.stride : 1;
#pragma unroll 1
      for (int tap = p.dilation == 1 ? place % p.stride : 0; tap < p.taps; tap += step) {
        const int reach = place - tap * p.dilation, source = reach / p.stride;
        if (reach >= 0 && source * p.stride == reach) add_tap(p, strip, row, tap, [=](int) { return source; }, sums);
      }
    } else {
#pragma unroll(kTaps ? kTaps : 2)
      for (int tap = 0; tap < (kTaps ? kTaps : p.taps); ++tap)
        add_tap(p, strip, row, tap, [&](int at) { return at * p.stride + tap * p.dilation - p.left; }, sums);
    }
  });
}
