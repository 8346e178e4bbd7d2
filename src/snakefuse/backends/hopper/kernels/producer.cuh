// The warps that fill the rings.
#pragma once

#include "programs.cuh"  // generated
#include "ring.cuh"

// One stage is a few taps of one chunk of channels, for the tile's columns. They are already the image that wgmma
// reads: see pack.cu. Columns past the last hold stale data, whose results are never stored.
inline void copy_packed_weights(const Params& p, const Tile& tile, const TapRun& run, int chunk, bool are_there,
                                Ring& ring) {
  const i64 matrix = tile.item_of(p, kWeight) + tile.group;  // a weight has items or groups, never both
  const i64 slab = (matrix * p.chunks + chunk) * p.taps + run.first_tap;
  const i64 tap_stride = static_cast<i64>(p.tap_step) * p.packed_columns * kRowBytes;
  const u32 bytes = min(kColumns, p.packed_columns - tile.column) * kRowBytes;
  const char* source = p.data[kWeight] + (slab * p.packed_columns + tile.column) * kRowBytes;
#pragma unroll 1
  for (int left = run.length; left > 0; left -= p.taps_per_stage) {
    const int taps = are_there ? 0 : min(left, p.taps_per_stage);
    ring.expect(taps * bytes);
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap)
      copy_bytes(ring.data() + tap * kTapBytes, source + tap * tap_stride, bytes, ring.full_barrier());
    ring.advance();
    source += taps * tap_stride;
  }
}

// A plain matrix, read where it lies.
inline void copy_matrix(const Params& p, const Tile& tile, const TapRun& run, int chunk, Ring& ring) {
  const int item = tile.item_of(p, kWeight);
  ring.expect(run.length * kTapBytes);
#pragma unroll 1
  for (int layer = 0; layer < run.length; ++layer) {
    const u32 target = ring.data() + layer * kTapBytes;
    const int channel = (chunk + layer) * kChunk;
    if constexpr (kWeights == Weights::kByColumn) {
      copy_box(target, &p.weight_map, channel, 0, tile.column, item, ring.full_barrier());
    } else {
#pragma unroll
      for (int column = 0; column < kColumns; column += kWeightBox)
        copy_box(target + column * kRowBytes, &p.weight_map, tile.column + column, 0, channel, item,
                 ring.full_barrier());
    }
  }
  ring.advance();
}

// A unit's second weight follows the first, and stays in its one stage.
inline void copy_second_weight(const Params& p, const Ring& stage) {
  const char* source = p.data[kWeight] + static_cast<i64>(p.chunks) * p.taps * kTapBytes;
  stage.expect(p.second_weight.stage_bytes);
  copy_bytes(stage.data(), source, p.second_weight.stage_bytes, stage.full_barrier());
}

// Weights that were packed well before need not wait for the previous kernel.
inline void copy_weights(const Params& p, const Tiles& tiles, Ring& ring, const Ring& second_weight) {
  bool is_first = true;
  const auto copy_tile = [&](const Tile& tile) {
    tile.for_each_stage(p, [&](const TapRun& run, int chunk) {
      if constexpr (kWeights == Weights::kPacked) {
        copy_packed_weights(p, tile, run, chunk, p.weights_stay && !is_first, ring);
      } else {
        copy_matrix(p, tile, run, chunk, ring);
      }
    });
    if (kIsUnit && is_first) copy_second_weight(p, second_weight);
    is_first = false;
  };
  for_each_tile(p, tiles, copy_tile, !p.weights_are_settled);
}

// One stage is one chunk of channels, for the tile's rows and their halo. TMA's zero fill is the padding.
inline void copy_inputs(const Params& p, const Tiles& tiles, Ring& ring) {
  for_each_tile(p, tiles, [&](const Tile& tile) {
    tile.for_each_stage(p, [&](const TapRun& run, int chunk) {
      const int layers = kStacksChunks ? run.length : 1, rows = p.boxes * p.box_rows;
      ring.expect(layers * p.boxes * p.copied_rows * kRowBytes);
#pragma unroll 1
      for (int layer = 0; layer < layers; ++layer)
#pragma unroll 1
        for (int row = 0; row < rows; row += p.box_rows) {
          const int time = tile.row + run.offset + (row >> p.shift()), item = tile.item_of(p, kInput);
          copy_box(ring.data() + (layer * rows + row) * kRowBytes, &p.input_map, (chunk + layer) * kChunk, tile.group,
                   kSharesTiles ? item : time, kSharesTiles ? time : item, ring.full_barrier());
        }
      ring.advance();
    });
  });
}

// Fills the same stages with ordinary loads, for all that TMA cannot do: a prologue, a stride, other paddings,
// rows that are not aligned. The prologue runs once for each sample of the tile, not once for each tap.
inline void gather_inputs(const Params& p, const Tiles& tiles, Ring& ring, int warp) {
  // A warp takes a few rows at a time, a piece, and loads all of it before it uses any
  constexpr int kOctets = kChunk / 8, kLanesDown = 32 / kOctets;
  constexpr int kDepth = Prologue::kRowsInFlight, kPieceRows = kLanesDown * kDepth;

  int piece = warp;
  for_each_tile(p, tiles, [&](const Tile& tile) {
    tile.for_each_stage(p, [&](const TapRun& run, int chunk) {
      const int rows = p.tile_rows + (run.length - 1) * p.row_step;
      const int pieces = (rows + kPieceRows - 1) / kPieceRows;
      ring.wait_until_empty();
#pragma unroll 1
      for (; piece < pieces; piece += kGatherWarps) {
        const int octet = lane_index() % kOctets, first_row = piece * kPieceRows + lane_index() / kOctets;
        const int channel = chunk * kChunk + 8 * octet, column = tile.group * p.channels + channel;

        // Load
        int widths[kDepth];
        InputReader samples[kDepth];
        Prologue::Operands operands[kDepth];
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const int row = first_row + d * kLanesDown;
          const int source = padding_source<kPadding>(run.offset + (tile.row + row) * p.input_step, p.input_rows);
          widths[d] = row < rows && source >= 0 && source < p.input_rows ? p.channels - channel : 0;
          const Site at{tile.batch, source, column, widths[d]};
          samples[d].load(p, kInput, at);
          operands[d].load(p, at);
        }

        // Apply the prologue. Padding stays zero, whatever the prologue makes of a zero.
        Octet results[kDepth];
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          float column_values[Prologue::kColumnValues + 1], result[1];
          Prologue::hoist(p, tile.batch, min(column + e, p.groups * p.channels - 1), column_values);
#pragma unroll
          for (int d = 0; d < kDepth; ++d) {
            Prologue::apply(p, samples[d][e], column_values, operands[d], e, result);
            results[d][e] = Prologue::kIsIdentity || e < widths[d] ? result[0] : 0.0f;
          }
        }

        // Store with TMA's swizzle
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const int row = first_row + d * kLanesDown, swizzle = row * kRowBytes / 128 % kOctets;
          const u32 target = ring.data() + row * kRowBytes + 16 * (octet ^ swizzle);
          if (row < rows) store_shared(target, round_vector<Element>(results[d]));
        }
      }
      piece -= pieces;  // the next stage carries on round the warps, which evens out their shares
      fence_async_proxy();
      __syncwarp();
      mbarrier_arrive_if(lane_index() == 0, ring.full_barrier());
      ring.advance();
    });
  });
}
