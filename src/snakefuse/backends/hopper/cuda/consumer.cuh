// The warpgroups that multiply.
//
// A team of kTeamSize warpgroups shares a tile, each taking kBlocks blocks of 64 rows. With two teams, they take
// turns on the tensor cores, so that one's epilogue hides under the other's main loop.
#pragma once

#include "epilogue.cuh"
#include "ring.cuh"

// Named barriers; 0 is __syncthreads.
constexpr int kTurnBarrier = 1, kWarpgroupBarrier = kTurnBarrier + kTeams;

// The 16 channels from `channel` on, in the weight stage that starts at `start` * 16.
inline u64 weight_descriptor(u32 start, int channel) {
  if constexpr (kWeights == Weights::kByChannel) {
    constexpr int kBoxRowBytes = 2 * kWeightBox;
    return matrix_descriptor<kBoxRowBytes, kChunk * kBoxRowBytes>(start + channel * kBoxRowBytes / 16);
  } else {
    return matrix_descriptor<kRowBytes>(start + channel / 8);
  }
}

inline void pin(Accumulators& accumulators) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) pin(accumulators[block][i]);
}

// The stages that multiplies still in flight are reading.
struct HeldStages {
  u32 input = 0, weight = 0;

  void release() {
    if (lane_index() == 0 && weight) mbarrier_arrive(weight);
    if (lane_index() == 0 && input) mbarrier_arrive(input);
    input = weight = 0;
  }
};

// Issues all of a tile's multiplies, and returns with the last tap's in flight.
inline HeldStages multiply(const Params& p, const Tile& tile, int first_row, Ring& inputs, Ring& weights,
                           Accumulators& accumulators) {
  HeldStages held;
  tile.for_each_stage(p, [&](const TapRun& run, int) {
    u32 rows = (inputs.data() + first_row * kRowBytes) / 16;
    inputs.wait_until_full();
#pragma unroll 1
    for (int tap = 0; tap < run.count; ++tap) {
      const u32 columns = weights.data() / 16;
      weights.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int channel = 0; channel < kChunk; channel += 16)
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          wgmma(accumulators[block], matrix_descriptor<kRowBytes>(rows + block * 64 * kRowBytes / 16 + channel / 8),
                weight_descriptor(columns, channel));
      wgmma_commit();

      // With this tap queued behind it, wait for the one before and hand back what that read
      wgmma_wait<1>();
      held.release();
      held.weight = weights.empty_barrier();
      weights.advance();
      rows += p.row_step * (kRowBytes / 16);
    }
    held.input = inputs.empty_barrier();
    inputs.advance();
  });
  return held;
}

// Steps over the stages of the other team's tile.
inline void skip_tile(const Params& p, const Tile& tile, Ring& inputs, Ring& weights) {
  int runs = 0, taps = 0;
#pragma unroll 1
  for (int r = 0; r < p.runs_per_phase; ++r) {
    const int count = p.runs[tile.phase * p.runs_per_phase + r].count;
    runs += count > 0, taps += count;
  }
  inputs.skip(runs * p.chunks);
  weights.skip(taps * p.chunks);
}

inline void consume(const Params& p, Ring& inputs, Ring& weights, char* shared, int warp) {
  constexpr int kBothTeams = 2 * 128 * kTeamSize;
  const int warpgroup = warp / 4, team = warpgroup / kTeamSize, first_row = warpgroup % kTeamSize * 64 * kBlocks;
  float* column_values = reinterpret_cast<float*>(shared + p.column_values_offset) + warpgroup * kColumnValueCount;

  u32 index = blockIdx.x;
  int turn = 0;
  for_each_tile(p, [&](const Tile& tile) {
    const bool is_first = index == blockIdx.x;
    index += gridDim.x;
    if (kTeams == 2 && (turn ^= 1) == team) return skip_tile(p, tile, inputs, weights);

    // Work out what depends only on the column while the first stages are on their way
    if constexpr (Epilogue::kColumnValues > 0) {
      barrier_sync(kWarpgroupBarrier + warpgroup, 128);
      hoist_column_values(p, tile, column_values);
    }

    Accumulators accumulators = {};
    pin(accumulators);
    if (kTeams == 2 && !is_first) barrier_sync(kTurnBarrier + team, kBothTeams);
    HeldStages held = multiply(p, tile, first_row, inputs, weights, accumulators);
    if (kTeams == 2 && index < p.tiles) barrier_arrive(kTurnBarrier + (team ^ 1), kBothTeams);
    wgmma_wait<0>();
    pin(accumulators);
    held.release();

    if constexpr (Epilogue::kColumnValues > 0) barrier_sync(kWarpgroupBarrier + warpgroup, 128);
    run_epilogue(p, tile, first_row + warp % 4 * 16, warp % (4 * kTeamSize), accumulators, column_values);
  });
}
