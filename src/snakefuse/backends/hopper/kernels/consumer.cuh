// The warpgroups that multiply.
//
// A team of `team_size` warpgroups shares a tile, each taking kBlocks blocks of 64 rows. With two teams, they take
// turns on the tensor cores, so that one's epilogue hides under the other's main loop. One team's
// warpgroups do the same for a tile's last stages.
#pragma once

#include "patch.cuh"
#include "ring.cuh"
#include "unit.cuh"

constexpr int kColumnValueCount = kEpilogueValueCount + kIsUnit * Prologue::kColumnValues * kHoistedColumns;

// Named barriers; 0 is __syncthreads.
constexpr int kTurnBarrier = 1, kWarpgroupBarrier = kTurnBarrier + 2;

// The 16 channels from `channel` on, in the weight stage that starts at `start` * 16.
inline u64 weight_descriptor(u32 start, int channel) {
  if constexpr (kWeights == Weights::kByChannel) {
    constexpr int kBoxRowBytes = 2 * kWeightBox;
    return matrix_descriptor<kBoxRowBytes, kChunk * kBoxRowBytes>(start + channel * kBoxRowBytes / 16);
  } else {
    return matrix_descriptor<kRowBytes>(start + channel / 8);
  }
}

// The stages that multiplies still in flight are reading.
struct HeldStages {
  u32 input = 0, weight = 0;

  void release() {
    mbarrier_arrive_if((lane_index() == 0) & (weight != 0), weight);
    mbarrier_arrive_if((lane_index() == 0) & (input != 0), input);
    input = weight = 0;
  }
};

inline void multiply_tap(u32 rows, u32 columns, Accumulators& accumulators) {
  wgmma_fence();
#pragma unroll
  for (int channel = 0; channel < kUsedChannels; channel += 16)
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      wgmma(accumulators[block], matrix_descriptor<kRowBytes>(rows + block * 64 * kRowBytes / 16 + channel / 8),
            weight_descriptor(columns, channel));
  wgmma_commit();
}

// Issues all of a tile's multiplies, and returns with the last of them in flight. `place` is within the team.
inline HeldStages multiply(const Params& p, const Tile& tile, int place, Ring& inputs, Ring& weights,
                           Accumulators& accumulators) {
  const int first_row = place * 64 * kBlocks;
  int together = place > 0 ? p.stages_together : -1;
  HeldStages held;
  tile.for_each_stage(p, [&](const TapRun& run, int) {
    const u32 tap_rows = p.row_step * (kRowBytes / 16);
    u32 rows = descriptor_start(inputs.data() + first_row * kRowBytes);
    int left = run.length;
#pragma unroll 1
    do {
      u32 columns = descriptor_start(weights.data());
      barrier_sync_if(together-- == 0, kTurnBarrier + place - 1, 2 * 128);
      wait_until_both_full(inputs, weights);
      multiply_tap(rows, columns, accumulators);

      // With this tap queued behind it, wait for the stage before and hand that back
      wgmma_wait<1>();
      held.release();
      held.weight = weights.empty_barrier();
      weights.advance();

#pragma unroll 1
      for (int tap = min(left, p.taps_per_stage); tap > 1; --tap)
        multiply_tap(rows += tap_rows, columns += kTapBytes / 16, accumulators);
      rows += tap_rows;
      left -= p.taps_per_stage;
    } while (!kStacksChunks && left > 0);
    held.input = inputs.empty_barrier();
    inputs.advance();
  });
  if (p.stages_together >= 0 && place + 1 < p.team_size) barrier_arrive(kTurnBarrier + place, 2 * 128);
  return held;
}

// Steps over the stages of the other team's tile.
inline void skip_tile(const Params& p, const Tile& tile, Ring& inputs, Ring& weights) {
#pragma unroll 1
  for (int r = 0; r < p.runs_per_phase; ++r) {
    const TapRun& run = p.runs[tile.phase * p.runs_per_phase + r];
    inputs.skip(run.input_stages);
    weights.skip(run.weight_stages);
  }
}

inline void consume(const Params& p, const Tiles& tiles, Ring& inputs, Ring& weights, const Ring& second_weight,
                    char* shared, int warp) {
  const int warpgroup = warp / 4, team = warpgroup >= p.team_size, member = warp - 4 * team * p.team_size;
  const int first_row = member / 4 * 64 * kBlocks, both_teams = 2 * 128 * p.team_size;
  float* column_values = reinterpret_cast<float*>(shared + p.column_values_offset) + warpgroup * kColumnValueCount;

  u32 index = blockIdx.x;
  int turn = 0, hoisted_batch = -1, hoisted_column = -1, length = p.output_rows;
  for_each_tile(p, tiles, [&](const Tile& tile) {
    const bool is_first = index == blockIdx.x;
    index += gridDim.x;
    const bool is_ours = turn == team;
    turn = (turn + 1) & (p.teams - 1);
    if (!is_ours) return skip_tile(p, tile, inputs, weights);

    // Work out what depends only on the item and the column while the first stages are on their way
    const int column = tile.group * p.columns + tile.column, columns = p.columns - tile.column;
    const bool has_moved = (!kSharesTiles && tile.batch != hoisted_batch) || column != hoisted_column;
    const bool hoists = (kColumnValueCount > 0 || kIsRagged) && has_moved;
    if (hoists) {
      if (kIsRagged && !kSharesTiles) length = min(p.lengths[1 + tile.batch], p.output_rows);
      barrier_sync(kWarpgroupBarrier + warpgroup, 128);
      hoist_column_values<Epilogue>(p, tile.batch, column, columns, column_values);
      if (kIsUnit) hoist_column_values<Prologue>(p, tile.batch, column, columns, column_values + kEpilogueValueCount);
      hoisted_batch = tile.batch, hoisted_column = column;
    }

    TileEpilogue epilogue(p, Patch(p, tile, first_row + warp % 4 * 16, member, length));
    epilogue.load_ahead(), epilogue.prefetch(Epilogue::kAhead);

    Accumulators accumulators = {};
    pin(accumulators);
    if (p.teams == 2 && !is_first) barrier_sync(kTurnBarrier + team, both_teams);
    HeldStages held = multiply(p, tile, member / 4, inputs, weights, accumulators);
    if (p.teams == 2 && index < tiles.count) barrier_arrive(kTurnBarrier + (team ^ 1), both_teams);
    wgmma_wait<0>();
    pin(accumulators);
    held.release();

    if (hoists) barrier_sync(kWarpgroupBarrier + warpgroup, 128);
    if constexpr (kIsUnit) {
      SecondProduct product(p, accumulators, column_values + kEpilogueValueCount, second_weight);
      epilogue.run([&](int step, Octet& octet) { product.take(step, octet); }, column_values);
    } else {
      const auto take = [&](int step, Octet& octet) {
        take_octet(accumulators, step, octet);
        if constexpr (kWeights != Weights::kPacked) transpose_pairs(octet);
      };
      epilogue.run(take, column_values);
    }
  });
}
