// The PTX instructions that the kernels use, one to a function. Where sm_75 lacks one, others stand in.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kAllLanes = ~0u;
constexpr int kArchitecture = __CUDA_ARCH__ / 10;

inline int lane_index() { return threadIdx.x % 32; }

// Programmatic dependent launch: a kernel starts while the one before it drains. Until it has waited, it may read
// only the lengths and settled weights, and write nothing.

inline void allow_next_kernel() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

inline void wait_for_previous_kernel() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Global memory

inline void prefetch_to_l2_if(bool condition, const void* address) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p prefetch.global.L2 [%1];}" ::"r"(u32{condition}), "l"(address));
}

inline void store_global_if(bool condition, void* address, uint4 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}"
               ::"r"(u32{condition}), "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
}

inline void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// A word that passes between blocks while they run.
inline u64 load_relaxed(const u64* address) {
  u64 word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

inline void store_relaxed(u64* address, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

// Shared memory

inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char shared[];
  return shared;
}

inline u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

inline uint4 load_shared(u32 address) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w) : "r"(address) : "memory");
  return value;
}

inline void store_shared(u32 address, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
}

// Four matrices of eight rows of 16 bytes. Each lane names one row.
inline void load_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

// From sm_80 on. It writes 16 bytes: so many from the source, and then zeros.
inline void copy_async(u32 target, const void* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes));
}

inline void copy_async_if(bool condition, u32 target, const void* source) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16;}"
               ::"r"(u32{condition}), "r"(target), "l"(source));
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

inline void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Conversions. A pair is two values in one word.

inline float half_to_float(u16 bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

inline u32 half_pair(float low, float high) {
  u32 pair;
  if constexpr (kArchitecture >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

inline u32 bfloat_pair(float low, float high) {
  if constexpr (kArchitecture >= 80) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    const auto to_even = [](float value) {
      const u32 bits = __float_as_uint(value);
      return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return to_even(low) | to_even(high) << 16;
  }
}

inline u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Tensor cores: see mma.cuh.

#define SNAKEFUSE_MMA(name, shape_and_types)                                                                    \
  inline void name(float (&d)[4], const u32 (&a)[4], u32 first, u32 second) {                                   \
    asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"            \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(first), "r"(second));                                 \
  }

#define SNAKEFUSE_SHORT_MMA(name, shape_and_types)                                                              \
  inline void name(float (&d)[4], u32 upper, u32 lower, u32 b) {                                                \
    asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"                     \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                        \
        : "r"(upper), "r"(lower), "r"(b));                                                                      \
  }

SNAKEFUSE_MMA(mma_halves, "m16n8k16.row.col.f32.f16.f16.f32")
SNAKEFUSE_MMA(mma_bfloats, "m16n8k16.row.col.f32.bf16.bf16.f32")
SNAKEFUSE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
SNAKEFUSE_SHORT_MMA(mma_halves, "m16n8k8.row.col.f32.f16.f16.f32")
SNAKEFUSE_SHORT_MMA(mma_bfloats, "m16n8k8.row.col.f32.bf16.bf16.f32")
