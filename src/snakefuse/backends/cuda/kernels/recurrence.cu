// An LSTM or a GRU over all its rows in one launch. See ir/ops/recurrence.py.
//
// A warp owns a unit, with that unit's weights in registers if they fit. After each row every block needs every unit's
// output. Each goes through global memory in one word with the row's number, so a reader that sees the number has the
// value too, and there is no barrier across the grid. Two buffers take turns, since no block can get two rows ahead.

#include "programs.cuh"  // generated

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kGates = kIsGru ? 3 : 4, kQuads = (kUnits + 127) / 128, kPadded = 128 * kQuads;
constexpr int kItems = kPadded < 256 ? 8 : 2048 / kPadded;  // at a time
constexpr int kInput = 0, kWeight = 1, kBias = 2, kInitial = 2 + kIsGru, kOutput = kInitial + kHasState;
constexpr int kFinal = kOutput + 1, kMailbox = kTensors - 2, kState = kTensors - 1;

struct Params : Tensors {
  int batch;
};

inline u64* mailbox(const Params& p, int step, int item) {
  return reinterpret_cast<u64*>(p.data[kMailbox]) + (step % 2 * p.batch + item) * static_cast<i64>(kUnits);
}

// The mailbox starts as zeros, so steps are numbered from 1 there.
inline void post(const Params& p, int step, int item, int unit, float value) {
  store_relaxed(mailbox(p, step, item) + unit, static_cast<u64>(step + 1) << 32 | __float_as_uint(value));
}

inline void collect(const Params& p, int step, int item, int items, float* outputs) {
  constexpr int kInFlight = (kItems * kUnits + kThreads - 1) / kThreads;
  const u64* first = mailbox(p, step, item) + threadIdx.x;
  const int count = items * kUnits - threadIdx.x;
  u64 words[kInFlight];
  for (bool is_early = true; is_early;) {
    is_early = false;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      words[i] = i * kThreads < count ? load_relaxed(first + i * kThreads) : static_cast<u64>(step + 1) << 32;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) is_early |= static_cast<int>(words[i] >> 32) != step + 1;
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int index = i * kThreads + threadIdx.x;
    if (i * kThreads < count) outputs[index / kUnits * kPadded + index % kUnits] = __uint_as_float(words[i]);
  }
}

// A lane's four weights of each 128.
inline float4 weights_of(const Params& p, int unit, int gate, int quad) {
  const float* row = reinterpret_cast<const float*>(p.data[kWeight]) + (gate * kUnits + unit) * p.strides[kWeight].column;
  const int first = 128 * quad + 4 * lane_index();
  const auto at = [&](int column) { return column < kUnits ? row[column] : 0.0f; };
  return {at(first), at(first + 1), at(first + 2), at(first + 3)};
}

// What one item brings to one unit at one row. Lane i has the ith item's.
struct Cell {
  Element given[kGates];
  float hidden, memory;

  void load(const Params& p, int item, int row, int unit) {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) given[gate] = Site{item, row}.in<Element>(p, kInput)[gate * kUnits + unit];
    const float* state = Site{item}.in<float>(p, kState) + unit;
    hidden = state[0], memory = state[kUnits];
  }

  void advance(const Params& p, int unit, const float (&sums)[kGates]) {
    const auto sigmoid = [&](int gate) { return divide(1.0f, 1.0f + expf(-(to_float(given[gate]) + sums[gate]))); };
    if constexpr (kIsGru) {
      const float fresh = tanhf(to_float(given[2]) + sigmoid(0) * (sums[2] + load_column_value(p, kBias, 0, unit)));
      hidden = fresh + sigmoid(1) * (hidden - fresh);
    } else {
      memory = sigmoid(1) * memory + sigmoid(0) * tanhf(to_float(given[2]) + sums[2]);
      hidden = sigmoid(kGates - 1) * tanhf(memory);
    }
  }

  void store(const Params& p, int slot, int item, int unit) const {
    float* state = Site{item}.in<float>(p, slot) + unit;
    state[0] = hidden, state[kUnits] = memory;
  }
};

