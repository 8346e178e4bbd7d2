// A warp's products, from shared memory. A slab is one tap of one chunk of channels.
#pragma once

#include "mma.cuh"
#include "tile.cuh"

// Where a lane's rows start in a chunk: the one that it names to ldmatrix in each block, or else its own two.
struct Rows {
  u32 offsets[kBlocks][kUsesTensorCores ? 1 : 2];

  template <class Staged>
  Rows(const Warp& warp, Staged staged_row) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      if constexpr (kUsesTensorCores) {
        offsets[block][0] = staged_row(warp.row + 16 * block + lane_index() % 16) * kRowBytes + lane_index() / 16 * 16;
      } else {
        offsets[block][0] = staged_row(warp.row_of(2 * block)) * kRowBytes;
        offsets[block][1] = staged_row(warp.row_of(2 * block + 1)) * kRowBytes;
      }
  }
};

// The same for its first column in a slab.
inline u32 first_column(const Warp& warp) {
  const int lane = lane_index();
  if constexpr (!kUsesTensorCores) return (warp.column + lane % 4 * 2) * kRowBytes;
  return swizzled((warp.column + lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16);
}

inline float (&quartet(Accumulators& sums, int block, int column))[4] {
  return reinterpret_cast<float(&)[4]>(sums[block][column / 2]);
}

// Half a slab of a warp's rows and columns, in registers.
struct Fragments {
  u32 a[kBlocks][4], b[kColumns / 16][4];

  void load(const Rows& rows, u32 inputs, u32 weights, int half) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) load_matrices(a[block], swizzled(inputs + rows.offsets[block][0]) ^ 32 * half);
#pragma unroll
    for (int pair = 0; pair < kColumns / 16; ++pair) load_matrices(b[pair], (weights ^ 32 * half) + 16 * pair * kRowBytes);
  }

  void multiply(Accumulators& sums) {
#pragma unroll
    for (int i = 0; i < kIsSame<Element, float> * 4 * kBlocks; ++i) a[i / 4][i % 4] = round_to_tf32(a[i / 4][i % 4]);
#pragma unroll
    for (int i = 0; i < kIsSame<Element, float> * kColumns / 4; ++i) b[i / 4][i % 4] = round_to_tf32(b[i / 4][i % 4]);
#pragma unroll
    for (int column = 0; column < kColumns; column += 8)
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const u32* own = &b[column / 16][column / 4 % 4];
        mma<Element>(quartet(sums, block, column), a[block], {own[0], own[1]});
      }
  }
};

// For exact fp32, and for bf16 on sm_75. Each thread makes the sums that mma would have left it.
inline void multiply_plainly(const Rows& rows, u32 inputs, u32 weights, Accumulators& sums) {
#pragma unroll 1
  for (int offset = 0; offset < kRowBytes; offset += 16) {
    uint4 a[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      a[row] = load_shared(swizzled(inputs + rows.offsets[row / 2][row % 2 * !kUsesTensorCores] + offset));
#pragma unroll
    for (int column = 0; column < kColumns / 4; ++column) {
      const uint4 b = load_shared(swizzled(weights + offset) + (column / 2 * 8 + column % 2) * kRowBytes);
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row)
#pragma unroll
        for (int e = 0; e < kPerVector<Element>; ++e)
          sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2] +=
              element_of<Element>(a[row], e) * element_of<Element>(b, e);
    }
  }
}

inline void clear(Accumulators& sums) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[block][i] = 0.0f;
}

// Leaves the whole sums with the warps at depth 0. It takes the start of shared memory, and always the same order.
inline void add_up_depths(const Warp& warp, Accumulators& sums) {
  if (kDeep == 1) return;
  constexpr int kQuartets = kBlocks * kColumns / 8;
  const auto shares_of = [&](int depth) {
    const int index = (depth - 1) * kDown * kAcross + warp.place;
    return reinterpret_cast<float4*>(dynamic_shared()) + index * kQuartets * 32 + lane_index();
  };
  __syncthreads();
  if (warp.depth > 0) {
#pragma unroll
    for (int index = 0; index < kQuartets; ++index) {
      const auto& own = quartet(sums, index % kBlocks, index / kBlocks * 8);
      shares_of(warp.depth)[32 * index] = {own[0], own[1], own[2], own[3]};
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int depth = 1; depth < kDeep && warp.depth == 0; ++depth)
#pragma unroll
    for (int index = 0; index < kQuartets; ++index) {
      auto& own = quartet(sums, index % kBlocks, index / kBlocks * 8);
      const float4 share = shares_of(depth)[32 * index];
      own[0] += share.x, own[1] += share.y, own[2] += share.z, own[3] += share.w;
    }
}
