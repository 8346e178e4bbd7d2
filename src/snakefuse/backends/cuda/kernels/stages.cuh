// Brings a team's inputs and weights to shared memory, a few slabs ahead of its products.
//
// Weights come slab by slab, through one ring. A chunk's input comes with its first tap, through another. The team at
// each depth takes every kDeep-th chunk, and has rings of its own.
//
// sm_75 has no cp.async. There a slab's weights wait in registers while the one before it is multiplied.
#pragma once

#include "tile.cuh"

constexpr bool kCopiesAsync = kArchitecture >= 80;

inline void team_sync(const Warp& warp) {
  if constexpr (kDeep == 1) {
    __syncthreads();
  } else if constexpr (kTeamThreads == 32) {
    __syncwarp();
  } else {
    barrier_sync(1 + warp.depth, kTeamThreads);
  }
}

// The next of so many places in a ring, as offsets.
inline u32 after(u32 offset, u32 step, u32 end) { return offset + step == end ? 0 : offset + step; }

// Steps through a team's slabs. A unit's second product is one more run, after the last of the table's.
struct Slab {
  int run, last_run, length = 0;  // of the run, in taps; none after the last slab
  int chunk, tap = 0;

  Slab(const Params& p, const Tile& tile, const Warp& warp)
      : run(tile.phase * p.runs_per_phase), last_run(run + p.runs_per_phase - 1), chunk(warp.depth) {
    if (chunk < p.chunks) length = p.runs[run].length;
  }

  bool is_second() const { return kIsUnit && run > last_run; }

  void next_chunk(const Params& p) {
    tap = 0;
    if ((chunk += kDeep) < (is_second() ? kTileColumns / kChunk : p.chunks)) return;
    chunk %= kDeep, length = run < last_run ? p.runs[run + 1].length : 0;
    if (length > 0) {
      ++run;
    } else if (kIsUnit && !is_second()) {
      run = last_run + 1, length = p.second_taps;
    }
  }
};

class Loader {
 public:
  Loader(const Params& p, const Tile& tile, const Warp& warp)
      : p(p), tile(tile), next(p, tile, warp), rings(shared_address(dynamic_shared()) + warp.depth * p.team_bytes) {
    const i64 matrix = (p.strides[kWeight].batch ? tile.item : 0) + tile.group;  // it has items or groups, never both
    packed = p.data[kWeight] + (matrix * p.chunks * p.taps * p.packed_columns + tile.column) * kRowBytes + 16 * thread();
    packed_bytes = next.length ? min(kTileColumns, p.packed_columns - tile.column) * kRowBytes - 16 * thread() : 0;
    if (p.shares_tiles) staged_items = Divider(tile.item_rows + p.halo);
    aim();
  }

  u32 inputs() const { return rings; }
  u32 weights() const { return rings + p.weights_offset; }

  // Works out once where each staged row starts, in vectors. The block must then meet, before it loads any.
  void locate_rows() const {
#pragma unroll 1
    for (int run = next.run; run <= next.last_run && !kGathersInput; ++run)
#pragma unroll 1
      for (int row = threadIdx.x; row < p.staged_rows; row += kThreads) {
        const Site at = source_of(run, row);
        const i64 start = at.batch * p.strides[kInput].batch + at.row * p.strides[kInput].row + at.column;
        starts_of(run)[row] = at.width ? static_cast<u64>(start) / kPerVector<Element> : kPaddingRow;
      }
  }

