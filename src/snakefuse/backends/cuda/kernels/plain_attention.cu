// Attention for numbers that tensor cores do not take. A warp takes one query, and goes through its keys one by one.

#include "keys.cuh"

constexpr int kPairs = (kFirstHalf + 31) / 32;  // that a lane has: a channel of each half

struct Pairs {
  float first[kPairs], second[kPairs];

  explicit Pairs(const Element* head) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int column = 32 * i + lane_index();
      first[i] = column < kFirstHalf ? to_float(head[column]) : 0.0f;
      second[i] = column < kSecondHalf ? to_float(head[kFirstHalf + column]) : 0.0f;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kMaxThreads) plain_attention(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Keys keys(p, kMaxThreads / 32);
  keys.keep();
  const int row = threadIdx.x / 32;
  if (row >= keys.rows) return;

  float first[kPairs] = {}, second[kPairs] = {}, total = 1.0f;
  if (row < keys.queries) {
    const Pairs query(keys.query(row));
    float peak = -infinity(), frequencies[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) frequencies[i] = frequency_of(p, 32 * i + lane_index());
    const int end = keys.after_seen(row);
#pragma unroll 2
    for (int at = max(keys.first_seen(row), keys.start); at < end; ++at) {
      const Pairs key(keys.key(at)), value(keys.value(at));
      float product = 0.0f;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float angle = (at - row) * frequencies[i];
        const float along = query.first[i] * key.first[i] + query.second[i] * key.second[i];
        const float across = query.second[i] * key.first[i] - query.first[i] * key.second[i];
        product += kHasRotary ? along * cosine(angle) + across * sine(angle) : along;
      }
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) product += __shfl_xor_sync(kAllLanes, product, distance);

      const float score = keys.score(product, at - row), highest = fmaxf(peak, score);
      const float weight = exp2f(score - shift_for(highest)), decay = exp2f(peak - shift_for(highest));
      peak = highest, total = total * decay + weight;
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        first[i] = first[i] * decay + weight * value.first[i], second[i] = second[i] * decay + weight * value.second[i];
    }
  }

  Element* const result = Site{keys.item, keys.top + row}.in<Element>(p, kOutput) + keys.head * kHeadWidth;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const int column = 32 * i + lane_index();
    if (column < kFirstHalf) result[column] = from_float<Element>(divide(first[i], total));
    if (column < kSecondHalf) result[kFirstHalf + column] = from_float<Element>(divide(second[i], total));
  }
}
