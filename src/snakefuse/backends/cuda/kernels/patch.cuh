// What the epilogue needs to know of a tile: where a thread's octets lie, and its columns' values.
#pragma once

#include "tile.cuh"

template <class Program>
void hoist_column_values(const Params& p, const Tile& tile, float* shared) {
#pragma unroll 1
  for (int column = threadIdx.x; column < kTileColumns; column += kThreads) {
    float values[Program::kColumnValues + 1];
    Program::hoist(p, tile.item, tile.group * p.columns + min(tile.column + column, p.columns - 1), values);
#pragma unroll
    for (int v = 0; v < Program::kColumnValues; ++v) shared[v * kHoistedColumns + column] = values[v];
  }
}

// See TileEpilogue. The whole block makes it together.
class Patch {
 public:
  Patch(const Params& p, const Tile& tile, const Warp& warp)
      : warp(warp), places(reinterpret_cast<Place*>(dynamic_shared() + p.places_offset)),
        column(tile.group * p.columns + tile.column + warp.column), left(p.columns - tile.column - warp.column),
        first_share(kSumsOverRows ? (tile.row + warp.row) / (16 * kBlocks) * p.phases + tile.phase
                                  : (tile.column + warp.column) / 32),
        first_item(tile.item) {
    bool is_past = false;
#pragma unroll 1
    for (int index = threadIdx.x; index < kTileRows; index += kThreads) {
      const int later = tile.items.of(tile.row + index), item = tile.item + later;
      const int row = (tile.row + index - later * tile.item_rows) * p.phases + tile.phase;
      const bool exists = item < p.batch && row < p.output_rows && index < p.kept_rows;
      const bool is_live = exists && (!kIsRagged || row < p.lengths[1 + item]);
      places[index] = {exists ? item : -1, is_live ? row : ~row};
      is_past |= exists && !is_live;
    }
    has_zeros = __syncthreads_or(is_past);
  }

  Site site(int step) const {
    const Place place = places[warp.row_of(step)];
    return {kSumsOverRows ? first_item : place.item, place.row, column + column_in_part(step), place.row >= 0 ? columns_left(step) : 0};
  }

  Site site_past_the_end(int step) const {
    const Place place = places[warp.row_of(step)];
    const bool is_past = place.item >= 0 && place.row < 0;
    return {place.item, ~place.row, column + column_in_part(step), is_past ? columns_left(step) : 0};
  }

  bool passes_the_end() const { return has_zeros; }
  int columns_left(int step) const { return left - column_in_part(step); }
  int share(int step) const { return first_share + (kSumsOverRows ? 0 : step / kThreadRows); }

 private:
  struct alignas(8) Place {
    int item;  // -1 if there is no such row
    int row;   // its complement, unless it is before the item's end
  };

  const Warp warp;
  Place* const places;
  const int column, left, first_share;
  const int first_item;  // a sum is stored even by a thread whose row is not there
  bool has_zeros;
};
