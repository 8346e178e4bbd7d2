// The argument of the four kernels that keep a step's books, and what they share. backends/steps.py says what its
// fields are, and runtime/streaming/step.py is the same in torch's calls.
//
//     step_check     which rows are in order; beside that, their histories go to the kernels' buffers
//     step_place     which are taken, and the tables that the model's kernels read
//     step_inspect   after those kernels, which rows are no longer finite
//     step_store     the audio, and the state of the rows that went well
#pragma once

#include "programs.cuh"  // generated

constexpr int kThreads = 256, kSegment = 4 * kThreads;

enum Fact {
  kIsWrong, kIsTaken, kSlot, kSource, kTarget, kFramesBefore, kSeed, kHadNan, kClock, kFrames, kPosition, kQuanta,
  kIsGivenNan, kIsTooQuiet, kIsSpoilt, kHoldsNan
};

struct Counters {
  i64 is_open, frames, seed, has_nan, clock;
};

struct LengthRule {
  i64 slope, offset, edges;  // the last is -1 unless the length is cut to those
};

struct EdgeRule {
  i64 first_row, rate, extra_rows;
};

struct CursorRule {
  i64 first_row, rate, size, block;
};

struct Chunk {
  float* values;
  i64 channels, rows, rate;
  const float *least, *most;
  double floor;
};

// A block's share of a history, in vectors of 16 bytes.
struct Segment {
  i64 place, count;  // in a slot's histories
  i64 first_start, first_stride, last_start, last_stride, last_step;
  i64 start, pitch, channels, itemsize, exponent;  // within its history, and which of its bits to look at
};

struct Ledger {
  const i64 *index, *start, *frames;
  i64 most_frames, most_quanta;
  Counters* counters;
  uint4* histories;
  const int* is_stale;
  i64 spare, draws_noise, may_overflow;
  i64 first_frame, quantum, least_quanta, first_sample, rate;
  const LengthRule* length_rules;
  const EdgeRule* edge_rules;
  const CursorRule* cursor_rules;
  const i64 *end_rules, *unplanned;
  uint4* arena;
  int* lengths;
  float *edges, *cursors;
  const Audio* result;
  i64* facts;
  bool* any_wrong;
  Audio* audio;
  i64* samples;

  const Segment* segments;
  i64 segment_count, rows, length_count, edge_count, cursor_count, unplanned_count;
  i64 history_words, lengths_stride, edges_stride, cursors_stride, result_stride, result_pitch, channels, most_samples;
  Chunk chunks[kChunks];
  i64 is_all_or_none;

  bool is_flush() const { return most_frames < 0; }
  i64& fact(Fact which, int row) const { return facts[which * rows + row]; }
  i64 slot_of(int row) const { return index[row] >= 0 && index[row] < spare ? index[row] : spare; }
  uint4* history(i64 slot, const Segment& segment) const { return histories + slot * history_words / 2 + segment.place; }

  i64 consumed(i64 given) const {
    const i64 quanta = quantum == 1 ? given - first_frame : (given - first_frame) / quantum;
    return quanta >= least_quanta ? quanta : 0;
  }

  // The length that a signal has after so many frames. Signal 0 is the output, and then come those of the edges.
  i64 end_of(int signal, i64 given) const {
    const i64* rule = end_rules + signal * (1 + quantum);
    return given > 0 ? rule[0] * (given / quantum) + rule[1 + given % quantum] : 0;
  }
};

// What a block has of a row after the model's kernels: a segment of its histories, or else some of its samples.
struct Share {
  int row, number;
  const Segment* segment;
  i64 skipped, samples;  // of the result's rows

  explicit Share(const Ledger& p) : row(blockIdx.x % static_cast<u32>(p.rows)), number(blockIdx.x / static_cast<u32>(p.rows)) {
    const int segments = p.is_flush() ? 0 : p.segment_count;
    segment = number < segments ? p.segments + number : nullptr, number -= segments;
    const i64 first = p.fact(kPosition, row) * p.rate + p.first_sample;
    i64 end = first + p.fact(kQuanta, row) * p.rate;
    if (p.is_flush()) end = min(end, p.end_of(0, p.fact(kFramesBefore, row)));
    skipped = max(-first, 0ll), samples = max(end - first - skipped, 0ll);
  }

  const uint4* newest(const Ledger& p) const {
    return p.arena + segment->last_start + row * segment->last_stride + p.fact(kQuanta, row) * segment->last_step;
  }

  // Calls visit(place in the row's audio, sample) for each of its own.
  template <class Visit>
  void for_each_sample(const Ledger& p, Visit visit) const {
    const u32 count = p.channels * p.most_samples;
#pragma unroll
    for (u32 i = 0; i < kSegment; i += kThreads) {
      const u32 place = number * kSegment + i + threadIdx.x;
      if (place >= count) break;
      const u32 channel = place / static_cast<u32>(p.most_samples), time = place - channel * p.most_samples;
      visit(place, time < samples ? p.result[row * p.result_stride + (skipped + time) * p.result_pitch + channel] : Audio{});
    }
  }
};

inline void copy_segment(uint4* target, const uint4* source, int count) {
  uint4 vectors[kSegment / kThreads];
#pragma unroll
  for (int i = 0; i < kSegment / kThreads; ++i) vectors[i] = source[min(i * kThreads + static_cast<int>(threadIdx.x), count - 1)];
#pragma unroll
  for (int i = 0; i < kSegment / kThreads; ++i)
    if (i * kThreads + static_cast<int>(threadIdx.x) < count) target[i * kThreads + threadIdx.x] = vectors[i];
}
