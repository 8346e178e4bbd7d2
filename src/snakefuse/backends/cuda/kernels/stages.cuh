// Brings a tile's inputs and weights to shared memory, a stage at a time.
//
// A stage is some taps of one chunk of channels, or all the taps of several chunks. A chunk's input comes with its
// first taps. cp.async keeps two stages on their way; sm_75 has none, and counts on a second block to fill the waits.
#pragma once

#include "tile.cuh"

constexpr bool kCopiesAsync = kArchitecture >= 80;
constexpr int kWeightStages = kCopiesAsync ? 3 : 1;

// 16 bytes to shared memory. Past `bytes` they are zeros.
struct Copy {
  u32 target;
  const char* source;
  u32 bytes;
  bool is_left_out = false;
};

// Four at a time, so that on sm_75 the loads wait together.
template <class Locate>
void copy_four(Locate locate) {
  Copy copies[4];
  uint4 vectors[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    copies[i] = locate(i);
    if (!kCopiesAsync) vectors[i] = copies[i].bytes ? *reinterpret_cast<const uint4*>(copies[i].source) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (copies[i].is_left_out) continue;
    if constexpr (kCopiesAsync) {
      copy_async(copies[i].target, copies[i].source, copies[i].bytes);
    } else {
      store_shared(copies[i].target, vectors[i]);
    }
  }
}

// A band is 32 columns of a slab of weights, and a warp copies it.
constexpr int kBandBytes = 32 * kRowBytes;

inline void copy_band(u32 target, const char* source) {
  target += 16 * lane_index(), source += 16 * lane_index();
  copy_four([&](int i) { return Copy{target + 512 * i, source + 512 * i, 16}; });
}

inline void finish_copies() {
  if constexpr (kCopiesAsync) commit_copies(), wait_for_copies<0>();
  __syncthreads();
}

// Steps through a tile's stages.
struct Stage {
  int run, last_run, length;  // of the run, in taps
  int chunk = 0, tap = 0, input_slot = 0, weight_slot = 0;

  Stage(const Params& p, const Tile& tile)
      : run(tile.phase * p.runs_per_phase), last_run(run + p.runs_per_phase - 1), length(p.runs[run].length) {}

  bool exists() const { return length > 0; }
  int taps(const Params& p) const { return min(p.taps_per_stage, length - tap); }
  int chunks(const Params& p) const { return min(p.chunks_per_stage, p.chunks - chunk); }

  u32 inputs(const Params& p) const {
    return shared_address(dynamic_shared()) + input_slot * p.chunks_per_stage * p.chunk_bytes;
  }

  u32 weights(const Params& p) const {
    return shared_address(dynamic_shared()) + p.weights_offset + weight_slot * p.weight_stage_bytes;
  }

  void advance(const Params& p) {
    weight_slot = weight_slot + 1 == kWeightStages ? 0 : weight_slot + 1;
    if ((tap += p.taps_per_stage) < length) return;
    tap = 0, input_slot = input_slot + 1 == p.input_stages ? 0 : input_slot + 1;
    if ((chunk += p.chunks_per_stage) < p.chunks) return;
    chunk = 0, length = run < last_run ? p.runs[++run].length : 0;
  }
};

class Loader {
 public:
  Loader(const Params& p, const Tile& tile, const Warp& warp)
      : p(p), tile(tile), warp(warp), next(p, tile),
        bands(min(p.tile_columns, p.packed_columns - tile.column) / 32), by_bands(bands) {
    const i64 matrix = (p.strides[kWeight].batch ? tile.item : 0) + tile.group;  // it has items or groups, never both
    packed = p.data[kWeight] + (matrix * p.chunks * p.taps * p.packed_columns + tile.column) * kRowBytes;
    if (p.shares_tiles) staged_items = Divider(tile.item_rows + p.halo);
  }

  // Works out once where each staged row starts, in vectors. The block must then meet, before it loads any.
  void locate_rows() const {
#pragma unroll 1
    for (int run = next.run; run <= next.last_run && !kGathersInput; ++run)
#pragma unroll 1
      for (int row = threadIdx.x; row < p.staged_rows; row += blockDim.x) {
        const Site at = source_of(run, row);
        const i64 start = at.batch * p.strides[kInput].batch + at.row * p.strides[kInput].row + at.column;
        starts_of(run)[row] = at.width ? static_cast<u64>(start) / kPerVector<Element> : kPaddingRow;
      }
  }

  void start_weights() const {
    Stage stage = next;
#pragma unroll 1
    for (int count = 1; count < kWeightStages && stage.exists(); ++count, stage.advance(p)) copy_weights(stage);
  }

  void start_inputs() {
#pragma unroll 1
    for (int count = 1; count < kWeightStages; ++count) load_next(false);
  }

  // Returns once the oldest stage has landed, and the one before it is being filled again.
  void wait_for_stage() {
    if constexpr (kCopiesAsync) wait_for_copies<kCopiesAsync ? kWeightStages - 2 : 0>();
    __syncthreads();
    load_next(true);
    if constexpr (!kCopiesAsync) __syncthreads();
  }

