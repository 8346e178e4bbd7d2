// How the memory-bound kernels share out a ragged (item, row, column) tensor. strips.py writes the same layout.
//
// A block takes a strip of one item: some rows of up to 256 columns. A thread takes an octet of every few rows.
#pragma once

#include "programs.cuh"  // generated

constexpr int kThreads = 256, kStripColumns = 256;

struct Strips : Shares {
  int across, down, column_strips, row_strips;  // so many threads lie across a strip, and down it
};

struct Strip {
  int item, number;  // among the item's, down its rows
  int first_column, column, width;
  int row, end, length;  // this thread's first row, the strip's end within the extent, and the item's
  int lane;              // across

  explicit Strip(const Strips& p) {
    const u32 line = blockIdx.x / p.column_strips, down = threadIdx.x / p.across;
    item = line / p.row_strips, number = line - item * p.row_strips, lane = threadIdx.x - down * p.across;
    first_column = (blockIdx.x - line * p.column_strips) * 8 * p.across, column = first_column + 8 * lane;
    width = min(p.columns - column, kWidth);
    end = min((number + 1) * p.strip_rows, p.lengths[0]), length = p.lengths[1 + item];
    row = static_cast<int>(down) < p.down && width > 0 ? number * p.strip_rows + down : end;
  }

  // With a width where there is something to read, or to write.
  Site to_read(int at) const { return {item, at, column, at < min(end, length) ? width : 0}; }
  Site to_write(int at) const { return {item, at, column, at < end ? width : 0}; }
};

// Called by the whole block. Each column's total goes to its place among the shares that add_up.cu adds up.
inline void write_share(const Strips& p, const Strip& strip, int plane, const double (&own)[8]) {
  __shared__ double all[8][kThreads];
  __syncthreads();
#pragma unroll
  for (int e = 0; e < 8; ++e) all[e][threadIdx.x] = own[e];
  __syncthreads();
  const int lane = threadIdx.x % p.across, e = threadIdx.x / p.across, column = strip.first_column + 8 * lane + e;
  if (e >= 8 || column >= p.columns) return;
  double total = 0;
  for (int down = 0; down < p.down; ++down) total += all[e][down * p.across + lane];
  Site{strip.item, strip.number}.in<double>(p, kTensors - 1)[plane * p.columns + column] = total;
}
