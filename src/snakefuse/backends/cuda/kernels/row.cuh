// For the kernels that reduce over a row's channels: kLanes threads take a row, and each an octet of every kLanes.
#pragma once

#include "programs.cuh"  // generated

constexpr int kThreads = 256;

struct Rows : Tensors {
  int batch, rows, columns;
  float eps;
};

struct Row {
  int item, row;
  bool exists, is_live;  // within the extent, and within the item

  explicit Row(const Rows& p) {
    const u32 index = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
    item = min(index / p.rows, p.batch - 1u), row = index - item * p.rows;
    exists = row < min(p.lengths[0], p.rows), is_live = exists && row < p.lengths[1 + item];
  }

  Site site(const Rows& p, int octet, bool is_wanted) const {
    const int column = 8 * (octet * kLanes + threadIdx.x % kLanes);
    return {item, row, column, is_wanted ? p.columns - column : 0};
  }
};
