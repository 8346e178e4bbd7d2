// The part of a kernel's argument that programs read. launch.py writes the same layout.
#pragma once

#include "config.h"  // generated
#include "ptx.cuh"

struct Strides {
  i64 batch, row, column;
};

struct Tensors {
  const int* lengths;  // of a ragged launch: the extent, then each item's output rows. See protocol.Ragged.
  const int* input_lengths;  // the same for x
  char* data[kTensors];
  Strides strides[kTensors];
  float constants[kConstants / 2 * 2 + 2];  // never none, and a whole number of 8 bytes
};

// Of a kernel that sums over time. Each `strip_rows` of an item leave a share in the last tensor, for add_up.cu.
struct Shares : Tensors {
  int columns, strip_rows;
  int phases;  // so many strips take turns, row by row
};
