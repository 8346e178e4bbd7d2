// Several layers of a narrow stage as one kernel: an activation, a convolution, perhaps a second of each, an epilogue,
// and perhaps the moments of its result. The signal is read once and written once.
//
// A tile spans every channel, and belongs to one warpgroup, which takes it through all the layers in a buffer of its
// own. As in conv.cu, a tap is a row offset in the wgmma descriptor. The warpgroups share only the weights. Each starts
// a little after the last, so that one multiplies while the others load, activate and store.

#include "config.h"  // generated
#include "chain_input.cuh"
#include "chain_moments.cuh"
#include "chain_weights.cuh"

// Named barriers: 0 is __syncthreads, and each Buffer has one.
constexpr int kStartBarrier = 1 + kMaxWarpgroups;

// Where each program's hoisted values start, after the epilogue's.
constexpr int kBetweenValues = kEpilogueValueCount;
constexpr int kInputValues = kBetweenValues + Between::kColumnValues * kHoistedColumns;
constexpr int kColumnValueCount = kInputValues + Activation::kColumnValues * kHoistedColumns;

// One stage's multiplies. A grouped convolution has a slab for each tap, in which a band of columns reads only its own
// band of channels. Descriptors count in 16 bytes.
template <bool kIsGrouped>
void multiply_stage(u32 rows, u32 band_step, u32 columns, int first_band, Accumulators& sums) {
  wgmma_fence();
#pragma unroll
  for (int band = 0; band < (kIsGrouped ? kBands : kStageBands); ++band)
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (32 * (first_band + band) + 16 * half >= kChannels) continue;
        const u32 own_rows = rows + (first_band + band) * band_step + 64 * block * kRowBytes / 16;
        const u32 own_columns = columns + band * (kIsGrouped ? 32 * kRowBytes : kSlabBytes) / 16;
        const u64 a = matrix_descriptor<kRowBytes>(own_rows + 2 * half);
        const u64 b = matrix_descriptor<kRowBytes>(own_columns + 2 * half);
        if constexpr (kIsGrouped) {
          wgmma(reinterpret_cast<float (&)[16]>(sums[block][16 * band]), a, b);
        } else {
          wgmma(sums[block], a, b);
        }
      }
  wgmma_commit();
}

// `on_tap(tap)` is called as each begins. `first_stage` is among a tile's.
template <bool kIsGrouped, class OnTap>
void multiply(const Params& p, const Convolution& convolution, int first_stage, const Buffer& buffer,
              WeightRing& weights, int readers, Accumulators& sums, OnTap on_tap) {
  constexpr int kStagesOfATap = kIsGrouped ? 1 : kBands / kStageBands;
#pragma unroll
  for (int i = 0; i < kBlocks * kColumns / 2; ++i) sums[i / (kColumns / 2)][i % (kColumns / 2)] = 0.0f;
  pin(sums);
  u32 rows = descriptor_start(shared_address(buffer.data())), columns = WeightRing::start_of(first_stage);
  int tap = 0;
#pragma unroll 1
  do {
    on_tap(tap);
#pragma unroll
    for (int stage = 0; stage < kStagesOfATap; ++stage, columns += kStageBytes / 16) {
      if (!kWeightsStay) columns = weights.enter();
      multiply_stage<kIsGrouped>(rows, p.band_bytes / 16, columns, stage * kStageBands, sums);
      if constexpr (!kWeightsStay) {
        if (tap * kStagesOfATap + stage > 1) weights.refill(readers);
        wgmma_wait<1>();
        if (tap * kStagesOfATap + stage > 0) weights.leave(readers);
      }
    }
    rows += convolution.dilation * (kRowBytes / 16);
  } while (++tap < convolution.taps);
  if (!kWeightsStay && tap * kStagesOfATap > 1) weights.refill(readers);
  wgmma_wait<0>();
  pin(sums);
  if (!kWeightsStay) weights.leave(readers), weights.refill(readers);
}

