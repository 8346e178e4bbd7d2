// The sum of one table row for each codebook. See ir/ops/lookup.py.

#include "strip.cuh"

constexpr int kCodes = 0, kTable = 1, kBooks = 2, kOutput = 3;
constexpr int kInFlight = 8;  // books, each of which takes three loads in a row

struct Params : Strips {
  int books;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) lookup(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Strip strip(p);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int row = strip.row; row < strip.end; row += p.down) {
    const float* codes = Site{strip.item, row}.in<float>(p, kCodes);
    Octet total = {};
#pragma unroll 1
    for (int first = 0; first < p.books && row < strip.length; first += kInFlight) {
      int rows[kInFlight];
      TableReader entries[kInFlight];
#pragma unroll
      for (int b = 0; b < kInFlight; ++b) {
        const float* book = Site{0, min(first + b, p.books - 1)}.in<float>(p, kBooks);
        const i64 field = p.strides[kBooks].column;
        const float code = codes[static_cast<int>(book[0])], entry = code + book[3 * field];
        rows[b] = (first + b < p.books) & (code >= book[field]) & (code < book[2 * field]) ? entry : -1.0f;
      }
#pragma unroll
      for (int b = 0; b < kInFlight; ++b) entries[b].load(p, kTable, {0, rows[b], strip.column, rows[b] < 0 ? 0 : strip.width});
#pragma unroll
      for (int b = 0; b < kInFlight; ++b)
#pragma unroll
        for (int e = 0; e < kWidth; ++e) total[e] += entries[b][e];
    }
    Writer::store(p, kOutput, strip.to_write(row), total);
  }
}
