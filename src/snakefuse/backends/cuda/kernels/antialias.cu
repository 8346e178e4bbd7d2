// The anti-aliased activation, with both filters on tensor cores. ir/ops/antialias.py has the formulas; here the
// ratio is 2 and the filters have 12 taps.
//
// A filter is a banded matrix. The other operand's rows are channels and its columns are time, so one product's result
// is laid out as the next one's operand, and the activation between them stays in registers. The taps and the activated
// signal are each the sum of two 16-bit numbers, so that only the result is rounded that coarsely.
//
// Four lanes, a quad, own eight channels over a run of samples. Each step reads 8 samples, activates 16 and writes 8,
// five behind those that it read.
//
// Two kinds of sample are computed directly instead: the three at each end of an item, which see the activated signal's
// padding, and those of a run that met a NaN or an infinity, which a matrix's zeros would spread too far.

#include "mma.cuh"
#include "programs.cuh"  // generated

constexpr int kThreads = 128, kTaps = 12, kDelay = 5, kEdge = 3;
constexpr int kInput = 0, kOutput = kTensors - 1;
constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;  // for __byte_perm

struct Params : Tensors {
  float up[kTaps], down[kTaps];  // `up` times the ratio
  u32 batch, channels, runs, edge_blocks;
};

using ColumnValues = float[Activation::kColumnValues + 1];

inline float activate(const Params& p, float value, const ColumnValues& column_values) {
  float result;
  Activation::apply(p, value, column_values, {}, 0, &result);
  return result;
}

inline void compute_directly(const Params& p, int item, int channel, int time, int length) {
  float samples[2 * kDelay + 1], activated[kTaps], result = 0.0f;
#pragma unroll
  for (int s = 0; s <= 2 * kDelay; ++s)
    samples[s] = to_float(Site{item, min(max(time + s - kDelay, 0), length - 1)}.in<Element>(p, kInput)[channel]);
  ColumnValues column_values;
  Activation::hoist(p, item, channel, column_values);
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    float upsampled = 0.0f;
#pragma unroll
    for (int tap = k % 2; tap < kTaps; tap += 2) upsampled += p.up[tap] * samples[kDelay + (k - tap) / 2];
    activated[k] = activate(p, upsampled, column_values);
  }

  // Repeat the activated signal's own ends
#pragma unroll
  for (int k = kDelay - 1; k >= 0; --k) activated[k] = 2 * time + k - kDelay < 0 ? activated[k + 1] : activated[k];
#pragma unroll
  for (int k = kDelay + 2; k < kTaps; ++k)
    activated[k] = 2 * time + k - kDelay >= 2 * length ? activated[k - 1] : activated[k];
#pragma unroll
  for (int k = 0; k < kTaps; ++k) result += p.down[k] * activated[k];
  Site{item, time}.in<Element>(p, kOutput)[channel] = from_float<Element>(result);
}

// One thread, one sample.
inline void compute_edge(const Params& p, u32 index) {
  const int place = index / p.channels % (2 * kEdge), item = index / p.channels / (2 * kEdge);
  if (item >= p.batch) return;
  const int length = p.lengths[1 + item], time = place < kEdge ? place : length - 2 * kEdge + place;
  if (time >= length || (place >= kEdge && time < kEdge)) return;
  wait_for_previous_kernel();
  compute_directly(p, item, index % p.channels, time, length);
}

// A lane's share of a 16 × 8 piece of a filter's matrix.
struct Band {
  u32 coarse[2], fine[2];