extern "C" __global__ void __launch_bounds__(128 * kMaxWarpgroups, 1) chain(const __grid_constant__ Params p) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), warpgroup = warp / 4;
  Cursor cursor(p);
  const u32 tiles = cursor.count();
  allow_next_kernel();
  if (blockIdx.x >= tiles) return wait_for_previous_kernel();

  // In each round the blocks' first warpgroups take a tile each, then their second, and so on
  const u32 round_tiles = gridDim.x * p.warpgroups;
  WeightRing weights(p, (tiles - blockIdx.x + round_tiles - 1) / round_tiles);
  if (warp == 0) weights.fill();
  __syncthreads();

  const Buffer buffer(p, warpgroup);
  float* hoisted = reinterpret_cast<float*>(dynamic_shared() + p.column_values_offset) + warpgroup * kColumnValueCount;
  const int first_stages = p.first.taps * (kIsGrouped ? 1 : kBands / kStageBands);
  cursor.advance(blockIdx.x + warpgroup * gridDim.x);
  Tile tile;
#pragma unroll 1
  for (u32 leader = blockIdx.x; leader + warpgroup * gridDim.x < tiles; leader += round_tiles) {
    const bool is_first = leader == blockIdx.x, is_new_item = tile.move_to(p, cursor);
    int at_work = 1;
#pragma unroll
    for (int other = 1; other < kMaxWarpgroups; ++other)
      at_work += other < p.warpgroups && leader + other * gridDim.x < tiles;
    wait_for_previous_kernel();

    // Load
    const auto get_ready = [&] {
      buffer.synchronise();
      if (!is_new_item) return;
      hoist_column_values<Epilogue>(p, tile.item, 0, kChannels, hoisted);
      if (kIsPair) hoist_column_values<Between>(p, tile.item, 0, kChannels, hoisted + kBetweenValues);
      hoist_column_values<Activation>(p, tile.item, 0, kChannels, hoisted + kInputValues);
      buffer.synchronise();
    };
    InputLoader(p, tile, buffer, (warp + warpgroup) % 4, hoisted + kInputValues).run(get_ready);
    buffer.publish();
    cursor.advance(round_tiles);
    if (leader + warpgroup * gridDim.x + round_tiles < tiles) prefetch_input(p, cursor);

    // Multiply. The first time, a warpgroup lets the next one start after `head_start` taps.
    const Patch patch(p, tile);
    TileEpilogue epilogue(p, patch);
    if (!kIsPair) epilogue.load_ahead();
    if (kPrefetchesOperands) epilogue.prefetch(kIsPair ? 0 : Epilogue::kAhead);
    Accumulators sums;
    const int signalling_tap = is_first && warpgroup + 1 < at_work ? p.head_start : -1;
    if (kWeightsStay && is_first) weights.wait_for(0, first_stages);
    barrier_sync_if(is_first && warpgroup > 0, kStartBarrier + warpgroup - 1, 2 * 128);
    multiply<kIsGrouped>(p, p.first, 0, buffer, weights, 4 * at_work, sums, [&](int tap) {
      barrier_arrive_if(tap == signalling_tap, kStartBarrier + warpgroup, 2 * 128);
    });
    if constexpr (kIsPair) {
      buffer.synchronise();
      store_middle(p, tile, buffer, sums, hoisted + kBetweenValues);
      buffer.publish();
      epilogue.load_ahead();
      if (kWeightsStay && is_first) weights.wait_for(first_stages, p.stages - first_stages);
      multiply<false>(p, p.second, first_stages, buffer, weights, 4 * at_work, sums, [](int) {});
    }

    // Store
    const auto take = [&](int step, Octet& octet) { take_octet(sums, step, octet); };
    if constexpr (kMeasured >= 0) {
      buffer.synchronise();
      TileMoments moments(patch, buffer);
      epilogue.run(take, hoisted, [&](int step, const Octet* results) { moments.add(step, results[kMeasured]); });
      moments.write_share(p, tile);
    } else {
      epilogue.run(take, hoisted);
    }
  }
}
