// The second half of a residual unit: an activation and a convolution of one tap, on a tile that stays in registers.
//
// wgmma can take its rows from registers, laid out just as it leaves its sums. So a thread activates and rounds its
// own accumulators, and no thread needs another's. The tile spans every channel. Those are in pack.cu's order of
// columns, which the second weight's channels share.
#pragma once

#include "patch.cuh"
#include "ring.cuh"

class SecondProduct {
 public:
  SecondProduct(const Params& p, const Accumulators& first, const float* hoisted, const Ring& weight)
      : weight_(descriptor_start(weight.data())) {
    float column_values[8][Prologue::kColumnValues + 1];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int band = step / kThreadRows, row = step % kThreadRows;
      if (row == 0) read_column_values(hoisted, step, column_values);
      Octet octet, activated;
      take_octet(first, step, octet);
#pragma unroll
      for (int e = 0; e < 8; ++e) Prologue::apply(p, octet[e], column_values[e], {}, e, &activated[e]);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        u32& word = rows_[row / 2][2 * band + pair / 2][pair % 2 * 2 + row % 2];
        word = round_pair<Element>(activated[2 * pair], activated[2 * pair + 1]);
        pin(word);
      }
    }
    weight.wait_until_full();
  }

  // Steps come in order, from an unrolled loop.
  void take(int step, Octet& octet) {
    if (step % kSlabSteps == 0) multiply(step / kSlabSteps * kSlabColumns);
    take_octet(slab_, step % kSlabSteps, octet);
  }

 private:
  // The product comes a slab of columns at a time, so that it takes no more registers than the first.
  static constexpr int kSlabSteps = kThreadRows * kSlabColumns / 32;

  void multiply(int column) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
#pragma unroll
      for (int i = 0; i < kSlabColumns / 2; ++i) slab_[block][i] = 0.0f;
    pin(slab_);
    wgmma_fence();
#pragma unroll
    for (int channel = 0; channel < kColumns; channel += 16) {
      const int offset = channel / kChunk * kTapBytes + column * kRowBytes + channel % kChunk * 2;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        wgmma(slab_[block], rows_[block][channel / 16], matrix_descriptor<kRowBytes>(weight_ + offset / 16));
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(slab_);
  }

  const u32 weight_;
  u32 rows_[kBlocks][kColumns / 16][4];
  float slab_[kBlocks][kSlabColumns / 2];
};
