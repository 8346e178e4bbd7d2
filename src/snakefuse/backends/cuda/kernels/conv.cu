// Convolution, transposed convolution and matmul with mma.sync, with a fused prologue and epilogue.
//
// A block computes one tile. It loads a chunk of the input's channels once, with its halo, and that serves every tap:
// a tap is a row offset in the addresses that ldmatrix is given. Those are given row by row, so short items can share a
// tile, each with a halo of its own.
//
// Warps lie down the tile's rows, across its columns, and where the tile is small, deep along the sum. Only a warp's
// part, the layouts and the programs are compiled in. The arrangement, lengths, channels and taps are arguments.

#include "multiply.cuh"
#include "patch.cuh"
#include "stages.cuh"

// The stages are free by the end, so the warps' sums can meet there.
inline void multiply_all(const Params& p, const Tile& tile, const Warp& warp, Loader& loader, Accumulators& sums) {
  const Rows rows(warp, [&](int row) { return row + tile.items.of(tile.row + row) * p.halo; });
  const u32 columns = first_column(warp);
  Stage stage(p, tile);
  if (!stage.exists()) __syncthreads();  // a phase may meet no tap, and the column values still need a barrier
#pragma unroll 1
  for (; stage.exists(); stage.advance(p)) {
    loader.wait_for_stage();
    const int slabs = stage.chunks(p) * stage.taps(p);
    const Divider by_length = p.runs[stage.run].by_length;
#pragma unroll 1
    for (int slab = warp.depth; slab < slabs; slab += p.deep) {
      const int chunk = by_length.of(slab), tap = stage.tap + slab - chunk * stage.length;
      multiply_slab(rows, stage.inputs(p) + chunk * p.chunk_bytes + tap * p.row_step * kRowBytes,
                    columns + stage.weights(p) + slab * p.tile_columns * kRowBytes, sums);
    }
  }
  add_up_depths(p, warp, sums);
}

// The second half of a residual unit. The activated tile takes the place of the stages, with the whole second weight
// after it, which follows the first in global memory.
inline void multiply_again(const Params& p, const Warp& warp, const float* hoisted, Accumulators& sums) {
  const u32 between = shared_address(dynamic_shared()), chunk_bytes = p.tile_rows * kRowBytes;
  const int chunks = p.columns / kChunk, slab_bytes = p.columns * kRowBytes;
  const u32 weight = between + chunks * chunk_bytes;
  const char* packed = p.data[kWeight] + static_cast<i64>(p.chunks) * p.taps * slab_bytes;
  __syncthreads();
#pragma unroll 1
  for (int offset = threadIdx.x / 32 * kBandBytes; offset < chunks * slab_bytes; offset += blockDim.x / 32 * kBandBytes)
    copy_band(weight + offset, packed + offset);

  float column_values[8][Prologue::kColumnValues + 1];
  if (warp.depth == 0) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % kThreadRows == 0) read_column_values(hoisted, step, column_values);
      Octet octet, activated;
      take_octet(sums, step, octet);
#pragma unroll
      for (int e = 0; e < 8; ++e) Prologue::apply(p, octet[e], column_values[e], {}, e, &activated[e]);
      const int chunk = warp.column / kChunk + step / kThreadRows;
      const u32 place = between + warp.row_of(step) * kRowBytes + lane_index() % 4 * 16;
      store_shared(swizzled(place) + chunk * chunk_bytes, round_vector<Element>(activated));
    }
  }
  finish_copies();

  clear(sums);
  const Rows rows(warp, [](int row) { return row; });
#pragma unroll 1
  for (int chunk = warp.depth; chunk < chunks; chunk += p.deep)
    multiply_slab(rows, between + chunk * chunk_bytes, first_column(warp) + weight + chunk * slab_bytes, sums);
  add_up_depths(p, warp, sums);
}

// The bound only limits the registers: a block has four warps or eight.
extern "C" __global__ void __launch_bounds__(kResidentThreads, 1) conv(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Tile tile(p);
  if (!tile.exists) {
    if (blockIdx.x == 0) wait_for_previous_kernel();  // or this one could end before that does
    return;
  }

  // Fetch weights while the previous kernel drains
  const Warp warp(p);
  Loader loader(p, tile, warp);
  if (!p.weights_are_settled) wait_for_previous_kernel();
  if (!tile.is_padding) loader.start_weights();
  loader.locate_rows();
  const Patch patch(p, tile, warp);
  wait_for_previous_kernel();
  if (!tile.is_padding) loader.start_inputs();

  // Work out what depends only on the column while the first stages are on their way
  float* const hoisted = reinterpret_cast<float*>(dynamic_shared() + p.column_values_offset);
  hoist_column_values<Epilogue>(p, tile, hoisted);
  if constexpr (kIsUnit) hoist_column_values<Prologue>(p, tile, hoisted + kEpilogueValueCount);
  TileEpilogue epilogue(p, patch);
  if (tile.is_padding) return epilogue.write_zeros_past_the_end();

  Accumulators sums = {};
  multiply_all(p, tile, warp, loader, sums);
  if constexpr (kIsUnit) multiply_again(p, warp, hoisted + kEpilogueValueCount + warp.column, sums);
  if (warp.depth == 0) epilogue.run([&](int step, Octet& octet) { take_octet(sums, step, octet); }, hoisted + warp.column);
}
