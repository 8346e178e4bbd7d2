// Convolution, transposed convolution and matmul with mma.sync, with a fused prologue and epilogue.
//
// A block computes one tile. It loads a chunk of the input's channels once, with its halo, and that serves every tap:
// a tap is a row offset in the addresses that ldmatrix is given. Those are given row by row, so short items can share a
// tile, each with a halo of its own.
//
// Warps lie down the tile's rows, across its columns, and where the tile is small, deep along the sum. Only the tile,
// the layouts and the programs are compiled in. Lengths, channels, taps and constants are arguments.

#include "multiply.cuh"
#include "patch.cuh"
#include "stages.cuh"

// A slab is multiplied in two halves, each while the next is fetched. Between them the slab has all been read, so that
// is where the team meets and its stage is filled again.
inline void multiply_all(const Params& p, const Tile& tile, const Warp& warp, Loader& loader, Accumulators& sums) {
  const Rows rows(warp, [&](int row) { return row + tile.items.of(tile.row + row) * p.halo; });
  const u32 columns = loader.weights() + first_column(warp);
  u32 input_slot = 0, weight_slot = 0, inputs = loader.inputs();
  Fragments first, second;
  if constexpr (kCopiesAsync) wait_for_copies<kStages - 1>();
  __syncthreads();  // for the column values too
  if constexpr (kUsesTensorCores) first.load(rows, inputs, columns, 0);

#pragma unroll 1
  for (Slab slab(p, tile, warp); slab.length > 0; slab.next_chunk(p)) {
    input_slot = after(input_slot, p.staged_rows * kRowBytes, p.weights_offset);
#pragma unroll 1
    for (int left = slab.length; left > 0; --left) {
      if constexpr (kUsesTensorCores) {
        second.load(rows, inputs, columns + weight_slot, 1);
        first.multiply(sums);
      } else {
        multiply_plainly(rows, inputs, columns + weight_slot, sums);
      }
      inputs = left > 1 ? inputs + p.row_step * kRowBytes : loader.inputs() + input_slot;
      weight_slot = after(weight_slot, kSlabBytes, kStages * kSlabBytes);
      loader.deposit_weights();
      if constexpr (kCopiesAsync) wait_for_copies<kStages - 2>();
      team_sync(warp);

      if constexpr (kUsesTensorCores) first.load(rows, inputs, columns + weight_slot, 0);
      loader.fetch_weights();
      if constexpr (kUsesTensorCores) second.multiply(sums);
      loader.fetch_inputs(), loader.advance();
    }
  }
  add_up_depths(warp, sums);
}

// The second half of a residual unit. The activated tile takes the place of the stages, with the whole second weight
// after it, which follows the first in global memory.
inline void multiply_again(const Params& p, const Warp& warp, const float* hoisted, Accumulators& sums) {
  constexpr int kChunks = kTileColumns / kChunk, kChunkBytes = kTileRows * kRowBytes;
  const u32 between = shared_address(dynamic_shared()), weight = between + kChunks * kChunkBytes;
  const uint4* packed = reinterpret_cast<const uint4*>(p.data[kWeight] + static_cast<i64>(p.chunks) * p.taps * kSlabBytes);
  __syncthreads();
#pragma unroll 2
  for (int index = threadIdx.x; index < kChunks * kSlabBytes / 16; index += kThreads)
    if constexpr (kCopiesAsync) {
      copy_async_if(true, weight + 16 * index, packed + index);
    } else {
      store_shared(weight + 16 * index, packed[index]);
    }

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
      store_shared(swizzled(place) + chunk * kChunkBytes, round_vector<Element>(activated));
    }
  }
  if constexpr (kCopiesAsync) commit_copies(), wait_for_copies<0>();
  __syncthreads();

  clear(sums);
  const Rows rows(warp, [](int row) { return row; });
#pragma unroll 1
  for (int chunk = warp.depth; chunk < kChunks; chunk += kDeep)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragments fragments;
      fragments.load(rows, between + chunk * kChunkBytes, first_column(warp) + weight + chunk * kSlabBytes, half);
      fragments.multiply(sums);
    }
  add_up_depths(warp, sums);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor) conv(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Tile tile(p);
  if (!tile.exists) {
    if (blockIdx.x == 0) wait_for_previous_kernel();  // or this one could end before that does
    return;
  }

  // Fetch weights while the previous kernel drains
  const Warp warp;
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
  if constexpr (kLoadsOperandsFirst) epilogue.load_ahead();
  epilogue.prefetch(kLoadsOperandsFirst ? Epilogue::kAhead : 0);

  Accumulators sums = {};
  multiply_all(p, tile, warp, loader, sums);
  if constexpr (kIsUnit) multiply_again(p, warp, hoisted + kEpilogueValueCount + warp.column, sums);
  if constexpr (!kLoadsOperandsFirst) epilogue.load_ahead();
  if (warp.depth == 0) epilogue.run([&](int step, Octet& octet) { take_octet(sums, step, octet); }, hoisted + warp.column);
}
