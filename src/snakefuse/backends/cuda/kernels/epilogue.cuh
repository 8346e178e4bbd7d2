// Takes a warp's part of a tile from the accumulators, through the epilogue, to its outputs.
//
// mma and wgmma leave a thread the same columns, so this serves both. Only the rows differ, which a Patch knows.
#pragma once

#include "programs.cuh"  // generated

using Accumulators = float[kBlocks][kColumns / 2];

// A thread holds kThreadRows rows, and an octet in each band of 32 columns. One step is one octet.
constexpr int kThreadRows = 2 * kBlocks, kSteps = kThreadRows * kColumns / 32;
constexpr int kEpilogueValueCount = Epilogue::kColumnValues * kHoistedColumns;

inline int column_in_part(int step) { return step / kThreadRows * 32 + lane_index() % 4 * 8; }

template <int kCount>
void read_column_values(const float* hoisted, int step, float (&values)[8][kCount]) {
#pragma unroll
  for (int v = 0; v < kCount - 1; ++v)
#pragma unroll
    for (int e = 0; e < 8; e += 4) {
      const float4 four = *reinterpret_cast<const float4*>(hoisted + column_in_part(step) + v * kHoistedColumns + e);
      values[e][v] = four.x, values[e + 1][v] = four.y, values[e + 2][v] = four.z, values[e + 3][v] = four.w;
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
}

// One thread's share of a tile's epilogue. Its Patch says where that lies:
//
//     site(step)                the octet, with no width if its row is past the item's end
//     site_past_the_end(step)   the octet, with a width only if so
//     passes_the_end()          whether any row of the tile is
//     columns_left(step)        from the octet's first
//     share(step)               of a sum: see access.cuh
template <class Patch>
class TileEpilogue {
 public:
  TileEpilogue(const Tensors& p, const Patch& patch) : p(p), patch(patch) {}

  // The first steps' operands. Where the registers hold them, this is best done before the main loop.
  void load_ahead() {
#pragma unroll
    for (int step = 0; step < kAhead; ++step) ahead[step].load(p, patch.site(step));
  }

  // Brings the others to L2.
  void prefetch(int first_step) const {
#pragma unroll 1
    for (int step = first_step; step < kSteps; ++step) Epilogue::Operands::prefetch(p, patch.site(step));
  }

  // `take(step, octet)` gives the sums.
  template <class Take>
  void run(Take take, const float* hoisted) {
    run(take, hoisted, [](int, const Octet*) {});
  }

  // `observe(step, results)` sees what is written.
  template <class Take, class Observe>
  void run(Take take, const float* hoisted, Observe observe) {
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
        Epilogue::apply(p, octet[e], column_values[e], ahead[step % kSlots], e, result);
#pragma unroll
        for (int output = 0; output < Epilogue::kOutputs; ++output) results[output][e] = result[output];
      }
      const int next = kAhead + step + (kGainsGround && step > 0 ? step - 1 : 0);
      if (next < kSteps) ahead[next % kSlots].load(p, patch.site(next));

      const SumSite sum{patch.share(step), patch.columns_left(step), is_first_row, is_last_row};
      Epilogue::write(p, patch.site(step), sum, results, totals);
      observe(step, results);
      if (kGainsGround && step > 0 && next + 1 < kSteps) ahead[(next + 1) % kSlots].load(p, patch.site(next + 1));
    }
    if (kIsRagged && patch.passes_the_end()) write_zeros_past_the_end();
  }

  void write_zeros_past_the_end() const {
    Octet zeros[Epilogue::kOutputs] = {};
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) Epilogue::write(p, patch.site_past_the_end(step), {}, zeros, zeros);
  }

 private:
  // Operands are loaded this many steps before their use. The loads may gain ground, in the registers of finished sums.
  static constexpr int kAhead = Epilogue::kAhead, kSlots = Epilogue::kGainsGround ? kSteps : kAhead;
  static constexpr bool kGainsGround = Epilogue::kGainsGround;

  const Tensors& p;
  const Patch patch;
  Epilogue::Operands ahead[kSlots];
};
