// Takes a tile from the accumulators, through the epilogue, to its outputs.
#pragma once

#include "params.cuh"
#include "programs.cuh"  // generated

using Accumulators = float[kBlocks][kColumns / 2];

template <int kCount>
void pin(float (&accumulators)[kBlocks][kCount]) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
#pragma unroll
    for (int i = 0; i < kCount; ++i) pin(accumulators[block][i]);
}

// A thread holds kThreadRows rows, and an octet in each band of 32 columns. One step is one octet.
constexpr int kThreadRows = 2 * kBlocks, kSteps = kThreadRows * kColumns / 32;
constexpr int kHoistedColumns = (kColumns + 127) / 128 * 128;
constexpr int kEpilogueValueCount = Epilogue::kColumnValues * kHoistedColumns;
constexpr int kColumnValueCount = kEpilogueValueCount + kIsUnit * Prologue::kColumnValues * kHoistedColumns;

// Run by a warpgroup, one thread to a column. None sits out, since a branch here would cost the main loop its uniform
// registers.
template <class Program>
void hoist_column_values(const Params& p, const Tile& tile, float* shared) {
#pragma unroll 1
  for (int first = 0; first < kColumns; first += 128) {
    const int column = first + threadIdx.x % 128;
    float values[Program::kColumnValues + 1];
    Program::hoist(p, tile.batch, tile.group * p.columns + min(tile.column + column, p.columns - 1), values);
#pragma unroll
    for (int v = 0; v < Program::kColumnValues; ++v) shared[v * kHoistedColumns + column] = values[v];
  }
}

inline int column_in_tile(int step) { return step / kThreadRows * 32 + lane_index() % 4 * 8; }

template <int kCount>
void read_column_values(const float* hoisted, int step, float (&values)[8][kCount]) {
#pragma unroll
  for (int v = 0; v < kCount - 1; ++v)
#pragma unroll
    for (int e = 0; e < 8; e += 4) {
      const float4 four = *reinterpret_cast<const float4*>(hoisted + column_in_tile(step) + v * kHoistedColumns + e);
      values[e][v] = four.x, values[e + 1][v] = four.y, values[e + 2][v] = four.z, values[e + 3][v] = four.w;
    }
}

// wgmma leaves a thread with pairs of columns, eight apart. Packed weights have their columns permuted to make those
// adjacent; for others, four lanes exchange pairs here.
inline void transpose_pairs(Octet& octet) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = lane_index() & bit;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (e / 2 & bit) continue;
      float &lower = octet[e], &upper = octet[e + 2 * bit];
      const float received = __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
      lower = is_upper ? received : lower;
      upper = is_upper ? upper : received;
    }
  }
}

// Registers cannot be indexed, so every step is tested. Where the caller is unrolled, the tests fold away.
template <int kCount>
void take_octet(const float (&accumulators)[kBlocks][kCount], int step, Octet& octet) {
#pragma unroll
  for (int candidate = 0; candidate < kThreadRows * kCount / 16; ++candidate) {
    const int band = candidate / kThreadRows, row = candidate % kThreadRows;
#pragma unroll
    for (int e = 0; e < 8; ++e)
      if (candidate == 0 || candidate == step)
        octet[e] = accumulators[row / 2][16 * band + e / 2 * 4 + row % 2 * 2 + e % 2];
  }
  if constexpr (kWeights != Weights::kPacked) transpose_pairs(octet);
}

// One thread's share of a tile's epilogue.
class TileEpilogue {
 public:
  // Made before the main loop, so that the operands are on their way while it runs. `warp_row` is within the tile.
  TileEpilogue(const Params& p, const Tile& tile, int warp_row, int length)
      : p(p), tile(tile), warp_row(warp_row), length(length) {
#pragma unroll
    for (int step = 0; step < kAhead; ++step) ahead[step].load(p, site(step));
#pragma unroll 1
    for (int step = kAhead; step < kSteps; ++step) Epilogue::Operands::prefetch(p, site(step));
  }

  // `take(step, octet)` gives the sums. `member` is the warp's place in its team.
  template <class Take>
  void run(Take take, const float* hoisted, int member) {
    float column_values[8][Epilogue::kColumnValues + 1];
    Octet totals[Epilogue::kOutputs];
#pragma unroll(Epilogue::kIsUnrolled ? kSteps : 1)
    for (int step = 0; step < kSteps; ++step) {
      const bool is_first_row = step % kThreadRows == 0, is_last_row = step % kThreadRows == kThreadRows - 1;
      if (is_first_row || !Epilogue::kIsUnrolled) read_column_values(hoisted, step, column_values);

      Octet octet, results[Epilogue::kOutputs];
      take(step, octet);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        float result[Epilogue::kOutputs];
        Epilogue::apply(p, octet[e], column_values[e], ahead[step % kAhead], e, result);
#pragma unroll
        for (int output = 0; output < Epilogue::kOutputs; ++output) results[output][e] = result[output];
      }
      if (step + kAhead < kSteps) ahead[step % kAhead].load(p, site(step + kAhead));

      const int share = kSumsOverRows ? (tile.row / p.tile_rows * p.phases + tile.phase) * 4 * p.team_size + member
                                      : (tile.column + column_in_tile(step)) / 32;
      Epilogue::write(p, site(step), SumSite{share, columns_left(step), is_first_row, is_last_row}, results, totals);
    }
    if (kIsRagged && (tile.row + p.tile_rows) * p.phases > length) write_zeros_past_the_end();
  }

 private:
  // Operands are loaded this many steps before their use.
  static constexpr int kAhead = Epilogue::kAhead;

  void write_zeros_past_the_end() const {
    Octet zeros[Epilogue::kOutputs] = {};
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      Site at = site(step);
      at.width = at.row >= length && at.row < p.output_rows ? columns_left(step) : 0;
      Epilogue::write(p, at, {}, zeros, zeros);
    }
  }

  int columns_left(int step) const { return p.columns - tile.column - column_in_tile(step); }

  Site site(int step) const {
    const int held = step % kThreadRows;
    const int row = (tile.row + warp_row + lane_index() / 4 + held / 2 * 64 + held % 2 * 8) * p.phases + tile.phase;
    const int column = tile.group * p.columns + tile.column + column_in_tile(step);
    return {tile.batch, row, column, row < length ? columns_left(step) : 0};
  }

  const Params& p;
  const Tile& tile;
  const int warp_row, length;
  Epilogue::Operands ahead[kAhead];
};
