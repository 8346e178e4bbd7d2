// A ring of stages in shared memory, and one thread's place in it.
#pragma once

#include "params.cuh"

// Each stage has two barriers: `full` flips when its data has landed, `empty` when a team has read it. Where two
// blocks share a ring, they take turns to copy a stage to both, and a stage is empty when both have read it.
class Ring {
 public:
  Ring(u32 shared, const RingLayout& layout) : shared_(shared), layout_(layout) {}

  // Called by a whole warp, one lane to a stage.
  void initialize(int producers, int consumers) const {
    if (lane_index() < layout_.stages) {
      mbarrier_init(full(lane_index()), producers);
      mbarrier_init(empty(lane_index()), consumers * (layout_.is_shared ? 2 : 1));
    }
    fence_async_proxy();
  }

  u32 data() const { return shared_ + layout_.offset + stage_ * layout_.stage_bytes; }
  u32 full_barrier() const { return full(stage_); }
  u32 empty_barrier() const { return empty(stage_); }

  void wait_until_full() const { mbarrier_wait(full(stage_), lap_ & 1); }
  void wait_until_empty() const { mbarrier_wait(empty(stage_), ~lap_ & 1); }

  bool is_shared() const { return layout_.is_shared; }

  // Readies the stage for `bytes`, and says whether this block is the one to copy them.
  bool expect(u32 bytes) const {
    wait_until_empty();
    mbarrier_arrive_expecting(full(stage_), bytes);
    return !is_shared() || (stage_ + lap_) % 2 == rank_in_pair();
  }

  // Called by a whole warp, with a stage's empty barrier, or 0 for none.
  void release(u32 barrier) const {
    mbarrier_arrive_if((barrier != 0) & (lane_index() == 0), barrier);
    mbarrier_arrive_in_block_if((barrier != 0) & (lane_index() == 0) & is_shared(), barrier, rank_in_pair() ^ 1);
  }

  void advance() {
    if (++stage_ == layout_.stages) stage_ = 0, ++lap_;
  }

  void skip(u32 count) {
    stage_ += count;
    lap_ += stage_ / layout_.stages;
    stage_ %= layout_.stages;
  }

 private:
  u32 full(u32 stage) const { return shared_ + layout_.barrier_offset + 16 * stage; }
  u32 empty(u32 stage) const { return full(stage) + 8; }

  const u32 shared_;
  const RingLayout& layout_;
  u32 stage_ = 0, lap_ = 0;
};
