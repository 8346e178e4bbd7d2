// See ledger.cuh. A block takes a row. Later kernels read the lengths without waiting, so none may start early.

#include "ledger.cuh"

// Of a window, in its own rows.
struct Edges {
  i64 first, end;

  Edges(const Ledger& p, int row, int number, i64 quanta) {
    const EdgeRule rule = p.edge_rules[number];
    const i64 origin = rule.first_row + rule.rate * p.fact(kPosition, row);
    end = rule.extra_rows + rule.rate * quanta, first = min(max(-origin, 0ll), end);
    if (p.is_flush()) end = min(max(p.end_of(1 + number, p.fact(kFramesBefore, row)) - origin, first), end);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) step_place(const __grid_constant__ Ledger p) {
  __shared__ int most_quanta;
  const int row = blockIdx.x;
  if (threadIdx.x == 0) most_quanta = 0;
  __syncthreads();
  wait_for_previous_kernel();

  bool any_wrong = false;
  for (int other = threadIdx.x; other < p.rows; other += kThreads) {
    any_wrong |= p.fact(kIsWrong, other);
    if (row == 0) atomicMax(&most_quanta, static_cast<int>(p.samples[other]));
  }
  any_wrong = __syncthreads_or(any_wrong);
  const bool is_taken = p.index[row] != -1 && !(p.is_all_or_none ? any_wrong : p.fact(kIsWrong, row));
  const i64 slot = is_taken ? p.index[row] : p.spare, quanta = is_taken ? p.samples[row] : 0;
  if (threadIdx.x == 0) {
    p.fact(kIsTaken, row) = is_taken, p.fact(kSlot, row) = slot, p.fact(kSource, row) = p.start[row] ? p.spare + 1 : slot;
    p.fact(kFrames, row) = is_taken ? p.frames[row] : 0, p.fact(kQuanta, row) = quanta;
    if (row == 0) *p.any_wrong = any_wrong;
  }

  for (int number = threadIdx.x; number < p.length_count; number += kThreads) {
    const LengthRule rule = p.length_rules[number];
    i64 length = rule.offset + rule.slope * quanta;
    if (rule.edges >= 0) {
      const Edges edges(p, row, rule.edges, quanta);
      length = max(edges.end - edges.first, 1ll);  // a kernel that repeats its last row needs one
    }
    int* lengths = p.lengths + number * p.lengths_stride;
    lengths[1 + row] = max(length, 0ll);
    if (row == 0) lengths[0] = max(rule.offset + rule.slope * most_quanta, rule.edges >= 0 ? 1ll : 0ll);
  }
  for (int number = threadIdx.x; number < p.edge_count && p.edges; number += kThreads) {
    const Edges edges(p, row, number, quanta);
    float* entry = p.edges + row * p.edges_stride + 4 * number;
    entry[0] = edges.first, entry[1] = edges.end, entry[2] = 0, entry[3] = edges.end - edges.first;
  }
  for (int number = threadIdx.x; number < p.cursor_count && p.cursors; number += kThreads) {
    const CursorRule rule = p.cursor_rules[number];
    float* entry = p.cursors + row * p.cursors_stride + 4 * number;
    entry[0] = slot, entry[1] = rule.rate * p.fact(kClock, row) % rule.size, entry[2] = rule.size;
    entry[3] = ((rule.first_row + rule.rate * p.fact(kPosition, row)) % rule.block + rule.block) % rule.block;
  }
}
