// conv.cu's argument, and the work that it gives to a block and to a warp. conv.py writes the same layout.
#pragma once

#include "epilogue.cuh"

constexpr int kRowBytes = 64, kChunk = kRowBytes / sizeof(Element);  // of a row in shared memory
constexpr int kInput = 0, kWeight = 1;                               // slots; the operands and the outputs follow

// Division in one multiplication, of numbers whose product with the divisor is under 2^31.
struct Divider {
  u32 inverse = 0;  // which makes every quotient 0

  Divider() = default;
  explicit Divider(u32 divisor) : inverse(0x7FFFFFFFu / divisor + 1) {}
  int of(int number) const { return __umulhi(2 * number, inverse); }
};

// See geometry.Polyphase.
struct TapRun {
  int first_tap, length, offset;
  Divider by_length;
};

struct Params : Tensors {
  int is_reversed, weights_are_settled;
  int batch, input_rows, output_rows, channels, columns, packed_columns, groups, taps, chunks;
  int phases, runs_per_phase, tap_step, row_step, input_step, halo;
  int down, across, deep, tile_rows, tile_columns, column_tiles;
  int item_rows, shares_tiles;  // unless it does, an item's rows are rounded up to whole tiles
  int chunks_per_stage, taps_per_stage, input_stages, staged_rows;
  int chunk_bytes, weights_offset, weight_stage_bytes, starts_offset, places_offset, column_values_offset;
  TapRun runs[kMaxRuns];
};

// As TMA's 64-byte mode moves 16 bytes within their row, so that eight rows lie in different banks.
inline u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x30); }

// The items' rows, laid end to end, are cut into tiles. Columns vary fastest, so blocks that run together share their
// input through L2.
struct Tile {
  int column, phase, group, item, row;  // of its first sample
  int item_rows;
  Divider items;    // from rows after that item's first to items after it
  bool exists;      // unless it lies past the extent
  bool is_padding;  // it lies past its item's end

  explicit Tile(const Params& p) : item_rows(p.item_rows) {
    u32 index = p.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    column = take(index, p.column_tiles) * p.tile_columns;
    phase = take(index, p.phases);
    group = take(index, p.groups);

    // With no halos to make room for, items can lie closer than their capacity
    const int extent = kIsRagged ? p.lengths[0] : p.output_rows;
    if (p.shares_tiles && p.halo == 0) item_rows = max(1, min(item_rows, (extent + p.phases - 1) / p.phases));
    if (p.shares_tiles) items = Divider(item_rows);
    index *= p.tile_rows;
    row = take(index, item_rows);
    item = index;
    exists = item < p.batch && (p.shares_tiles || row * p.phases < extent);
    is_padding = kIsRagged && exists && !p.shares_tiles && row * p.phases >= p.lengths[1 + item];
  }

 private:
  static u32 take(u32& index, u32 radix) {
    if (radix == 1) return 0;
    const u32 whole = index;
    index = whole / radix;
    return whole - index * radix;
  }
};

// Its part is kBlocks blocks of 16 rows, by kColumns. The counts of warps are powers of two.
struct Warp {
  int row, column;  // in the tile
  int place;        // among the warps of its depth
  int depth;

  explicit Warp(const Params& p) {
    const int index = threadIdx.x / 32, side_by_side = p.down * p.across;
    place = index & (side_by_side - 1), depth = index >> (__ffs(side_by_side) - 1);
    row = (place & (p.down - 1)) * 16 * kBlocks, column = place >= p.down ? kColumns : 0;
  }

  // Of this thread's octet at a step of the epilogue.
  int row_of(int step) const { return row + step % kThreadRows * 8 + lane_index() / 4; }
};
