// Checks values, and writes nothing unless one is wrong. See protocol.Alarms.

#include "programs.cuh"  // generated

template <class Value>
struct ParamsOf {
  const Value* values;
  const i64* places;
  const Value* expected;
  int* flag;
  i64 count, bit;
};

template <class Value>
void check(const ParamsOf<Value>& p) {
  bool is_wrong = false;
#pragma unroll 4
  for (i64 index = blockIdx.x * 256 + threadIdx.x; index < p.count; index += gridDim.x * 256) {
    if constexpr (kComparesSamples) {
      is_wrong |= p.values[p.places[index]] != p.expected[index];
    } else {
      is_wrong |= !isfinite(to_float(p.values[index]));
    }
  }
  // All that write it write the same, and the host's memory may take no atomics
  if (is_wrong) *static_cast<volatile int*>(p.flag) = *static_cast<volatile int*>(p.flag) | p.bit;
}

extern "C" __global__ void __launch_bounds__(256) alarm(const __grid_constant__ ParamsOf<Element> p) {
  wait_for_previous_kernel();
  check(p);
}
