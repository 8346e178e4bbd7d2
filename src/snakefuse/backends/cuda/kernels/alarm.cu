// Checks values, and writes nothing unless one is wrong. See protocol.Alarms.

#include "programs.cuh"  // generated

enum Check { kFinite, kEqual, kWithin };

template <class Value>
struct Params {
  const Value* values;
  const i64* places;
  const Value *least, *most;  // for kEqual the first is what is expected
  int* flag;
  i64 count, bit;
  i64 bounds, repeats;  // the values go round so many bounds, each for so many in a row
};

template <class Value>
bool is_wrong(const Params<Value>& p, i64 index) {
  if constexpr (kCheck == kFinite) {
    return !isfinite(to_float(p.values[index]));
  } else if constexpr (kCheck == kEqual) {
    return p.values[p.places[index]] != p.least[index];
  } else {
    const u32 bound = static_cast<u32>(index) / static_cast<u32>(p.repeats) % static_cast<u32>(p.bounds);
    return p.values[index] < p.least[bound] || p.values[index] > p.most[bound];
  }
}

extern "C" __global__ void __launch_bounds__(256) alarm(const __grid_constant__ Params<Element> p) {
  wait_for_previous_kernel();
  bool has_found = false;
#pragma unroll 4
  for (i64 index = blockIdx.x * 256 + threadIdx.x; index < p.count; index += gridDim.x * 256) has_found |= is_wrong(p, index);

  // All that write it write the same, and the host's memory may take no atomics
  if (has_found) *static_cast<volatile int*>(p.flag) = *static_cast<volatile int*>(p.flag) | p.bit;
}
