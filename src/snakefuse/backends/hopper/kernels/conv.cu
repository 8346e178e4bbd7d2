// Convolution, transposed convolution and matmul on Hopper's tensor cores, with a fused prologue and epilogue.
//
// One persistent block runs on each SM. Producer warps fill two rings in shared memory, one with input tiles and
// one with weights; consumer warpgroups multiply them with wgmma and run the epilogue from registers.
//
// An input tile is loaded once, with its halo, and serves every tap: a tap is a row offset in the wgmma descriptor.
// So there is no im2col, and dilation is nearly free.
//
// Only a warpgroup's part of the tile, the layouts and the programs are compiled in. The number of warpgroups, lengths,
// channels, taps and constants are arguments.

#include "config.h"  // generated
#include "consumer.cuh"
#include "producer.cuh"

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) conv(const __grid_constant__ Params p) {
  char* const shared = dynamic_shared();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  Ring inputs(shared_address(shared), p.input_ring);
  Ring weights(shared_address(shared), p.weight_ring);
  const Ring second_weight(shared_address(shared), p.second_weight);

  // Set up while the previous kernel drains; touch no tensor until it has
  if (warp == 0) inputs.initialize(kGathersInput ? kGatherWarps : 1, 4 * p.team_size);
  if (warp == 1) weights.initialize(1, 4 * p.team_size);
  if (warp == 3 && kIsUnit) second_weight.initialize(1, 1);
  if (threadIdx.x == 64 && !kGathersInput) prefetch_tensor_map(&p.input_map);
  if (threadIdx.x == 64 && kWeights != Weights::kPacked) prefetch_tensor_map(&p.weight_map);
  const Tiles tiles(p);
  __syncthreads();
  allow_next_kernel();

  if (warp >= kProducerWarps) {
    claim_registers<kConsumerRegisters>();
    consume(p, tiles, inputs, weights, second_weight, shared, warp - kProducerWarps);
  } else {
    yield_registers<kProducerRegisters>();
    if (warp == 0) {
      if (elect_one()) copy_weights(p, tiles, weights, second_weight);
    } else if constexpr (kGathersInput) {
      gather_inputs(p, tiles, inputs, warp - 1);
    } else if (warp == 1) {
      if (elect_one()) copy_inputs(p, tiles, inputs);
    }
  }
}
