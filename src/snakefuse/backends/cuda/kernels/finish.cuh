// Runs a program over a strip, on whatever a kernel computes for its rows.
#pragma once

#include "strip.cuh"

// `compute(row, inputs)` gives the program's inputs for kRows rows, each `spacing` after the last.
template <class Compute>
void finish(const Strips& p, const Strip& strip, int spacing, Compute compute) {
  __shared__ float hoisted[Program::kColumnValues + 1][kStripColumns];
  float column_values[8][Program::kColumnValues + 1];
  if (static_cast<int>(threadIdx.x) < 8 * p.across) {
    Program::hoist(p, strip.item, min(strip.first_column + static_cast<int>(threadIdx.x), p.columns - 1), *column_values);
#pragma unroll
    for (int v = 0; v < Program::kColumnValues; ++v) hoisted[v][threadIdx.x] = column_values[0][v];
  }
  __syncthreads();
#pragma unroll
  for (int e = 0; e < kWidth; ++e)
#pragma unroll
    for (int v = 0; v < Program::kColumnValues; ++v) column_values[e][v] = hoisted[v][8 * strip.lane + e];

  Octet totals[Program::kOutputs] = {};
  const int top = strip.number * p.strip_rows;
#pragma unroll 1
  for (int turn = strip.row - top; strip.row < strip.end; turn += p.down) {
    const int row = top + (kRows > 1 ? turn / spacing * spacing * (kRows - 1) : 0) + turn;
    if (row >= strip.end) break;
    Program::Operands operands[kRows];
    Octet inputs[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) operands[r].load(p, strip.to_read(row + r * spacing));
    compute(row, inputs);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Site at = strip.to_write(row + r * spacing);
      if (r > 0 && at.width == 0) break;
      Octet results[Program::kOutputs] = {};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        float result[Program::kOutputs];
        Program::apply(p, inputs[r][e], column_values[e], operands[r], e, result);
#pragma unroll
        for (int output = 0; output < Program::kOutputs; ++output)
          results[output][e] = at.row < strip.length ? result[output] : 0.0f;
      }
      Program::write(p, at, {}, results, totals);
    }
  }

#pragma unroll
  for (int output = 0; output < Program::kOutputs; ++output) {
    if (!(kSums >> output & 1)) continue;
    double own[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) own[e] = totals[output][e];
    write_share(p, strip, __popc(kSums & ((1 << output) - 1)), own);
  }
}