  // `tap_at(half, e)` is the tap for the lane's element e in that half of the rows. It may lie up to 20 outside.
  template <class TapAt>
  Band(const float (&taps)[kTaps], TapAt tap_at) {
    const float own = lane_index() < kTaps ? taps[lane_index()] : 0.0f;
    const u32 parts = round_pair<Element>(own, own - to_float(from_float<Element>(own)));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 first = __shfl_sync(kAllLanes, parts, tap_at(half, 0) & 31);
      const u32 second = __shfl_sync(kAllLanes, parts, tap_at(half, 1) & 31);
      coarse[half] = __byte_perm(first, second, kLowHalves), fine[half] = __byte_perm(first, second, kHighHalves);
    }
  }

  void multiply(const u32 (&signal)[4], float (&sums)[4]) const {
    mma<Element>(sums, signal, fine);
    mma<Element>(sums, signal, coarse);
  }

  void multiply(const u32 (&coarse_signal)[4], const u32 (&fine_signal)[4], float (&sums)[4]) const {
    mma<Element>(sums, fine_signal, coarse);
    multiply(coarse_signal, sums);
  }
};

// Of a step's 8 samples, lane q of a quad has q and q + 4, so that each of the quad's accesses takes adjacent rows.
struct Filters {
  Band up[2];    // from this step's samples and the last step's, to each half of the 16
  Band down[2];  // from those, to this step's results and the next step's
  const u32 minus_identity = round_pair<Element>(-(lane_index() % 4 * 2 == lane_index() / 4),
                                                 -(lane_index() % 4 * 2 + 1 == lane_index() / 4));

  explicit Filters(const Params& p)
      : up{upsampler(p, 0), upsampler(p, 8)}, down{downsampler(p, 0), downsampler(p, 8)} {}

 private:
  static Band upsampler(const Params& p, int first) {
    const int upsampled = first + lane_index() / 4;
    return Band(p.up, [=](int half, int e) { return upsampled - 2 * (8 * (half - 1) + lane_index() % 4 + 4 * e); });
  }

  static Band downsampler(const Params& p, int first) {
    const int result = first + lane_index() / 8 + lane_index() / 4 % 2 * 4 - kDelay;
    return Band(p.down, [=](int half, int e) { return 8 * half + lane_index() % 4 * 2 + e - 2 * result; });
  }
};

// Eight channels of one item. A row's stride fits 32 bits, so each address is one instruction.
template <int kSlot>
struct Line {
  char* const first;

  Line(const Params& p, int item, int column)
      : first(reinterpret_cast<char*>(Site{item}.in<Element>(p, kSlot) + column)) {}

  uint4& at(const Params& p, u32 time) const {
    return *reinterpret_cast<uint4*>(first + u64{time} * static_cast<u32>(2 * p.strides[kSlot].row));
  }
};

// A lane's two samples of a step, with the signal's ends repeated.
struct Samples {
  uint4 first, second;

  Samples(const Params& p, const Line<kInput>& input, int time, int length)
      : first(input.at(p, max(min(time, length - 1), 0))), second(input.at(p, max(min(time + 4, length - 1), 0))) {}

  // One word for each channel.
  void transpose(u32 (&words)[8]) const {
    const u32 pairs[4][2] = {{first.x, second.x}, {first.y, second.y}, {first.z, second.z}, {first.w, second.w}};
#pragma unroll
    for (int c = 0; c < 8; ++c)
      words[c] = __byte_perm(pairs[c / 2][0], pairs[c / 2][1], c % 2 ? kHighHalves : kLowHalves);
  }
};

inline void round_rows(const float (&values)[4], u32* rows) {
  rows[0] = round_pair<Element>(values[0], values[1]), rows[1] = round_pair<Element>(values[2], values[3]);
}

