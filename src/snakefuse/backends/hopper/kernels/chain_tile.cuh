// chain.cu's argument, its tiles, and a warpgroup's share of shared memory. chain/kernel.py writes the same layout.
#pragma once

#include "warpgroup.cuh"

// Channels come in bands of 32. In shared memory a band is a matrix of its own, swizzled as wgmma reads it.
constexpr int kBands = kColumns / 32, kRowBytes = 64;
constexpr int kInput = 0, kWeight = 1;  // slots in Params::data

struct Convolution {
  int taps, dilation, left;  // the dilation counts a tile's rows

  int halo() const { return (taps - 1) * dilation; }
};

// A tile keeps `strip_rows` of its results. The rest would need rows of the first convolution that it does not have.
struct Params : Shares {
  Convolution first, second;
  int batch, rows, input_capacity, warpgroups;
  int stages, ring_stages, head_start;  // of the weights: see chain_weights.cuh
  u32 buffers_offset, band_bytes, column_values_offset;
  int is_reversed;
};

// A dilated convolution needs no more halo than a plain one if a tile takes only every so many rows. A second with taps
// rules that out.
inline int row_step(const Params& p) { return kMayHavePhases ? p.phases : 1; }

// A place among the tiles up to the extent. They are counted from the last if the launch is reversed.
class Cursor {
 public:
  // Called by whole warps.
  explicit Cursor(const Params& p) : p(p) {
    const u32 span = p.strip_rows * row_step(p);
    down_ = (__shfl_sync(kAllLanes, p.lengths[0], 0) + span - 1) / span * row_step(p);
  }

  u32 count() const { return down_ * p.batch; }
  int item() const { return p.is_reversed ? p.batch - 1 - item_ : item_; }
  int number() const { return p.is_reversed ? down_ - 1 - number_ : number_; }

  int first_row() const {
    const u32 phase = row_step(p) > 1 ? static_cast<u32>(number()) % row_step(p) : 0;
    return (number() - phase) * p.strip_rows + phase;
  }

  void advance(u32 tiles) {
    if ((number_ += tiles) < down_) return;
    item_ += number_ / down_, number_ %= down_;
  }

 private:
  const Params& p;
  u32 down_, item_ = 0, number_ = 0;
};

struct Tile {
  int item = -1, number, row;
  int length, input_length;  // its item's

  // Says whether that is in another item.
  bool move_to(const Params& p, const Cursor& cursor) {
    number = cursor.number(), row = cursor.first_row();
    if (item == cursor.item()) return false;
    item = cursor.item();
    length = __shfl_sync(kAllLanes, p.lengths[1 + item], 0);
    input_length = __shfl_sync(kAllLanes, p.input_lengths[1 + item], 0);
    return true;
  }

  int first_middle_row(const Params& p) const { return row - p.second.left; }
  int first_input_row(const Params& p) const { return first_middle_row(p) - p.first.left; }
};

inline int input_rows(const Params& p) { return 64 * kBlocks + p.first.halo(); }

// Where a warpgroup keeps the rows that it multiplies: the activated input, and then the middle in its place.
class Buffer {
 public:
  Buffer(const Params& p, int warpgroup)
      : p(p), offset_(p.buffers_offset + warpgroup * kBands * p.band_bytes), barrier_(1 + warpgroup) {}

  char* data() const { return dynamic_shared() + offset_; }

  // The swizzle repeats every eight rows, so whole eights and bands that are known when compiling cost no instruction.
  uint4& octet(u32 row, u32 column, int more_rows = 0, int more_bands = 0) const {
    const u32 own = row * kRowBytes + 16 * (column / 8 % 4 ^ row / 2 % 4);
    return *reinterpret_cast<uint4*>(data() + (column / 32 + more_bands) * p.band_bytes + own + more_rows * kRowBytes);
  }

  // For all the warpgroup's threads.
  void synchronise() const { barrier_sync(barrier_, 128); }

  // Hands what they have written to the tensor cores.
  void publish() const { fence_async_proxy(), synchronise(); }

 private:
  const Params& p;
  const u32 offset_, barrier_;
};

// A thread's row among the tile's sums.
inline int row_in_tile(int step) {
  const int held = step % kThreadRows;
  return threadIdx.x % 128 / 32 * 16 + lane_index() / 4 + (held / 2 * 64 + held % 2 * 8);
}

// Whether a thread's octet in this band holds channels, and not their padding.
inline bool has_channels(int band) {
  return 32 * band + 32 <= kChannels || 32 * band + lane_index() % 4 * 8 < kChannels;
}

// See TileEpilogue.
class Patch {
 public:
  Patch(const Params& p, const Tile& tile)
      : item_(tile.item), row_(tile.row + row_in_tile(0) * row_step(p)), step_(row_step(p)),
        end_(min(tile.row + p.strip_rows * step_, p.rows)), live_end_(min(end_, tile.length)) {}

  Site site(int step) const { return place(step, is_live(step)); }
  Site site_past_the_end(int step) const { return place(step, !is_live(step) & (row(step) < end_)); }
  bool is_live(int step) const { return row(step) < live_end_; }
  bool passes_the_end() const { return live_end_ < end_; }
  int columns_left(int step) const { return has_channels(step / kThreadRows) ? 8 : 0; }
  int share(int) const { return 0; }  // its programs have no sums

 private:
  int row(int step) const { return row_ + (row_in_tile(step) - row_in_tile(0)) * step_; }

  Site place(int step, bool exists) const {
    return {item_, row(step), column_in_part(step), exists ? columns_left(step) : 0};
  }

  const int item_, row_, step_, end_, live_end_;
};
