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

// One product: all the runs of the first, or a unit's second. A slab is multiplied in two halves, each while the next is
// fetched. Between them the slab has all been read, so that is where the team meets and its stage is filled again.
template <bool kIsSecond>
void multiply(const Params& p, const Tile& tile, const Warp& warp, Slab& slab, u32& weight_slot, Loader& loader,
              Accumulators& sums) {
  const Rows rows(warp, [&](int row) { return kIsSecond ? row : row + tile.items.of(tile.row + row) * p.halo; });
  const u32 columns = loader.weights() + first_column(warp);
  const u32 tap_bytes = (kIsSecond ? p.second_row_step : p.row_step) * kRowBytes;
  u32 input_slot = 0, inputs = loader.inputs();
  Fragments first, second;
  if constexpr (kUsesTensorCores) first.load(rows, inputs, columns + weight_slot, 0);

#pragma unroll 1
  for (; slab.length > 0 && slab.is_second() == kIsSecond; slab.next_chunk(p)) {
    input_slot = kIsSecond ? after(input_slot, kTileRows * kRowBytes, kTileRows * kTileColumns * sizeof(Element))
                           : after(input_slot, p.staged_rows * kRowBytes, p.input_bytes);
#pragma unroll 1
    for (int left = slab.length; left > 0; --left) {
      if constexpr (kUsesTensorCores) {
        second.load(rows, inputs, columns + weight_slot, 1);
        first.multiply(sums);
      } else {
        multiply_plainly(rows, inputs, columns + weight_slot, sums);
      }
      inputs = left > 1 ? inputs + tap_bytes : loader.inputs() + input_slot;
      weight_slot = after(weight_slot, kSlabBytes, kStages * kSlabBytes);
      loader.deposit_weights();
      if constexpr (kCopiesAsync) wait_for_copies<kStages - 2>();
      team_sync(warp);

      if constexpr (kUsesTensorCores) first.load(rows, inputs, columns + weight_slot, 0);
      loader.fetch_weights();
      if constexpr (kUsesTensorCores) second.multiply(sums);
      if constexpr (kIsSecond) {
        if constexpr (kCopiesAsync) commit_copies();
      } else {
        loader.fetch_inputs();
      }
      loader.advance();
    }
  }
}

// Between a unit's products. The activated tile takes the place of the inputs, with zeros where the second pads it.
inline void activate(const Params& p, const Tile& tile, const Warp& warp, const float* hoisted, Accumulators& sums) {
  const u32 length = p.shares_tiles ? ~0u : p.lengths[1 + tile.item];  // with no second halo, no row meets another
  float column_values[8][Prologue::kColumnValues + 1];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (step % kThreadRows == 0) read_column_values(hoisted, step, column_values);
    Octet octet, activated;
    take_octet(sums, step, octet);
#pragma unroll
    for (int e = 0; e < 8; ++e) Prologue::apply(p, octet[e], column_values[e], {}, e, &activated[e]);
    const uint4 vector = round_vector<Element>(activated);
    const bool exists = static_cast<u32>(tile.row + warp.row_of(step) - p.second_left) < length;
    const u32 place = shared_address(dynamic_shared()) + warp.row_of(step) * kRowBytes + lane_index() % 4 * 16;
    const int chunk = warp.column / kChunk + step / kThreadRows;
    store_shared(swizzled(place) + chunk * kTileRows * kRowBytes, exists ? vector : uint4{});
  }
  clear(sums);
  __syncthreads();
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
  Slab slab(p, tile, warp);
  u32 weight_slot = 0;
  if constexpr (kCopiesAsync) wait_for_copies<kStages - 1>();
  __syncthreads();
  multiply<false>(p, tile, warp, slab, weight_slot, loader, sums);
  if constexpr (kIsUnit) {
    activate(p, tile, warp, hoisted + kEpilogueValueCount + warp.column, sums);
    multiply<true>(p, tile, warp, slab, weight_slot, loader, sums);
  }
  add_up_depths(warp, sums);
  if constexpr (!kLoadsOperandsFirst) epilogue.load_ahead();
  if (warp.depth == 0) epilogue.run([&](int step, Octet& octet) { take_octet(sums, step, octet); }, hoisted + warp.column);
}
