// A convolution to one or two channels, as a model's last is. Each input row is read once.
//
// Its taps pass for columns: a product gives each row's share of every output that it reaches, and the shares are then
// added along the diagonals.
//
// The weight is [column][tap][channel], with zeros up to whole eights and whole bands of 32. No later layer averages
// its rounding away, so it comes twice: rounded, and then what that lost.

#include "mma.cuh"
#include "programs.cuh"  // generated

constexpr int kThreads = 256, kInput = 0, kWeight = 1;

struct Params : Tensors {
  int channels, taps, dilation, left, row_tiles, is_reversed;
};

// A block reads a row for each thread, and writes that less the halo.
extern "C" __global__ void __launch_bounds__(kThreads, 2) narrow(const __grid_constant__ Params p) {
  allow_next_kernel();
  const u32 index = p.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int item = index / p.row_tiles, kept_rows = kThreads - (p.taps - 1) * p.dilation;
  const int top = index % p.row_tiles * kept_rows, end = min(top + kept_rows, p.lengths[0]);
  const int length = p.lengths[1 + item], input_length = p.input_lengths[1 + item];
  wait_for_previous_kernel();
  if (top >= end) return;

  // Multiply. A lane takes eight adjacent channels of both operands, in whatever order mma thinks them to be.
  const int first_row = threadIdx.x / 32 * 32 + lane_index() / 4;
  float sums[2][kEights][4] = {};
#pragma unroll 3
  for (int band = 0; band < p.channels; band += 32) {
    const int channel = band + lane_index() % 4 * 8;
    Aligned<Element> rows[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int time = top - p.left + first_row + 8 * r;
      const bool exists = static_cast<u32>(time) < static_cast<u32>(input_length) && channel < p.channels;
      rows[r].load(p, kInput, {item, time, channel, exists});
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const int eight = i % kEights;
      Aligned<Element> weights;
      weights.load(p, kWeight, {0, 8 * i + lane_index() / 4, channel, 8});
      const uint4& w = *weights.vectors;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 &upper = *rows[2 * half].vectors, &lower = *rows[2 * half + 1].vectors;
        mma<Element>(sums[half][eight], {upper.x, lower.x, upper.y, lower.y}, {w.x, w.y});
        mma<Element>(sums[half][eight], {upper.z, lower.z, upper.w, lower.w}, {w.z, w.w});
      }
    }
  }
  __shared__ float shares[8 * kEights][kThreads + 4];
#pragma unroll
  for (int r = 0; r < 4; ++r)
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i)
      shares[i / 2 * 8 + lane_index() % 4 * 2 + i % 2][first_row + 8 * r] = sums[r / 2][i / 2][r % 2 * 2 + i % 2];
  __syncthreads();

  // Add up, and finish
  const int row = top + threadIdx.x;
  if (row >= end) return;
  Program::Operands operands;
  operands.load(p, {item, row, 0, row < length ? kWidth : 0});
  Octet results[Program::kOutputs] = {};
#pragma unroll
  for (int column = 0; column < kWidth; ++column) {
    float sum = 0.0f, column_values[Program::kColumnValues + 1], result[Program::kOutputs];
    for (int tap = 0; tap < p.taps; ++tap) sum += shares[column * p.taps + tap][threadIdx.x + tap * p.dilation];
    Program::hoist(p, item, column, column_values);
    Program::apply(p, sum, column_values, operands, column, result);
#pragma unroll
    for (int output = 0; output < Program::kOutputs; ++output)
      results[output][column] = row < length ? result[output] : 0.0f;
  }
  Program::write(p, {item, row, 0, kWidth}, {}, results, results);
}
