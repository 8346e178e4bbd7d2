// See ledger.cuh. A row's first block checks it, and its others load its histories.

#include "ledger.cuh"

struct Findings {
  int has_stray_code = 0, has_nan = 0, is_too_quiet = 0;
};

// It also zeroes what lies past the row's frames.
inline void check_chunk(const Chunk& chunk, int row, i64 frames, Findings& found) {
  const int count = chunk.channels * chunk.rows, given = chunk.rate ? min(max(frames, 0ll) * chunk.rate, chunk.rows) : 1;
  float* values = chunk.values + static_cast<i64>(row) * count;
  bool has_sound = false, is_loud = false;
  for (int index = threadIdx.x; index < count; index += kThreads) {
    const int channel = index / static_cast<int>(chunk.rows);
    if (index - channel * chunk.rows >= given) {
      values[index] = 0.0f;
      continue;
    }
    const float value = values[index];
    if (chunk.least) found.has_stray_code |= !(value >= chunk.least[channel] && value <= chunk.most[channel]);
    found.has_nan |= value != value, has_sound |= value != 0.0f, is_loud |= !(fabsf(value) < static_cast<float>(chunk.floor));
  }
  if (chunk.floor > 0) found.is_too_quiet |= __syncthreads_or(has_sound) & !__syncthreads_or(is_loud);
}

// SplitMix64, as runtime/streaming/noise.py has it.
inline u64 next_seed(u64 seed) {
  seed += 0x9E3779B97F4A7C15;
  seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9;
  return (seed ^ seed >> 27) * 0x94D049BB133111EB;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) step_check(const __grid_constant__ Ledger p) {
  allow_next_kernel();
  const int row = blockIdx.x % static_cast<u32>(p.rows), number = blockIdx.x / static_cast<u32>(p.rows);
  wait_for_previous_kernel();
  const i64 slot = p.slot_of(row), frames = p.frames[row];
  const bool starts = p.start[row];
  if (number > 0) {
    const Segment& segment = p.segments[number - 1];
    uint4* target = p.arena + segment.first_start + row * segment.first_stride;
    return copy_segment(target, p.history(starts ? p.spare + 1 : slot, segment), segment.count);
  }

  const Counters before = p.counters[slot];
  bool is_wrong = slot == p.spare || frames < 0 || frames > max(p.most_frames, 0ll) || (starts ? *p.is_stale : !before.is_open);
  for (int other = threadIdx.x; other < p.rows; other += kThreads) is_wrong |= other != row && p.index[other] == slot;
  for (int i = threadIdx.x; i < p.unplanned_count && p.is_flush(); i += kThreads) is_wrong |= p.unplanned[i] == before.frames;
  Findings found;
#pragma unroll
  for (int index = 0; index < kChunks; ++index) check_chunk(p.chunks[index], row, frames, found);
  is_wrong = __syncthreads_or(is_wrong | found.has_stray_code);
  found.has_nan = __syncthreads_or(found.has_nan);
  if (threadIdx.x > 0) return;

  // As if no other row could stop it
  const bool is_taken = p.index[row] != -1 && !is_wrong;
  const i64 given = starts ? 0 : before.frames, position = p.consumed(given);
  i64 quanta = p.consumed(given + frames) - position;
  if (p.is_flush()) {
    const i64 last = max((p.end_of(0, given) - p.first_sample + p.rate - 1) / p.rate, p.least_quanta);
    quanta = min(max(last - position, 0ll), p.most_quanta);
  }
  p.fact(kIsWrong, row) = p.index[row] != -1 && is_wrong;
  p.fact(kFramesBefore, row) = given, p.fact(kPosition, row) = position, p.fact(kClock, row) = before.clock;
  p.fact(kSeed, row) = starts && p.draws_noise ? next_seed(before.seed) : before.seed;
  p.fact(kHadNan, row) = !starts && before.has_nan, p.fact(kIsGivenNan, row) = found.has_nan;
  p.fact(kIsTooQuiet, row) = found.is_too_quiet, p.fact(kIsSpoilt, row) = 0;
  p.samples[row] = is_taken ? quanta : 0;  // until step_place has seen them all
}
