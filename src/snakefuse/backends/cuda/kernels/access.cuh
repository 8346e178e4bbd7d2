// How programs read operands and write outputs. A thread works on an octet: eight adjacent columns of one row.
#pragma once

#include "numbers.cuh"
#include "tensors.cuh"

using Octet = float[8];

struct Site {
  int batch, row, column;
  int width;  // how many of the octet's columns exist: none or fewer if the row does not

  template <class T>
  T* in(const Tensors& p, int slot) const {
    const Strides& strides = p.strides[slot];
    return reinterpret_cast<T*>(p.data[slot]) + batch * strides.batch + row * strides.row;
  }

  // Of adjacent columns. A pitch that is compiled in makes most addresses mere offsets.
  template <class T>
  T* octet_in(const Tensors& p, int slot) const {
    if constexpr (kKnownPitch == 0) return in<T>(p, slot) + column;
    return Site{batch}.in<T>(p, slot) + column + i64{row} * kKnownPitch;
  }
};

// Readers. Each keeps what it loaded unconverted, so that nothing waits for the load until the value is used.

// An operand that is the same on every row.
template <class T = float>
float load_column_value(const Tensors& p, int slot, int batch, int column) {
  const Strides& strides = p.strides[slot];
  return to_float(reinterpret_cast<const T*>(p.data[slot])[batch * strides.batch + column * strides.column]);
}

// An operand that is the same in every column.
template <class T>
struct RowValue {
  T value;

  void load(const Tensors& p, int slot, const Site& at) { value = at.width > 0 ? *at.in<T>(p, slot) : T{}; }
  float operator[](int) const { return to_float(value); }
};

// Any strides.
template <class T>
struct Strided {
  T values[8];

  void load(const Tensors& p, int slot, const Site& at) {
    const i64 stride = p.strides[slot].column;
    load(at.in<T>(p, slot) + at.column * stride, at.width, stride);
  }

  void load(const T* first, int width, i64 stride = 1) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = e < width ? first[e * stride] : T{};
  }

  float operator[](int e) const { return to_float(values[e]); }

  void copy_to(T* first, int width) const {
#pragma unroll
    for (int e = 0; e < 8; ++e)
      if (e < width) first[e] = values[e];
  }

  static void store(const Tensors& p, int slot, const Site& at, const Octet& octet) {
    const i64 stride = p.strides[slot].column;
    T* first = at.in<T>(p, slot) + at.column * stride;
#pragma unroll
    for (int e = 0; e < 8; ++e)
      if (e < at.width) first[e * stride] = from_float<T>(octet[e]);
  }
};

// Whole, aligned octets of 16-bit or 32-bit floats, moved 16 bytes at a time.
template <class T>
struct Aligned {
  static constexpr int kVectors = sizeof(T) / 2;
  uint4 vectors[kVectors];

  void load(const Tensors& p, int slot, const Site& at) { load(at.octet_in<T>(p, slot), at.width); }

  void load(const T* first, int width) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = width > 0 ? reinterpret_cast<const uint4*>(first)[v] : uint4{};
  }

  static void prefetch(const Tensors& p, int slot, const Site& at) {
    prefetch_to_l2_if(at.width > 0, at.octet_in<T>(p, slot));
  }

  float operator[](int e) const { return element_of<T>(vectors[e / kPerVector<T>], e % kPerVector<T>); }

  void copy_to(T* first, int width) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      if (width > 0) reinterpret_cast<uint4*>(first)[v] = vectors[v];
  }

  static void store(const Tensors& p, int slot, const Site& at, const Octet& octet) {
    T* first = at.octet_in<T>(p, slot);
    uint4 vectors[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = round_vector<T>(octet + 4 * v);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      // With a known pitch the compiler splits a plain store in four. Elsewhere a plain one takes fewer registers.
      if constexpr (kKnownPitch > 0) store_global_if(at.width > 0, first + 4 * v, vectors[v]);
      if (kKnownPitch == 0 && at.width > 0) reinterpret_cast<uint4*>(first)[v] = vectors[v];
    }
  }

  // The octet is two sums for each of four results: see gates.py.
  template <class Gate>
  static void store_gated(const Tensors& p, int slot, const Site& at, const Octet& octet) {
    float results[4];
#pragma unroll
    for (int e = 0; e < 4; ++e) Gate::apply(p, octet[e], nullptr, {{octet[4 + e]}}, e, &results[e]);
    const u64 four = round_pair<T>(results[0], results[1]) | u64{round_pair<T>(results[2], results[3])} << 32;
    if (at.width > 0) *reinterpret_cast<u64*>(at.in<T>(p, slot) + at.column / 2) = four;
  }
};

enum class Padding { kZeros, kReflect, kReplicate, kCircular };

// The sample that padding repeats at `position`. It stays out of range where the padding is zeros.
template <Padding kPadding>
int padding_source(int position, int length) {
  if (kPadding == Padding::kReflect) return position < 0 ? -position : min(position, 2 * (length - 1) - position);
  if (kPadding == Padding::kReplicate) return min(max(position, 0), length - 1);
  if (kPadding == Padding::kCircular) return position + (position < 0 ? length : position >= length ? -length : 0);
  return position;
}

// Sums. A warp writes partial sums to a row of their own, the `share`; the host adds the shares up.

struct SumSite {
  int share;
  int columns;                    // how many of the octet's columns exist, whatever the row
  bool is_first_row, is_last_row;  // of this thread
};

inline float* partial_sums(const Tensors& p, int slot, const Site& at, const SumSite& sum) {
  return Site{at.batch, sum.share}.in<float>(p, slot);
}

// Over time, for convolutions. Lanes four apart hold the same columns.
inline void sum_down(const Tensors& p, int slot, const Site& at, const SumSite& sum, const Octet& terms,
                     Octet& totals) {
#pragma unroll
  for (int e = 0; e < 8; ++e) totals[e] = (sum.is_first_row ? 0.0f : totals[e]) + (at.width > 0 ? terms[e] : 0.0f);
  if (!sum.is_last_row) return;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) totals[e] += __shfl_xor_sync(kAllLanes, totals[e], distance);
    if (lane_index() < 4 && e < sum.columns) partial_sums(p, slot, at, sum)[at.column + e] = totals[e];
  }
}

// Over columns, for matmuls. Four adjacent lanes hold the same row.
inline void sum_across(const Tensors& p, int slot, const Site& at, const SumSite& sum, const Octet& terms, Octet&) {
  float total = 0.0f;
#pragma unroll
  for (int e = 0; e < 8; ++e) total += e < at.width ? terms[e] : 0.0f;
  total += __shfl_xor_sync(kAllLanes, total, 1);
  total += __shfl_xor_sync(kAllLanes, total, 2);
  if (lane_index() % 4 == 0 && at.width > 0) partial_sums(p, slot, at, sum)[at.row] = total;
}

// Over a thread's own rows, for a kernel that adds the threads' up itself.
inline void sum_in_thread(const Tensors&, int, const Site& at, const SumSite&, const Octet& terms, Octet& totals) {
#pragma unroll
  for (int e = 0; e < 8; ++e) totals[e] += at.width > 0 ? terms[e] : 0.0f;
}
