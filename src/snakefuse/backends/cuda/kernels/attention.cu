// Attention on tensor cores, with an online softmax. A block takes a few queries of one head, and its warps take turns
// at the keys, 16 at a time. Their sums meet at the end.
//
// Nothing passes through shared memory on the way in. A product over channels does not depend on their order, so each
// lane loads whole vectors, and takes them for the channels that mma expects of it. The values' channels are likewise
// dealt out so that a lane's are adjacent.

#include "keys.cuh"
#include "mma.cuh"

constexpr int kOctets = (kHeadWidth + 63) / 64;  // that a lane has of each half of a key, and of a value
constexpr int kPadded = 64 * kOctets, kQueries = 16 * kBlocks;
constexpr int kPitch = kPadded + 4;  // of a row of sums in shared memory, which ends with its peak and its total

using Frequencies = float[kOctets][8];

inline u32 word_of(const Aligned<Element>& octet, int index) { return word_of(octet.vectors[0], index); }

inline u32 word_of(const Strided<Element>& octet, int index) {
  return octet.values[2 * index].bits | u32{octet.values[2 * index + 1].bits} << 16;
}

// A lane's quarter of a query or a key.
struct Halves {
  InputReader first[kOctets], second[kOctets];

  void load(const Element* head, bool exists) {
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const int column = 32 * o + lane_index() % 4 * 8;
      first[o].load(head + column, exists ? kFirstHalf - column : 0);
      second[o].load(head + kFirstHalf + column, exists ? kSecondHalf - column : 0);
    }
  }

  void rotate(int row, const Frequencies& frequencies, u32 (&words)[8 * kOctets]) const {
#pragma unroll
    for (int pair = 0; pair < 4 * kOctets; ++pair) {
      const int o = pair / 4;
      words[2 * pair] = word_of(first[o], pair % 4), words[2 * pair + 1] = word_of(second[o], pair % 4);
      if constexpr (kHasRotary) {
        float turned[2][2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int e = pair % 4 * 2 + i;
          const float angle = row * frequencies[o][e], cos = __cosf(angle), sin = __sinf(angle);
          turned[0][i] = first[o][e] * cos - second[o][e] * sin, turned[1][i] = second[o][e] * cos + first[o][e] * sin;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) words[2 * pair + half] = round_pair<Element>(turned[half][0], turned[half][1]);
      }
    }
  }
};

// A lane's share of 16 keys and their values.
struct Slice {
  Halves keys[2];
  InputReader values[4][kOctets];

  static int row_of(int index) { return index / 2 * 8 + lane_index() % 4 * 2 + index % 2; }

  void load(const Keys& all, int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + 8 * half + lane_index() / 4;
      keys[half].load(all.key(row), row < all.end);
    }
#pragma unroll
    for (int index = 0; index < 4; ++index)
#pragma unroll
      for (int o = 0; o < kOctets; ++o) {
        const int row = first + row_of(index), column = 64 * o + lane_index() / 4 * 8;
        values[index][o].load(all.value(row) + column, row < all.end ? kHeadWidth - column : 0);
      }
  }
};

// Of 16 queries. A lane has two rows, eight apart.
struct Queries {
  u32 words[2][8 * kOctets];
  int row, first_seen[2], after_seen[2];
  float peak[2] = {-infinity(), -infinity()}, total[2] = {}, sums[8 * kOctets][4] = {};

  void load(const Keys& keys, int first, const Frequencies& frequencies) {
    row = first + lane_index() / 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Halves query;
      query.load(keys.query(row + 8 * r), row + 8 * r < keys.queries);
      query.rotate(row + 8 * r, frequencies, words[r]);
      first_seen[r] = keys.first_seen(row + 8 * r), after_seen[r] = keys.after_seen(row + 8 * r);
    }
  }

  void attend(const Keys& all, int first, const u32 (&keys)[2][8 * kOctets], const Slice& slice) {
    float scores[2][4] = {};
#pragma unroll
    for (int w = 0; w < 8 * kOctets; w += 2)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        mma<Element>(scores[half], {words[0][w], words[1][w], words[0][w + 1], words[1][w + 1]},
                     {keys[half][w], keys[half][w + 1]});

    u32 weights[4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float own[4], highest = peak[r];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int key = first + Slice::row_of(index);
        own[index] = all.score(scores[index / 2][2 * r + index % 2], key - row - 8 * r);
        own[index] = key >= first_seen[r] && key < after_seen[r] ? own[index] : -infinity();
        highest = fmaxf(highest, own[index]);
      }
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 2));
      const float shift = shift_for(highest), decay = fast_exp2(peak[r] - shift);
      peak[r] = highest, total[r] *= decay;