  // Fills the ring of weights, and leaves this loader where it was.
  void start_weights() const {
    Loader ahead = *this;
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) ahead.fetch_weights(), ahead.deposit_weights(), ahead.advance();
  }

  // Fetches the inputs of those same slabs. Each slab is one group of copies.
  void start_inputs() {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) fetch_inputs(), advance();
  }

  // They are already the image that is read: see pack.cu. Columns past the last are stale, and never stored.
  void fetch_weights() {
    const char* source = packed + u64{packed_row} * kRowBytes;
    held_target = weights() + weight_slot + 16 * thread(), held_bytes = packed_bytes;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int offset = 16 * v * kTeamThreads;
      if constexpr (kCopiesAsync) {
        copy_async_if(offset < packed_bytes, held_target + offset, source + offset);
      } else if (offset < packed_bytes) {
        held[v] = *reinterpret_cast<const uint4*>(source + offset);
      }
    }
  }

  void deposit_weights() const {
#pragma unroll
    for (int v = 0; v < kVectors * !kCopiesAsync; ++v)
      if (16 * v * kTeamThreads < held_bytes) store_shared(held_target + 16 * v * kTeamThreads, held[v]);
  }

  void fetch_inputs() {
    if (next.tap == 0 && next.length > 0 && !next.is_second()) {
      if constexpr (kGathersInput) {
        gather_inputs();
      } else {
        copy_inputs();
      }
      input_slot = after(input_slot, p.staged_rows * kRowBytes, p.input_bytes);
    }
    if constexpr (kCopiesAsync) commit_copies();
  }

  void advance() {
    weight_slot = after(weight_slot, kSlabBytes, kStages * kSlabBytes);
    packed_row += (next.is_second() ? 1 : p.tap_step) * p.packed_columns;
    if (++next.tap != next.length) return;
    next.next_chunk(p), aim();
    if (next.length == 0) packed_bytes = 0;
  }

 private:
  static constexpr int kVectors = (kSlabBytes / 16 + kTeamThreads - 1) / kTeamThreads;  // of a thread, in a slab
  static constexpr u32 kPaddingRow = ~0u;

  static int thread() { return threadIdx.x % kTeamThreads; }

  // A second weight follows the first.
  void aim() {
    const int slab = next.is_second() ? p.chunks * p.taps + next.chunk * p.second_taps
                                      : next.chunk * p.taps + p.runs[next.run].first_tap;
    packed_row = slab * p.packed_columns;
  }

  // Where a staged row comes from. Its width is 0 if it is padding, and else 1.
  Site source_of(int run, int staged_row) const {
    const int later = staged_items.of(tile.row + staged_row);
    const int row = tile.row + staged_row - later * (tile.item_rows + p.halo) - kIsUnit * p.second_left;
    const int source = padding_source<kPadding>(p.runs[run].offset + row * p.input_step, p.input_rows);
    const bool exists = tile.item + later < p.batch && static_cast<u32>(source) < static_cast<u32>(p.input_rows);
    return {tile.item + later, source, tile.group * p.channels, exists};
  }

  u32* starts_of(int run) const {
    return reinterpret_cast<u32*>(dynamic_shared() + p.starts_offset) + (next.last_run - run) * p.staged_rows;
  }

  // Four lanes take a row. The tile's own rows are unrolled, and the halo's follow.
  void copy_inputs() const {
    constexpr int kRowsApart = kTeamThreads / 4;
    const int first_row = thread() / 4, vector = 4 * next.chunk + thread() % 4;
    const u32 bytes = min(max(p.channels * static_cast<int>(sizeof(Element)) - 16 * vector, 0), 16);
    const uint4* first = reinterpret_cast<const uint4*>(p.data[kInput]) + (bytes ? vector : 0);
    const u32* starts = starts_of(next.run) + first_row;
    const u32 target = swizzled(inputs() + input_slot + 16 * thread());

    const auto copy = [&](int row, auto& held_rows) {
      constexpr int kCount = sizeof(held_rows) / sizeof(uint4);
      u32 own[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) own[i] = starts[row + i * kRowsApart];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool exists = own[i] != kPaddingRow;
        if constexpr (kCopiesAsync) {
          copy_async(target + (row + i * kRowsApart) * kRowBytes, first + (exists ? own[i] : 0), exists ? bytes : 0);
        } else {
          held_rows[i] = exists && bytes ? first[own[i]] : uint4{};
          if (exists && next.chunk + kDeep < p.chunks) prefetch_to_l1(first + own[i] + 4 * kDeep);  // which shortens its wait
        }
      }
#pragma unroll
      for (int i = 0; i < kCount * !kCopiesAsync; ++i) store_shared(target + (row + i * kRowsApart) * kRowBytes, held_rows[i]);
    };
    constexpr int kOwn = kTileRows / kRowsApart, kTogether = kCopiesAsync || kOwn <= 4 ? kOwn : kOwn / 2;
    uint4 many[kTogether], one[1];
#pragma unroll
    for (int row = 0; row < kTileRows; row += kTogether * kRowsApart) copy(row, many);
#pragma unroll 1
    for (int row = kTileRows; first_row + row < p.staged_rows; row += kRowsApart) copy(row, one);
  }

  // With ordinary loads, for a prologue or rows that are not aligned. The prologue runs once for each sample of the
  // tile, not once for each tap. Padding stays zero, whatever the prologue makes of a zero.
  void gather_inputs() const {
    constexpr int kOctets = kChunk / 8, kOctetVectors = 4 / kOctets;
    const int octet = thread() % kOctets, channel = next.chunk * kChunk + 8 * octet;
    float column_values[8][Prologue::kColumnValues + 1];
#pragma unroll
    for (int e = 0; e < 8; ++e)
      Prologue::hoist(p, tile.item, tile.group * p.channels + min(channel + e, p.channels - 1), column_values[e]);
#pragma unroll 1
    for (int row = thread() / kOctets; row < p.staged_rows; row += kTeamThreads / kOctets) {
      Site at = source_of(next.run, row);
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
      const u32 target = inputs() + input_slot + row * kRowBytes + 16 * kOctetVectors * octet;
#pragma unroll
      for (int v = 0; v < kOctetVectors; ++v) store_shared(swizzled(target + 16 * v), round_vector<Element>(results + 4 * v));
    }
  }

  const Params& p;
  const Tile& tile;
  Slab next;
  const u32 rings;
  u32 input_slot = 0, weight_slot = 0;
  const char* packed;  // this thread's first vector in the matrix
  u32 packed_row;      // of the next slab
  int packed_bytes;    // of a slab, from this thread's first on
  Divider staged_items;
  uint4 held[kVectors];
  u32 held_target;
  int held_bytes = 0;
};
