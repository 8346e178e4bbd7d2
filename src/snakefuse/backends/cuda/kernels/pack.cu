// Lays a weight out as the convolutions' shared memory holds it, so that a plain copy fetches a stage:
//
//     [group or batch item][chunk of channels][tap][column, padded to 32][channel in the chunk]
//
// Rows are swizzled as TMA would swizzle them. Within each 32, columns are permuted so that the accumulators of one
// thread are eight adjacent output channels. The layout is the same for every tile.

#include "config.h"      // generated: kChunk
#include "programs.cuh"  // generated: Source, Element

struct Params {
  const Source* source;
  uint4* packed;
  i64 slab_stride, tap_stride, column_stride, channel_stride;
  u32 vectors, taps, columns, packed_columns, channels, chunks;
};

extern "C" __global__ void __launch_bounds__(256) pack(const __grid_constant__ Params p) {
  constexpr int kWidth = kPerVector<Element>, kVectors = kChunk / kWidth;
  allow_next_kernel();

  // Neighbouring threads take neighbouring taps, which are neighbours in torch's layout
  u32 index = blockIdx.x * 256 + threadIdx.x;
  if (index >= p.vectors) return;
  const int vector = index % kVectors;
  const int tap = (index /= kVectors) % p.taps;
  const int row = (index /= p.taps) % p.packed_columns;
  const int chunk = (index /= p.packed_columns) % p.chunks;
  const i64 slab = index / p.chunks;

  const int column = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
  const int channel = chunk * kChunk + kWidth * vector;
  const Source* first = p.source + slab * p.slab_stride + tap * p.tap_stride + column * p.column_stride;

  wait_for_previous_kernel();
  float values[kWidth];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    const bool exists = column < p.columns && channel + e < p.channels;
    values[e] = exists ? to_float(first[(channel + e) * p.channel_stride]) : 0.0f;
  }

  const int swizzle = row * kVectors / 8 % kVectors;
  const i64 packed_row = ((slab * p.chunks + chunk) * p.taps + tap) * p.packed_columns + row;
  p.packed[packed_row * kVectors + (vector ^ swizzle)] = round_vector<Element>(values);
}
