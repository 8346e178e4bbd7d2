// What the two attention kernels share: their argument, and the keys that some queries of one head can see.
// ir/ops/attention.py has the definition. Rows count from the first of those queries.
//
// In a stream's step, the keys from before x's first row lie in a ring. It has room for x's too, so no block waits.
#pragma once

#include "programs.cuh"  // generated

constexpr int kMaxThreads = 256;
constexpr int kInput = 0, kFrequencies = 1, kSlopes = 1 + kHasRotary, kEdges = kSlopes + kHasSlopes;
constexpr int kCursor = kEdges + 1, kRing = kEdges + 2, kOutput = kTensors - 1;

// A head is taken as two halves, which rotary positions turn into one another.
constexpr int kFirstHalf = (kHeadWidth + 1) / 2, kSecondHalf = kHeadWidth / 2;
constexpr float kLog2e = 1.44269504f;

struct Params : Tensors {
  int heads, key_heads, query_blocks, past, future, block;
  float scale;
};

class Keys {
 public:
  int head, item, top;  // the first query's row
  int queries, rows;    // from there on, that are within the item, and within the extent
  int start, end;

  Keys(const Params& p, int count) : p(p) {
    const int line = blockIdx.x / p.heads;
    head = blockIdx.x % p.heads, item = line / p.query_blocks, top = line % p.query_blocks * count;
    queries = min(p.lengths[1 + item] - top, count), rows = min(p.lengths[0] - top, count);
    column = head / (p.heads / p.key_heads) * kHeadWidth;
    int first = 0, available = p.input_lengths[1 + item];

    // A step's tables and its ring are older than the previous kernel
    in_first_block = top;
    if constexpr (kIsStep) {
      const float *edges = Site{item}.in<float>(p, kEdges), *cursor = Site{item}.in<float>(p, kCursor);
      const int before = p.past + p.block - 1;
      first = static_cast<int>(edges[0]) - before, available = static_cast<int>(edges[1]) - before;
      slot = cursor[0], size = cursor[2], newest = (static_cast<int>(cursor[1]) + top) % size;
      in_first_block += static_cast<int>(cursor[3]);
    }
    in_first_block %= p.block;
    // Not a maximum of two negations: ptxas drops one if it merges that with a third, from sm_90 on
    start = -min(p.past + in_first_block, top - first);
    end = queries > 0 ? min(queries + p.block - 1 + p.future, available - top) : start;
#pragma unroll 1
    for (int row = start + threadIdx.x; kIsStep && row < min(end, -top); row += blockDim.x)
#pragma unroll
      for (int channel = 0; channel < kHeadWidth; channel += 128 / sizeof(Element))
        prefetch_to_l2_if(true, key(row) + channel), prefetch_to_l2_if(true, value(row) + channel);
    wait_for_previous_kernel();
    if constexpr (kHasSlopes) slope = load_column_value(p, kSlopes, 0, head) * kLog2e;
  }

  const Element* query(int row) const { return Site{item, top + row}.in<Element>(p, kInput) + head * kHeadWidth; }

  const Element* key(int row) const {
    if (kIsStep && top + row < 0) return kept(row);
    return Site{item, top + row}.in<Element>(p, kInput) + p.heads * kHeadWidth + column;
  }

  const Element* value(int row) const { return key(row) + p.key_heads * kHeadWidth; }

  // The first key that this query sees. It sees none from `after_seen` on.
  int first_seen(int row) const { return row - (in_first_block + row) % p.block - p.past; }
  int after_seen(int row) const { return min(first_seen(row) + p.past + p.block + p.future, end); }

  // In powers of two.
  float score(float product, int distance) const {
    return product * (p.scale * kLog2e) - (kHasSlopes ? slope * abs(distance) : 0.0f);
  }

  // The block puts its own rows' keys and values in the ring, if it is the first of those that share them.
  void keep() const {
    constexpr int kOctets = (kHeadWidth + 7) / 8;
    const int count = kIsStep && head % (p.heads / p.key_heads) == 0 ? queries * 2 * kOctets : 0;
#pragma unroll 1
    for (int index = threadIdx.x; index < count; index += blockDim.x) {
      const int row = index / (2 * kOctets), width = kHeadWidth - index % kOctets * 8;
      const int place = index / kOctets % 2 * p.key_heads * kHeadWidth + index % kOctets * 8;
      InputReader octet;
      octet.load(key(row) + place, width), octet.copy_to(kept(row) + place, width);
    }
  }

 private:
  Element* kept(int row) const {
    const int place = newest + row;
    return Site{slot, place < 0 ? place + size : place >= size ? place - size : place}.in<Element>(p, kIsStep * kRing) + column;
  }

  const Params& p;
  int column, in_first_block, slot = 0, newest = 0, size = 0;
  float slope = 0.0f;
};

inline float frequency_of(const Params& p, int column) {
  return kHasRotary && column < kSecondHalf ? load_column_value(p, kFrequencies, 0, column) : 0.0f;
}

// A query may have seen no key yet.
inline float shift_for(float peak) { return peak == -infinity() ? 0.0f : peak; }
