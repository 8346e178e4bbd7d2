// Copies a batch of matrices so that their columns become adjacent. Reads and writes are both coalesced.

#include "programs.cuh"  // generated: Word, an integer of the element's size

struct Params {
  const Word* source;
  Word* target;
  i64 source_batch, source_row, source_column, target_batch, target_row;
  u32 rows, columns;
};

constexpr int kSide = 64, kThreads = 256, kStep = kThreads / kSide;

extern "C" __global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Params p) {
  __shared__ Word square[kSide][kSide + 2];  // padded against bank conflicts
  allow_next_kernel();
  const u32 squares_across = (p.columns + kSide - 1) / kSide, squares_down = (p.rows + kSide - 1) / kSide;
  const u32 column = blockIdx.x % squares_across * kSide, row = blockIdx.x / squares_across % squares_down * kSide;
  const i64 batch = blockIdx.x / squares_across / squares_down;
  const u32 fast = threadIdx.x % kSide, slow = threadIdx.x / kSide;
  wait_for_previous_kernel();

  const Word* source =
      p.source + batch * p.source_batch + (row + fast) * p.source_row + (column + slow) * p.source_column;
  Word words[kSide / kStep] = {};
#pragma unroll
  for (int i = 0; i < kSide; i += kStep)
    if (row + fast < p.rows && column + slow + i < p.columns) words[i / kStep] = source[i * p.source_column];
#pragma unroll
  for (int i = 0; i < kSide; i += kStep) square[fast][slow + i] = words[i / kStep];
  __syncthreads();

  Word* target = p.target + batch * p.target_batch + (row + slow) * p.target_row + column + fast;
#pragma unroll
  for (int i = 0; i < kSide; i += kStep)
    if (row + slow + i < p.rows && column + fast < p.columns) target[i * p.target_row] = square[slow + i][fast];
}
