// A tile's sum and sum of squares over time, taken from the epilogue's results. add_up.cu makes the moments of them.
//
// A warp sums in fp32 about its first row, so a large mean costs no digits, and then goes on in doubles.
#pragma once

#include "chain_tile.cuh"

class TileMoments {
 public:
  // The warps meet in the buffer, which the tensor cores must have done with.
  TileMoments(const Patch& patch, const Buffer& buffer)
      : patch_(patch), buffer_(buffer), of_warps_(*reinterpret_cast<OfWarps*>(buffer.data())) {
#pragma unroll
    for (int step = 0; step < kThreadRows; ++step) count_ += __popc(__ballot_sync(kAllLanes, patch.is_live(step))) / 4;
  }

  // Steps come in order, from an unrolled loop.
  void add(int step, const Octet& values) {
    if (step % kThreadRows == 0) {
#pragma unroll
      for (int e = 0; e < 8; ++e)
        centres_[e] = __shfl_sync(kAllLanes, values[e], lane_index() % 4), deviations_[e] = squares_[e] = 0.0f;
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float deviation = patch_.is_live(step) ? values[e] - centres_[e] : 0.0f;
      deviations_[e] += deviation, squares_[e] += deviation * deviation;
    }
    if (step % kThreadRows == kThreadRows - 1) finish_band(column_in_part(step) + lane_index() / 4);
  }

  void write_share(const Params& p, const Tile& tile) const {
    buffer_.synchronise();
    double* share = Site{tile.item, tile.number}.in<double>(p, kTensors - 1);
#pragma unroll
    for (int first = 0; first < kChannels; first += 128) {
      const int column = min(first + static_cast<int>(threadIdx.x % 128), kChannels - 1);
#pragma unroll
      for (int plane = 0; plane < 2; ++plane) {
        const auto& of = of_warps_[plane];
        share[plane * kChannels + column] = (of[0][column] + of[1][column]) + (of[2][column] + of[3][column]);
      }
    }
  }

 private:
  using OfWarps = double[2][4][kColumns];

  // Eight lanes hold the same octet. At each exchange a lane hands over half its columns, and so ends with one.
  void finish_band(int column) {
#pragma unroll
    for (int half = 4; half > 0; half /= 2) {
      const bool is_upper = lane_index() & 4 * half;
      const auto fold = [&](float lower, float upper) {
        return (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, 4 * half);
      };
#pragma unroll
      for (int e = 0; e < half; ++e) {
        centres_[e] = is_upper ? centres_[e + half] : centres_[e];
        deviations_[e] = fold(deviations_[e], deviations_[e + half]);
        squares_[e] = fold(squares_[e], squares_[e + half]);
      }
    }
    const int warp = threadIdx.x % 128 / 32;
    const double centre = count_ ? centres_[0] : 0.0f, total = count_ * centre + deviations_[0];
    of_warps_[0][warp][column] = total;
    of_warps_[1][warp][column] = squares_[0] + centre * (total + deviations_[0]);
  }

  const Patch& patch_;
  const Buffer& buffer_;
  OfWarps& of_warps_;
  Octet centres_, deviations_, squares_;
  int count_ = 0;  // of the warp's rows
};