// One step of two channels. `sums` comes with the last step's share of the results, and leaves with this step's share
// of the next. What is not finite fills its whole row of a product, so one element of each row does for `witness`.
inline void step_pair(const Params& p, const Filters& filters, const ColumnValues* column_values,
                      const u32 (&window)[4], float (&sums)[4], u32& first, u32& second, float& witness) {
  u32 coarse[4], fine[4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float values[4] = {};
    filters.up[half].multiply(window, values);
    if (half == 0) witness += values[0] * values[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = activate(p, values[i], column_values[i / 2]);

    // Round, and then round what that lost. One product does the four conversions and subtractions.
    round_rows(values, &coarse[2 * half]);
    mma<Element>(values, coarse[2 * half], coarse[2 * half + 1], filters.minus_identity);
    round_rows(values, &fine[2 * half]);
  }
  filters.down[0].multiply(coarse, fine, sums);
  first = round_pair<Element>(sums[0], sums[2]), second = round_pair<Element>(sums[1], sums[3]);
  witness += sums[0] * sums[2];
  sums[0] = sums[1] = sums[2] = sums[3] = 0.0f;
  filters.down[1].multiply(coarse, fine, sums);
}

// The samples that a quad writes. The runs are as long as it takes for them all to cover the extent.
struct Run {
  int item, column, length, steps, begin, end;

  Run(const Params& p, u32 quad) {
    const u32 octets = p.channels / 8, line = quad / octets, extent = p.lengths[0];
    item = min(line / p.runs, p.batch - 1), column = quad % octets * 8, length = p.lengths[1 + item];
    steps = ((extent + p.runs - 1) / p.runs + kDelay + 7) / 8;
    begin = line % p.runs * (8 * steps - kDelay);
    end = line < p.batch * p.runs ? min(begin + 8 * steps - kDelay, static_cast<int>(extent)) : 0;
  }
};

inline void compute_run(const Params& p, const Run& run) {
  if (__all_sync(kAllLanes, run.begin >= run.end)) return;
  const Line<kInput> input(p, run.item, run.column);
  const Line<kOutput> output(p, run.item, run.column);
  const int start = run.begin + lane_index() % 4;
  const int inner_begin = max(run.begin, kEdge), inner_end = min(run.end, run.length - kEdge);
  wait_for_previous_kernel();

  // Start the loads, and set up while they are on their way
  const Samples before(p, input, start - 8, run.length);
  Samples next(p, input, start, run.length);
  ColumnValues column_values[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) Activation::hoist(p, run.item, run.column + c, column_values[c]);
  const Filters filters(p);
#pragma unroll 1
  for (int time = max(run.begin, run.length) + lane_index() % 4; time < run.end; time += 4) output.at(p, time) = {};

  u32 earlier[8], latest[8];
  before.transpose(earlier);
  float sums[4][4] = {}, witness = 0.0f;
#pragma unroll 1
  for (int time = start; time < start + 8 * run.steps; time += 8) {
    next.transpose(latest);
    next = Samples(p, input, time + 8, run.length);
    u32 results[2][4];
#pragma unroll
    for (int c = 0; c < 8; c += 2) {
      const u32 window[4] = {earlier[c], earlier[c + 1], latest[c], latest[c + 1]};
      step_pair(p, filters, &column_values[c], window, sums[c / 2], results[0][c / 2], results[1][c / 2], witness);
      earlier[c] = latest[c], earlier[c + 1] = latest[c + 1];
    }
#pragma unroll
    for (int e = 0; e < 2; ++e)
      if (const int row = time + 4 * e - kDelay; row >= inner_begin && row < inner_end)
        output.at(p, row) = {results[e][0], results[e][1], results[e][2], results[e][3]};
  }

  // Each lane writes over its own samples
  if (isfinite(witness)) return;
#pragma unroll 1
  for (int row = start - kDelay; row < inner_end; row += 4)
#pragma unroll 1
    for (int c = 0; c < 8 && row >= inner_begin; ++c) compute_directly(p, run.item, run.column + c, row, run.length);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    antialias(const __grid_constant__ Params p) {
  allow_next_kernel();
  if (blockIdx.x < p.edge_blocks) {
    compute_edge(p, blockIdx.x * kThreads + threadIdx.x);
  } else {
    compute_run(p, Run(p, ((blockIdx.x - p.edge_blocks) * kThreads + threadIdx.x) / 4));
  }
}
