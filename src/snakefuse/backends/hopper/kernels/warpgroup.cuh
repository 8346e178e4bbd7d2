// What a warpgroup does around its multiplies, in either kernel.
#pragma once

#include "epilogue.cuh"
#include "sm90.cuh"

template <int kCount>
void pin(float (&accumulators)[kBlocks][kCount]) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
#pragma unroll
    for (int i = 0; i < kCount; ++i) pin(accumulators[block][i]);
}

// One thread to a column, of which so many exist. None sits out, since a branch here would cost the main loop its
// uniform registers.
template <class Program>
void hoist_column_values(const Tensors& p, int item, int first_column, int columns, float* shared) {
#pragma unroll 1
  for (int first = 0; first < kColumns; first += 128) {
    const int column = first + threadIdx.x % 128;
    float values[Program::kColumnValues + 1];
    Program::hoist(p, item, first_column + min(column, columns - 1), values);
#pragma unroll
    for (int v = 0; v < Program::kColumnValues; ++v) shared[v * kHoistedColumns + column] = values[v];
  }
}
