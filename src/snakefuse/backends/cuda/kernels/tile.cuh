// conv.cu's argument, and the work that it gives to a block and to a warp. conv.py writes the same layout.
#pragma once

#include "epilogue.cuh"

constexpr int kTileRows = 16 * kBlocks * kDown, kTileColumns = kColumns * kAcross;
constexpr int kTeamThreads = 32 * kDown * kAcross, kThreads = kTeamThreads * kDeep;  // a team is the warps of one depth
constexpr int kRowBytes = 64, kChunk = kRowBytes / sizeof(Element);  // of a row in shared memory
constexpr int kSlabBytes = kTileColumns * kRowBytes;                 // of the weights for one tap of one chunk
constexpr int kInput = 0, kWeight = 1;                               // slots; the operands and the outputs follow

// See geometry.Polyphase.
struct TapRun {
  int first_tap, length, offset;
};

struct Params : Tensors {
  int is_reversed, weights_are_settled;
  int batch, input_rows, output_rows, channels, columns, packed_columns, groups, taps, chunks;
  int phases, runs_per_phase, tap_step, row_step, input_step, halo;
  int second_taps, second_left, second_row_step;  // of a unit
  int kept_rows;                                   // of a tile. A unit's second product has a halo, which leaves fewer.
  int column_tiles, item_rows, shares_tiles;  // unless it does, an item's rows are rounded up to whole tiles
  int input_bytes, staged_rows, weights_offset, team_bytes, starts_offset, places_offset, column_values_offset;
  TapRun runs[kMaxRuns];
};

// As TMA's 64-byte mode moves 16 bytes within their row, so that eight rows lie in different banks.
inline u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x30); }

// Division in one multiplication, of numbers whose product with the divisor is under 2^31.
struct Divider {
  u32 inverse = 0;  // which makes every quotient 0

  Divider() = default;
  explicit Divider(u32 divisor) : inverse(0x7FFFFFFFu / divisor + 1) {}
  int of(int number) const { return __umulhi(2 * number, inverse); }
};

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
    column = take(index, p.column_tiles) * kTileColumns;
    phase = take(index, p.phases);
    group = take(index, p.groups);

    // With no halos to make room for, items can lie closer than their capacity
    const int extent = kIsRagged ? p.lengths[0] : p.output_rows;
    if (p.shares_tiles && p.halo == 0) item_rows = max(1, min(item_rows, (extent + p.phases - 1) / p.phases));
    if (p.shares_tiles) items = Divider(item_rows);
    index *= p.kept_rows;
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

// Its part is kBlocks blocks of 16 rows, by kColumns.
struct Warp {
  const int index = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int place = index % (kDown * kAcross), depth = kDeep > 1 ? index / (kDown * kAcross) : 0;
  const int row = place % kDown * 16 * kBlocks, column = kAcross > 1 ? place / kDown * kColumns : 0;  // in the tile

  // Of this thread's octet at a step of the epilogue.
  int row_of(int step) const { return row + step % kThreadRows * 8 + lane_index() / 4; }
};
