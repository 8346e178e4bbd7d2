// What the epilogue needs to know of a tile here: where a thread's octets lie, and how they are fetched.
#pragma once

#include "params.cuh"
#include "warpgroup.cuh"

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

// See TileEpilogue.
class Patch {
 public:
  // `warp_row` is within the tile, and `member` is the warp's place in its team. Unless items share the tile, `length`
  // is its item's.
  Patch(const Params& p, const Tile& tile, int warp_row, int member, int length)
      : p(p), tile(tile), warp_row(warp_row), member(member), length(length) {
#pragma unroll
    for (int held = 0; held < kSharesTiles * kThreadRows; ++held) {
      const Site at = place(held);
      live_rows |= (exists(at) & (at.row < p.lengths[1 + min(at.batch, p.batch - 1)])) << held;
    }
  }

  Site site(int step) const {
    Site at = place(step);
    at.width = is_live(at, step) ? columns_left(step) : 0;
    return at;
  }

  Site site_past_the_end(int step) const {
    Site at = place(step);
    at.width = exists(at) && !is_live(at, step) ? columns_left(step) : 0;
    return at;
  }

  bool passes_the_end() const {
    if constexpr (kSharesTiles) return __any_sync(kAllLanes, live_rows != (1 << kThreadRows) - 1);
    return (tile.row + p.tile_rows) * p.phases > length;
  }

  int columns_left(int step) const { return p.columns - tile.column - column_in_part(step); }

  int share(int step) const {
    return kSumsOverRows ? (tile.row / p.tile_rows * p.phases + tile.phase) * 4 * p.team_size + member
                         : (tile.column + column_in_part(step)) / 32;
  }

 private:
  Site place(int step) const {
    const int held = step % kThreadRows, in_tile = warp_row + lane_index() / 4 + held / 2 * 64 + held % 2 * 8;
    const int row = (tile.row + (in_tile >> p.shift())) * p.phases + tile.phase;
    const int item = tile.batch + (in_tile & ((1 << p.shift()) - 1));
    return {item, row, tile.group * p.columns + tile.column + column_in_part(step)};
  }

  bool exists(const Site& at) const { return (at.row < p.output_rows) & (!kSharesTiles || at.batch < p.batch); }
  bool is_live(const Site& at, int step) const { return kSharesTiles ? live_rows >> step % kThreadRows & 1 : at.row < length; }

  const Params& p;
  const Tile& tile;
  const int warp_row, member, length;
  u32 live_rows = 0;  // a bit for each of the thread's, in a shared tile
};
