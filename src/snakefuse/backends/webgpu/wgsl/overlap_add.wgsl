// The end of an inverse STFT: x holds one frame in each row, and each thread gathers one sample.

//% include "tensors.wgsl"
//% include "numbers.wgsl"

const THREADS = {{ threads }};

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let row = block.y * THREADS + i32(thread);
  if row >= extent() { return; }

  let sample = row + params.start;
  var sum = 0.0;
  var envelope = 0.0;
  var frame = min(sample / params.hop, input_length_of(block.x) - 1);
  for (; frame >= 0 && sample - frame * params.hop < params.n_fft; frame--) {
    let place = sample - frame * params.hop;
    let weight = load_window(vec3i(0, 0, place)).x;
    sum = fma(load_x(vec3i(block.x, frame, place)).x, weight, sum);
    envelope = fma(weight, weight, envelope);
  }
//% if divides
  sum /= max_of(envelope, params.smallest_envelope);
//% endif
  store_output0(vec3i(block.x, row, 0), vec4f(sum * params.scale), 1);
}
