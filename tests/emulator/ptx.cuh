// CUDA on the host, in the place of backends/cuda/kernels/ptx.cuh: the same functions, and the builtins that kernels use.
//
// Each thread is a fiber, which runs until it meets others at a barrier or a warp-wide instruction. Shared memory starts
// as NaN. An asynchronous copy spoils its target at once, and lands only when it is waited for.
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(16) uint4 {
  u32 x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct Index {
  u32 x;
};

// fibers.cpp
extern Index threadIdx, blockIdx, blockDim, gridDim;
char* dynamic_shared();
char* shared_at(u32 address, u32 bytes);
int __syncthreads_or(int value);
void barrier_sync(int name, int threads);
u64 load_relaxed(const u64* address);
void copy_async(u32 target, const void* source, u32 bytes);
void commit_copies();
void wait_for_copies(int pending);
u64 exchange(u64 own, int lane);
void load_matrices(u32 (&words)[4], u32 row);
void multiply(float (&d)[4], const u32* a, const u32* b, int halves, char type);
float half_to_float(u16 bits);
u32 half_pair(float low, float high);
u32 bfloat_pair(float low, float high);

#ifdef ARCHITECTURE

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static
#define __sinf sinf
#define __cosf cosf

constexpr u32 kAllLanes = ~0u;
constexpr int kArchitecture = ARCHITECTURE;

template <class To, class From>
To bits_as(From value) {
  To result{};
  memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

template <class T>
T __shfl_sync(u32, T value, int lane) {
  return bits_as<T>(exchange(bits_as<u64>(value), lane));
}

template <class T>
T __shfl_xor_sync(u32, T value, int distance) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32 ^ distance);
}

inline bool __all_sync(u32, bool value) {
  for (int distance = 1; distance < 32; distance *= 2) value &= __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= ((u64{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return decltype(a + b)(a) < decltype(a + b)(b) ? a : b;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return decltype(a + b)(a) > decltype(a + b)(b) ? a : b;
}

inline void __syncwarp() { exchange(0, 0); }
inline void __syncthreads() { __syncthreads_or(0); }
inline float __uint_as_float(u32 bits) { return bits_as<float>(bits); }
inline u32 __float_as_uint(float value) { return bits_as<u32>(value); }
inline u32 __umulhi(u32 a, u32 b) { return u64{a} * b >> 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline void atomicMax(int* address, int value) { *address = max(*address, value); }

inline int lane_index() { return threadIdx.x % 32; }
inline void allow_next_kernel() {}
inline void wait_for_previous_kernel() {}
inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2_if(bool, const void*) {}
inline void store_global_if(bool condition, void* address, uint4 value) {
  if (condition) *static_cast<uint4*>(address) = value;
}
inline void store_relaxed(u64* address, u64 word) { *address = word; }
inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - dynamic_shared(); }
inline uint4 load_shared(u32 address) { return *reinterpret_cast<uint4*>(shared_at(address, 16)); }
inline void store_shared(u32 address, uint4 value) { *reinterpret_cast<uint4*>(shared_at(address, 16)) = value; }
inline u32 round_to_tf32(u32 bits) { return (bits & 0x7F800000) == 0x7F800000 ? bits : (bits + 0x1000) & ~0x1FFFu; }

template <int kPending>
void wait_for_copies() {
  wait_for_copies(kPending);
}

inline void copy_async_if(bool condition, u32 target, const void* source) {
  if (condition) copy_async(target, source, 16);
}

#define SNAKEFUSE_MMA(name, type)                                             \
  inline void name(float (&d)[4], const u32 (&a)[4], u32 first, u32 second) { \
    const u32 b[] = {first, second};                                          \
    multiply(d, a, b, 2, type);                                               \
  }                                                                           \
  inline void name(float (&d)[4], u32 upper, u32 lower, u32 b) {              \
    const u32 a[] = {upper, lower};                                           \
    multiply(d, a, &b, 1, type);                                              \
  }

SNAKEFUSE_MMA(mma_halves, 'h')
SNAKEFUSE_MMA(mma_bfloats, 'b')
SNAKEFUSE_MMA(mma_tf32, 't')

template <class Argument>
void call(void (*kernel)(Argument), const void* bytes, u32 size) {
  if (size != (sizeof(Argument) + 7) / 8 * 8) fprintf(stderr, "an argument of %u bytes for %zu\n", size, sizeof(Argument)), abort();
  kernel(*static_cast<const Argument*>(bytes));
}

#endif