#pragma unroll
      for (int index = 0; index < 4; ++index) total[r] += own[index] = fast_exp2(own[index] - shift);
      weights[r] = round_pair<Element>(own[0], own[1]), weights[2 + r] = round_pair<Element>(own[2], own[3]);
#pragma unroll
      for (int c = 0; c < 8 * kOctets; ++c) sums[c][2 * r] *= decay, sums[c][2 * r + 1] *= decay;
    }

#pragma unroll
    for (int c = 0; c < 8 * kOctets; ++c) {
      const auto pair = [&](int index) {
        const u32 low = word_of(slice.values[index][c / 8], c % 8 / 2), high = word_of(slice.values[index + 1][c / 8], c % 8 / 2);
        return __byte_perm(low, high, c % 2 ? 0x7632 : 0x5410);
      };
      mma<Element>(sums[c], weights, {pair(0), pair(2)});
    }
  }

  void share(const Keys& keys, float* rows) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      total[r] += __shfl_xor_sync(kAllLanes, total[r], 1);
      total[r] += __shfl_xor_sync(kAllLanes, total[r], 2);
      if (row + 8 * r >= keys.queries) continue;
      float* own = rows + (row + 8 * r) * kPitch;
#pragma unroll
      for (int c = 0; c < 8 * kOctets; c += 4)
#pragma unroll
        for (int i = 2 * r; i < 2 * r + 2; ++i)
          *reinterpret_cast<float4*>(own + c / 8 * 64 + (lane_index() % 4 * 2 + i % 2) * 8 + c % 8) = {
              sums[c][i], sums[c + 1][i], sums[c + 2][i], sums[c + 3][i]};
      if (lane_index() % 4 == 0) own[kPadded] = peak[r], own[kPadded + 1] = total[r];
    }
  }
};

// One thread, one octet of the result.
inline void merge(const Params& p, const Keys& keys, const float* shared, int row, int column) {
  const int warps = row < keys.queries ? blockDim.x / 32 : 0;
  float peak = -infinity(), total = 0.0f;
  Octet sums = {};
  for (int warp = 0; warp < warps; ++warp) peak = fmaxf(peak, shared[(warp * kQueries + row) * kPitch + kPadded]);
  for (int warp = 0; warp < warps; ++warp) {
    const float* own = shared + (warp * kQueries + row) * kPitch;
    const float weight = fast_exp2(own[kPadded] - shift_for(peak));
    total += weight * own[kPadded + 1];
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[e] += weight * own[column + e];
  }
  const float scale = warps ? divide(1.0f, total) : 0.0f;
#pragma unroll
  for (int e = 0; e < 8; ++e) sums[e] *= scale;
  Writer::store(p, kOutput, {keys.item, keys.top + row, keys.head * kHeadWidth + column, kHeadWidth - column}, sums);
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) attention(const __grid_constant__ Params p) {
  allow_next_kernel();
  const Keys keys(p, kQueries);
  const int keys_apart = blockDim.x / 2;
  int first = keys.start + threadIdx.x / 32 * 16;
  Slice next;
  if (kLoadsAhead) next.load(keys, first);
  Frequencies frequencies;
#pragma unroll
  for (int i = 0; i < 8 * kOctets; ++i) frequencies[i / 8][i % 8] = frequency_of(p, i / 8 * 32 + lane_index() % 4 * 8 + i % 8);
  Queries queries[kBlocks];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) queries[block].load(keys, 16 * block, frequencies);

#pragma unroll 1
  for (; first < keys.end; first += keys_apart) {
    if (!kLoadsAhead) next.load(keys, first);
    const Slice slice = next;
    if (kLoadsAhead) next.load(keys, first + keys_apart);
    u32 rotated[2][8 * kOctets];
#pragma unroll
    for (int half = 0; half < 2; ++half) slice.keys[half].rotate(first + 8 * half + lane_index() / 4, frequencies, rotated[half]);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) queries[block].attend(keys, first, rotated, slice);
  }

  keys.keep();
  float* const shared = reinterpret_cast<float*>(dynamic_shared());
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) queries[block].share(keys, shared + threadIdx.x / 32 * kQueries * kPitch);
  __syncthreads();
  for (int index = threadIdx.x; index < keys.rows * (kPadded / 8); index += blockDim.x)
    merge(p, keys, shared, index / (kPadded / 8), index % (kPadded / 8) * 8);
}
