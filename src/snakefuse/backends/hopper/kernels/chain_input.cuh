// How a chain's warpgroup fills its buffer, with the input and then with the middle.
// Padding stays zero, whatever a program makes of a zero.
#pragma once

#include "chain_tile.cuh"

template <class Program>
uint4 activate_octet(const Params& p, const Octet& octet, const float (*column_values)[Program::kColumnValues + 1],
                     int band) {
  Octet results;
#pragma unroll
  for (int e = 0; e < 8; ++e) Program::apply(p, octet[e], column_values[e], {}, e, &results[e]);
  const uint4 rounded = round_vector<Element>(results);
  return has_channels(band) ? rounded : uint4{};
}

// Zeroes those of the buffer's first rows that lie outside the item. `top` is the time of the very first.
inline void clear_padding(const Params& p, const Buffer& buffer, int top, int rows, int length) {
  if (top >= 0 && top + (rows - 1) * row_step(p) < length) return;
  buffer.synchronise();
#pragma unroll 1
  for (int first = 0; first < rows; first += 32) {
    const int row = first + threadIdx.x % 128 / 4;
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      if (row < rows && static_cast<u32>(top + row * row_step(p)) >= static_cast<u32>(length))
        buffer.octet(row, lane_index() % 4 * 8, 0, band) = {};
  }
}

// Takes the input through a pointwise activation, in groups of 32 rows. A warp has eight of each.
class InputLoader {
 public:
  // A halo ends within a group, so the first eights have more work. `eight` is the warp's.
  InputLoader(const Params& p, const Tile& tile, const Buffer& buffer, int eight, const float* hoisted)
      : p(p), tile_(tile), buffer_(buffer), hoisted_(hoisted), warp_row_(8 * eight) {}

  // `get_ready` frees the buffer, and runs while the first loads are under way.
  template <class GetReady>
  void run(GetReady get_ready) const {
    take_from<0>(get_ready);
#pragma unroll 1
    for (int group = kUsualGroups; 32 * group < input_rows(p); ++group) take<1, 0>(group, [] {});
    clear_padding(p, buffer_, tile_.first_input_row(p), input_rows(p), tile_.input_length);
  }

 private:
  template <int kGroup, class Meanwhile>
  void take_from(Meanwhile meanwhile) const {
    constexpr int kCount = kGroupsInFlight < kUsualGroups - kGroup ? kGroupsInFlight : kUsualGroups - kGroup;
    take<kCount, 2 * kBlocks - kGroup>(kGroup, meanwhile);
    if constexpr (kGroup + kCount < kUsualGroups) take_from<kGroup + kCount>([] {});
  }

  // The first kSure of the groups are no part of the halo.
  template <int kCount, int kSure, class Meanwhile>
  void take(int first_group, Meanwhile meanwhile) const {
    const int row = warp_row_ + lane_index() / 4, column = lane_index() % 4 * 8;
    const auto is_needed = [&](int g) { return g < kSure || 32 * (first_group + g) + warp_row_ < input_rows(p); };
    InputReader samples[kCount][kBands];
#pragma unroll
    for (int g = 0; g < kCount; ++g) {
      const int time = tile_.first_input_row(p) + (row + 32 * (first_group + g)) * row_step(p);
      const Site first{tile_.item, max(min(time, tile_.input_length - 1), 0), column};
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        samples[g][band].load(first.octet_in<Input>(p, kInput) + 32 * band, is_needed(g) && has_channels(band));
    }
    meanwhile();

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      float column_values[8][Activation::kColumnValues + 1];
      read_column_values(hoisted_, band * kThreadRows, column_values);
#pragma unroll
      for (int g = 0; g < kCount; ++g) {
        if (!is_needed(g)) break;
        Octet octet;
#pragma unroll
        for (int e = 0; e < 8; ++e) octet[e] = samples[g][band][e];
        buffer_.octet(row, column, 32 * (first_group + g), band) =
            activate_octet<Activation>(p, octet, column_values, band);
      }
    }
  }

  using InputReader = Aligned<Input>;

  const Params& p;
  const Tile& tile_;
  const Buffer& buffer_;
  const float* const hoisted_;
  const int warp_row_;
};

// The first convolution's sums, through the activation between the two.
inline void store_middle(const Params& p, const Tile& tile, const Buffer& buffer, const Accumulators& sums,
                         const float* hoisted) {
  float column_values[8][Between::kColumnValues + 1];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (step % kThreadRows == 0) read_column_values(hoisted, step, column_values);
    Octet octet;
    take_octet(sums, step, octet);
    const int band = step / kThreadRows;
    buffer.octet(row_in_tile(0), column_in_part(0), row_in_tile(step) - row_in_tile(0), band) =
        activate_octet<Between>(p, octet, column_values, band);
  }
  if (!kMayHavePhases) clear_padding(p, buffer, tile.first_middle_row(p), 64 * kBlocks, tile.length);
}

// Brings a tile's input to L2, so that its loads will not wait for device memory.
inline void prefetch_input(const Params& p, const Cursor& next) {
#pragma unroll
  for (int first = 0; first < 64 * kBlocks; first += 128) {
    const int row = first + threadIdx.x % 128, time = next.first_row() + row * row_step(p);
#pragma unroll
    for (int column = 0; column < kChannels; column += 128 / sizeof(Input))
      Aligned<Input>::prefetch(p, kInput, {next.item(), time, column, row < 64 * kBlocks && time < p.input_capacity});
  }
}
