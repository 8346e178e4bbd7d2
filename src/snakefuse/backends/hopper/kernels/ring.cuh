// A ring of stages in shared memory, and one thread's place in it.
#pragma once

#include "params.cuh"

// Each stage has two barriers: `full` flips when its data has landed, `empty` when a team has read it.
//
// Tensor cores idle while a warpgroup moves to its next stage, so the place is kept as ready-made addresses.
class Ring {
 public:
  Ring(u32 shared, const RingLayout& layout)
      : layout_(layout), first_data_(shared + layout.offset), first_barrier_(shared + layout.barrier_offset) {}

  // Called by a whole warp, one lane to a stage.
  void initialize(int producers, int consumers) const {
    if (lane_index() < layout_.stages) {
      mbarrier_init(full_barrier() + kBarrierStride * lane_index(), producers);
      mbarrier_init(empty_barrier() + kBarrierStride * lane_index(), consumers);
    }
    fence_async_proxy();
  }

  u32 data() const { return data_; }
  u32 full_barrier() const { return barrier_; }
  u32 empty_barrier() const { return barrier_ + 8; }

  void wait_until_empty() const { mbarrier_wait(empty_barrier(), parity_ ^ 1); }

  // Readies the stage for copies of so many bytes.
  void expect(u32 bytes) const {
    wait_until_empty();
    mbarrier_arrive_expecting(full_barrier(), bytes);
  }

  void wait_until_full() const { mbarrier_wait(barrier_, parity_); }

  friend void wait_until_both_full(const Ring& a, const Ring& b) {
    mbarrier_wait_both(a.barrier_, a.parity_, b.barrier_, b.parity_);
  }

  void advance() {
    const bool wraps = barrier_ == last_barrier_;
    data_ = wraps ? first_data_ : data_ + layout_.stage_bytes;
    barrier_ = wraps ? first_barrier_ : barrier_ + kBarrierStride;
    parity_ ^= wraps;
  }

  // By less than two laps.
  void skip(int count) {
    const int ahead = (barrier_ - first_barrier_) / kBarrierStride + count;
    const int laps = (ahead >= layout_.stages) + (ahead >= 2 * layout_.stages), stage = ahead - laps * layout_.stages;
    data_ = first_data_ + stage * layout_.stage_bytes;
    barrier_ = first_barrier_ + stage * kBarrierStride;
    parity_ ^= laps % 2;
  }

 private:
  static constexpr u32 kBarrierStride = 16;

  const RingLayout& layout_;
  const u32 first_data_, first_barrier_, last_barrier_ = first_barrier_ + (layout_.stages - 1) * kBarrierStride;
  u32 data_ = first_data_, barrier_ = first_barrier_, parity_ = 0;
};
