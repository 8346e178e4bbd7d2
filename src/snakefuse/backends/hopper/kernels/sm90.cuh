// Hopper's own PTX instructions, one to a function.
#pragma once

#include "ptx.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

inline bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Registers

template <int kCount>
void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Named barriers

inline void barrier_sync_if(bool condition, int name, int threads) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p bar.sync %1, %2;}"
               ::"r"(u32{condition}), "r"(name), "r"(threads) : "memory");
}

inline void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

inline void barrier_arrive_if(bool condition, int name, int threads) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p bar.arrive %1, %2;}"
               ::"r"(u32{condition}), "r"(name), "r"(threads) : "memory");
}

// A warp adds one to a counter in shared memory, which wraps to zero after `last`. Its first lane gets the old value,
// and the others one that no counter has.
inline u32 count_warp(u32 counter, u32 last) {
  u32 before = ~0u;
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p atom.shared.inc.u32 %0, [%2], %3;}"
               : "+r"(before) : "r"(lane_index()), "r"(counter), "r"(last) : "memory");
  return before;
}

// Barriers in shared memory

inline void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Predicated, since a branch that lanes may take differently would push the main loop out of uniform registers.
inline void mbarrier_arrive_if(bool condition, u32 barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1];}"
               ::"r"(u32{condition}), "r"(barrier) : "memory");
}

inline void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

inline void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry;}"
      ::"r"(barrier), "r"(parity) : "memory");
}

// Tests both at once, which takes no longer than one.
inline void mbarrier_wait_both(u32 first, u32 first_parity, u32 second, u32 second_parity) {
  asm volatile(
      "{.reg .pred a, b; retry: mbarrier.try_wait.parity.shared::cta.b64 a, [%0], %1;"
      " mbarrier.try_wait.parity.shared::cta.b64 b, [%2], %3; and.pred a, a, b; @!a bra retry;}"
      ::"r"(first), "r"(first_parity), "r"(second), "r"(second_parity) : "memory");
}

// Makes ordinary writes to shared memory visible to TMA and wgmma.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies into shared memory

inline void prefetch_tensor_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

inline void copy_bytes(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

// Whatever lies outside the tensor arrives as zeros.
inline void copy_box(u32 target, const TensorMap* map, int first, int second, int third, int fourth, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      ::"r"(target), "l"(map), "r"(first), "r"(second), "r"(third), "r"(fourth), "r"(barrier) : "memory");
}

// Tensor cores. wgmma itself is generated, since its text lists every accumulator.

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of an accumulator across a wgmma fence or wait.
inline void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }
inline void pin(u32& operand) { asm volatile("" : "+r"(operand)::"memory"); }

// In a cluster, a shared address also holds the block's rank, which a descriptor must not.
inline u32 descriptor_start(u32 address) { return (address & 0x3FFFF) / 16; }

// Describes rows of kSwizzle bytes. `start` may lie on any row, because the swizzle is a function of the address, so
// long as the tile itself is aligned to 1024 bytes.
template <int kSwizzle, int kLeadingBytes = 16>
u64 matrix_descriptor(u32 start) {
  constexpr u64 kMode = kSwizzle == 128 ? 1 : 2, kEightRows = 8 * kSwizzle;
  return (kMode << 62) | (kEightRows / 16 << 32) | (start + (kLeadingBytes / 16 << 16));
}