 private:
  void load_next(bool with_weights) {
    if (next.exists()) {
      if (with_weights) copy_weights(next);
      if (next.tap == 0 && kGathersInput) gather_inputs(next);
      if (next.tap == 0 && !kGathersInput) copy_inputs(next);
      next.advance(p);
    }
    if constexpr (kCopiesAsync) commit_copies();
  }

  // They are already the image that is read: see pack.cu. Columns past the last are stale, and never stored.
  void copy_weights(const Stage& stage) const {
    const TapRun& run = p.runs[stage.run];
    const int first = stage.chunk * p.taps + run.first_tap + stage.tap * p.tap_step;
    const int count = stage.chunks(p) * stage.taps(p) * bands;
    const u32 target = stage.weights(p);
#pragma unroll 1
    for (int index = threadIdx.x / 32; index < count; index += blockDim.x / 32) {
      const int slab = by_bands.of(index), band = index - slab * bands, chunk = run.by_length.of(slab);
      const int packed_slab = first + chunk * p.taps + (slab - chunk * run.length) * p.tap_step;
      copy_band(target + slab * p.tile_columns * kRowBytes + band * kBandBytes,
                packed + static_cast<i64>(packed_slab * p.packed_columns + 32 * band) * kRowBytes);
    }
  }

  // Where a staged row comes from. Its width is 0 if it is padding, and else 1.
  Site source_of(int run, int staged_row) const {
    const int later = staged_items.of(tile.row + staged_row);
    const int row = tile.row + staged_row - later * (tile.item_rows + p.halo);
    const int source = padding_source<kPadding>(p.runs[run].offset + row * p.input_step, p.input_rows);
    const bool exists = tile.item + later < p.batch && static_cast<u32>(source) < static_cast<u32>(p.input_rows);
    return {tile.item + later, source, tile.group * p.channels, exists};
  }

  u32* starts_of(int run) const {
    return reinterpret_cast<u32*>(dynamic_shared() + p.starts_offset) + (next.last_run - run) * p.staged_rows;
  }

  // The warps of one depth take a chunk, four lanes to a row.
  void copy_inputs(const Stage& stage) const {
    const int first_row = 8 * warp.place + lane_index() / 4, rows_apart = 8 * p.down * p.across;
    const u32* starts = starts_of(stage.run);
#pragma unroll 1
    for (int chunk = warp.depth; chunk < stage.chunks(p); chunk += p.deep) {
      const int vector = 4 * (stage.chunk + chunk) + lane_index() % 4;
      const u32 bytes = min(max(p.channels * static_cast<int>(sizeof(Element)) - 16 * vector, 0), 16);
      const char* first = p.data[kInput] + (bytes ? 16 * vector : 0);
      u32 target = swizzled(stage.inputs(p) + chunk * p.chunk_bytes + first_row * kRowBytes + lane_index() % 4 * 16);
#pragma unroll 1
      for (int row = first_row; row < p.staged_rows; row += 4 * rows_apart, target += 4 * rows_apart * kRowBytes)
        copy_four([&](int i) {
          const bool is_staged = row + i * rows_apart < p.staged_rows;
          const u32 start = is_staged ? starts[row + i * rows_apart] : kPaddingRow;
          const bool exists = start != kPaddingRow;
          return Copy{target + i * rows_apart * kRowBytes, first + u64{exists ? start : 0} * 16, exists ? bytes : 0,
                      !is_staged};
        });
    }
  }

  // With ordinary loads, for a prologue or rows that are not aligned. The prologue runs once for each sample of the
  // tile, not once for each tap. Padding stays zero, whatever the prologue makes of a zero.
  void gather_inputs(const Stage& stage) const {
    constexpr int kOctets = kChunk / 8, kVectors = 4 / kOctets;
#pragma unroll 1
    for (int chunk = 0; chunk < stage.chunks(p); ++chunk) {
      const int octet = threadIdx.x % kOctets, channel = (stage.chunk + chunk) * kChunk + 8 * octet;
      float column_values[8][Prologue::kColumnValues + 1];
#pragma unroll
      for (int e = 0; e < 8; ++e)
        Prologue::hoist(p, tile.item, tile.group * p.channels + min(channel + e, p.channels - 1), column_values[e]);
#pragma unroll 1
      for (int row = threadIdx.x / kOctets; row < p.staged_rows; row += blockDim.x / kOctets) {
        Site at = source_of(stage.run, row);
        at.column += channel, at.width *= p.channels - channel;
        InputReader samples;
        Prologue::Operands operands;
        samples.load(p, kInput, at), operands.load(p, at);
        Octet results;
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          Prologue::apply(p, samples[e], column_values[e], operands, e, &results[e]);
          results[e] = e < at.width ? results[e] : 0.0f;
        }
        const u32 target = stage.inputs(p) + chunk * p.chunk_bytes + row * kRowBytes + 16 * kVectors * octet;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) store_shared(swizzled(target + 16 * v), round_vector<Element>(results + 4 * v));
      }
    }
  }

  static constexpr u32 kPaddingRow = ~0u;

  const Params& p;
  const Tile& tile;
  const Warp& warp;
  Stage next;
  const int bands;  // that the tile has
  const Divider by_bands;
  const char* packed;
  Divider staged_items;
};
