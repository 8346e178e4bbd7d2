// See ledger.cuh.

#include "ledger.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) step_store(const __grid_constant__ Ledger p) {
  const Share share(p);
  const int row = share.row;
  wait_for_previous_kernel();

  // NaN that came with its input is no fault of fp16's
  const bool is_spoilt = p.fact(kIsSpoilt, row), is_excused = p.fact(kHadNan, row) || p.fact(kIsGivenNan, row);
  const bool overflows = p.fact(kIsTaken, row) && ((is_spoilt && !is_excused) || p.fact(kIsTooQuiet, row));
  const i64 target = overflows ? p.spare : p.fact(kSlot, row);
  if (share.segment) {
    if (target != p.spare) copy_segment(p.history(target, *share.segment), share.newest(p), share.segment->count);
    return;
  }

  Audio* audio = p.audio + row * p.channels * p.most_samples;
  share.for_each_sample(p, [&](u32 place, Audio sample) { audio[place] = overflows ? Audio{} : sample; });
  if (share.number > 0 || threadIdx.x > 0) return;
  p.fact(kTarget, row) = target;
  p.samples[row] = overflows || p.fact(kIsWrong, row) ? -1 : share.samples;
  if (target == p.spare) return;
  const bool has_nan = p.may_overflow ? (is_spoilt && is_excused) || p.fact(kHoldsNan, row) : p.fact(kHadNan, row);
  p.counters[target] = {!p.is_flush(), p.fact(kFramesBefore, row) + p.fact(kFrames, row), p.fact(kSeed, row), has_nan,
                        p.fact(kClock, row) + p.fact(kQuanta, row)};
}