// It is launched so that all its blocks run at once.
extern "C" __global__ void __launch_bounds__(kThreads, 2) recurrence(const __grid_constant__ Params p) {
  float* const shared = reinterpret_cast<float*>(dynamic_shared());
  const int first_unit = blockIdx.x * kWarps + threadIdx.x / 32, units_apart = gridDim.x * kWarps;
  const int lane = lane_index(), extent = p.lengths[0];
  for (int index = threadIdx.x; index < 2 * kItems * kPadded; index += kThreads) shared[index] = 0.0f;
  float4 kept[kGates][kKeepsWeights ? kQuads : 1];
#pragma unroll
  for (int index = 0; index < kKeepsWeights * kGates * kQuads; ++index)
    kept[index / kQuads][index % kQuads] = weights_of(p, min(first_unit, kUnits - 1), index / kQuads, index % kQuads);

  // Each cell's state stays with one lane
  for (int unit = first_unit; unit < kUnits; unit += units_apart)
    for (int item = lane; item < p.batch && lane < kItems; item += kItems) {
      Cell cell{};
      if constexpr (kHasState) {
        const float* state = Site{item}.in<float>(p, kInitial) + unit;
        cell.hidden = state[0], cell.memory = state[kUnits];
        cell.store(p, kFinal, item, unit);
      }
      cell.store(p, kState, item, unit);
      post(p, 0, item, unit, cell.hidden);
    }
  __syncthreads();

  int turn = 0;
#pragma unroll 1
  for (int step = 0; step < extent; ++step)
#pragma unroll 1
    for (int first_item = 0; first_item < p.batch; first_item += kItems, turn ^= 1) {
      const int row = kIsReversed ? extent - 1 - step : step, items = min(kItems, p.batch - first_item);
      const int item = first_item + min(lane, items - 1), length = p.lengths[1 + item];
      float* const outputs = shared + turn * kItems * kPadded;
      Cell cell;
      if (lane < items && first_unit < kUnits) cell.load(p, item, row, first_unit);
      collect(p, step, first_item, items, outputs);
      __syncthreads();

#pragma unroll 1
      for (int unit = first_unit; unit < kUnits; unit += units_apart) {
        if (!kKeepsWeights && lane < items && unit != first_unit) cell.load(p, item, row, unit);
        float own[kGates] = {};
#pragma unroll 1
        for (int i = 0; i < items; ++i) {
          float sums[kGates] = {};
#pragma unroll(kKeepsWeights ? kQuads : 2)
          for (int quad = 0; quad < kQuads; ++quad) {
            const float4 h = reinterpret_cast<const float4*>(outputs + i * kPadded)[32 * quad + lane];
#pragma unroll
            for (int gate = 0; gate < kGates; ++gate) {
              const float4 w = kKeepsWeights ? kept[gate][kKeepsWeights * quad] : weights_of(p, unit, gate, quad);
              sums[gate] += w.x * h.x + w.y * h.y + w.z * h.z + w.w * h.w;
            }
          }
#pragma unroll
          for (int gate = 0; gate < kGates; ++gate) {
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2)
              sums[gate] += __shfl_xor_sync(kAllLanes, sums[gate], distance);
            own[gate] = lane == i ? sums[gate] : own[gate];
          }
        }
        if (lane < items) {
          if (row < length) cell.advance(p, unit, own);
          post(p, step + 1, item, unit, cell.hidden);
          cell.store(p, kState, item, unit);
          if (kHasState && row == length - 1) cell.store(p, kHasState * kFinal, item, unit);
          Site{item, row}.in<Element>(p, kOutput)[unit] = from_float<Element>(row < length ? cell.hidden : 0.0f);
        }
        if (kKeepsWeights) break;
      }
    }
}
