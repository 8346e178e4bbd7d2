// Padding, and a stream's windows: each row is a copy of one of x's, or a constant. See ir/ops/pad.py and window.py.

#include "strip.cuh"

constexpr int kInput = 0, kEdges = 1, kOwnEdges = 2, kOutput = kTensors - 1;

struct Params : Strips {
  int input_rows, offset, shift;
  float value;
};

struct Edges {
  int first, end;

  Edges(const Params& p, int slot, int item, int length) : first(0), end(length) {
    if constexpr (kIsWindow) first = load_column_value(p, slot, item, 0), end = load_column_value(p, slot, item, 1);
  }

  bool holds(int row) const { return row >= first && row < end; }
};

extern "C" __global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Strip strip(p);
  wait_for_previous_kernel();
  const Edges edges(p, kEdges, strip.item, p.input_lengths[1 + strip.item]), own(p, kOwnEdges, strip.item, strip.length);
  const int last = edges.end - edges.first - 1;
#pragma unroll 2
  for (int row = strip.row; row < strip.end; row += p.down) {
    const int place = row + p.offset + (p.shift > 0) * edges.first;
    int source = place - edges.first;
    if (kPadding == Padding::kReflect) source = last - abs(last - abs(source));
    if (kPadding == Padding::kCircular) source = (source % max(last + 1, 1) + last + 1) % max(last + 1, 1);
    source = min(max(source, 0), last) + (p.shift >= 0) * edges.first;

    const bool is_constant = kPadding == Padding::kZeros && !edges.holds(place);
    InputReader samples;
    samples.load(p, kInput, {strip.item, min(max(source, 0), p.input_rows - 1), strip.column, strip.width});
    Octet results = {};
#pragma unroll
    for (int e = 0; e < kWidth; ++e) results[e] = !own.holds(row) ? 0.0f : is_constant ? p.value : samples[e];
    Writer::store(p, kOutput, strip.to_write(row), results);
  }
}
