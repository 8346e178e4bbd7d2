// A chain's weights pass through one ring, which all the block's warpgroups read, each at its own pace.
//
// A stage is a few bands of one tap, and a tile takes `stages` of them. If the ring holds them all, they stay. Else the
// last warp to leave a stage refills it, so no warp is set aside for that, nor its registers.
#pragma once

#include "chain_tile.cuh"

constexpr u32 kSlabBytes = kColumns * kRowBytes, kStageBytes = kStageBands * kSlabBytes;
constexpr u32 kRingOffset = 1024;  // before it, each stage has a barrier and a count of the warps that have left

class WeightRing {
 public:
  WeightRing(const Params& p, int rounds)
      : p(p), refills_(rounds * p.stages - p.ring_stages), next_stage_(p.ring_stages) {}

  // Called by a whole warp, one lane to a stage. Settled weights need not wait for the previous kernel.
  void fill() const {
    if (lane_index() >= p.ring_stages) return;
    mbarrier_init(barrier(lane_index()), 1);
    *reinterpret_cast<u32*>(dynamic_shared() + 16 * lane_index() + 8) = 0;
    fence_async_proxy();
    copy(lane_index(), lane_index());
  }

  // If they stay: waits for these stages, a lane for each.
  void wait_for(int first, int count) const {
    mbarrier_wait(barrier(first + min(lane_index(), count - 1)), 0);
    __syncwarp();
  }

  // A stage, as the start of a descriptor.
  static u32 start_of(int slot) { return descriptor_start(data(0)) + slot * (kStageBytes / 16); }

  // The next stage's start, once it has landed.
  u32 enter() {
    mbarrier_wait(barrier(entering_), parity_);
    const u32 start = start_of(entering_);
    const bool wraps = entering_ + 1 == p.ring_stages;
    entering_ = wraps ? 0 : entering_ + 1;
    parity_ ^= wraps;
    return start;
  }

  // The oldest stage that this warp has entered, of which so many warps are readers. `refill` must follow, and is best
  // put off until the count is back.
  void leave(int readers) { left_before_ = count_warp(barrier(leaving_) + 8, readers - 1); }

  void refill(int readers) {
    if (__any_sync(kAllLanes, left_before_ == readers - 1) && refills_ > 0 && elect_one()) copy(leaving_, next_stage_);
    leaving_ = leaving_ + 1 == p.ring_stages ? 0 : leaving_ + 1;
    next_stage_ = next_stage_ + 1 == p.stages ? 0 : next_stage_ + 1;
    --refills_;
  }

 private:
  static u32 barrier(int slot) { return shared_address(dynamic_shared()) + 16 * slot; }
  static u32 data(int slot) { return shared_address(dynamic_shared()) + kRingOffset + slot * kStageBytes; }

  void copy(int slot, int stage) const {
    mbarrier_arrive_expecting(barrier(slot), kStageBytes);
    copy_bytes(data(slot), p.data[kWeight] + stage * kStageBytes, kStageBytes, barrier(slot));
  }

  const Params& p;
  int refills_, next_stage_, entering_ = 0, leaving_ = 0;
  u32 parity_ = 0, left_before_;
};
