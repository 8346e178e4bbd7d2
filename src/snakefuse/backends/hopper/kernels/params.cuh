// conv.cu's argument, and how it maps a tile number to work. arguments.py writes the same layout.
#pragma once

#include "sm90.cuh"
#include "tensors.cuh"

constexpr int kRowBytes = 2 * kChunk;            // of a row in shared memory, which is also the swizzle's width
constexpr int kTapBytes = kColumns * kRowBytes;  // of the weights for one tap of one chunk

constexpr int kProducerWarps = kGathersInput ? 8 : 4;
constexpr int kGatherWarps = kProducerWarps - 1;
constexpr int kMaxThreads = 32 * kProducerWarps + 128 * kMaxWarpgroups;

// Slots in Params::data. The operands and the outputs follow.
constexpr int kInput = 0, kWeight = 1;

// See geometry.Polyphase.
struct TapRun {
  int first_tap, length, offset;
  u16 input_stages, weight_stages;  // that it takes, less every two laps of the ring
};

struct RingLayout {
  u32 offset, stage_bytes, barrier_offset;
  int stages;
};

struct TensorMaps {
  TensorMap input_map, weight_map;
};

struct Params : TensorMaps, Tensors {
  RingLayout input_ring, weight_ring, second_weight;
  u32 column_values_offset;
  int input_rows, output_rows, channels, columns, packed_columns, groups, taps, chunks;
  int phases, runs_per_phase, tap_step, row_step, input_step;
  int teams, team_size, tile_rows, batch, item_shift;
  int box_rows, copied_rows, boxes, taps_per_stage, weights_stay, weights_are_settled, stages_together, is_reversed;
  u32 tiles_across, column_tiles, row_tiles;  // the first counts every item, group and phase
  TapRun runs[kMaxRuns];

  // In a stream's step, a power of two of items can share a tile. Its rows then go through them all for each time, so a
  // tap is still one row offset.
  int shift() const { return kSharesTiles ? item_shift : 0; }
  int tile_times() const { return tile_rows >> shift(); }
};

// The tiles to visit. A ragged launch leaves out the rows past its extent.
struct Tiles {
  u32 down, count;

  // Called by whole warps. The lengths are older than the previous kernel, so this need not wait for it.
  explicit Tiles(const Params& p) : down(p.row_tiles) {
    if constexpr (kIsRagged) {
      const u32 extent = __shfl_sync(kAllLanes, p.lengths[0], 0), rows = p.tile_times() * p.phases;
      down = (extent + rows - 1) / rows;
    }
    count = p.tiles_across * down;
  }
};

// Columns vary fastest, so blocks that run together share their input through L2.
struct Tile {
  int column, phase, group, row, batch;

  Tile(const Params& p, const Tiles& tiles, u32 index) {
    column = take(index, p.column_tiles) * kColumns;
    phase = take(index, p.phases);
    group = take(index, p.groups);
    row = take(index, tiles.down) * p.tile_times();
    batch = index << p.shift();
  }

  // Calls visit(run, chunk) for each input stage, in the order that producers and consumers share.
  //
  // With one tap, a chunk is too little work for a stage. Stages then stack several chunks, which pass for taps.
  template <class Visit>
  void for_each_stage(const Params& p, Visit visit) const {
#pragma unroll 1
    for (int r = 0; r < (kStacksChunks ? 1 : p.runs_per_phase); ++r) {
      TapRun run = p.runs[phase * p.runs_per_phase + r];
      if (run.length == 0) break;
      int chunk = 0;
#pragma unroll 1
      do {
        if (kStacksChunks) run.length = min(p.taps_per_stage, p.chunks - chunk);
        visit(run, chunk);
        chunk += kStacksChunks ? p.taps_per_stage : 1;
      } while (chunk < p.chunks);
    }
  }

  // A tensor that the batch shares has only item 0.
  int item_of(const Params& p, int slot) const { return p.strides[slot].batch ? batch : 0; }

 private:
  static u32 take(u32& index, u32 radix) {
    if (radix == 1) return 0;
    const u32 whole = index;
    if (whole < radix) return index = 0, whole;
    index = whole / radix;
    return whole - index * radix;
  }
};

// Calls visit(tile) for each tile of this block, once the previous kernel's writes can be seen.
template <class Visit>
void for_each_tile(const Params& p, const Tiles& tiles, Visit visit, bool waits = true) {
#pragma unroll 1
  for (u32 index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    const Tile tile(p, tiles, p.is_reversed ? tiles.count - 1 - index : index);
    if (waits) wait_for_previous_kernel();
    visit(tile);
  }
}
