// Layer norm and RMS norm: ir/ops/normalise.py has the definition. A workgroup has some rows, and some threads for each.

//% include "tensors.wgsl"
//% include "numbers.wgsl"

const THREADS = {{ threads }};  // of one row
const ROWS = {{ rows }};

var<workgroup> shares: array<f32, THREADS * ROWS>;

fn less(at: vec3i, mean: f32) -> vec4f { return select(vec4f(0), load_x(at) - mean, LANES < vec4i(params.columns - at.z)); }

fn mean_of(share: vec4f, thread: u32) -> f32 {
  workgroupBarrier();
  shares[thread] = dot(share, vec4f(1));
  workgroupBarrier();
  var total = 0.0;
  for (var other = 0u; other < THREADS; other++) { total += shares[thread / THREADS * THREADS + other]; }
  return total / f32(params.columns);
}

@compute @workgroup_size(THREADS * ROWS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let first = vec3i(block.x, block.y * ROWS + i32(thread) / THREADS, i32(thread) % THREADS * 4);
  let exists = first.y < length_of(first.x);
  let end = select(0, params.columns, exists);

  var mean = 0.0;
  var sum = vec4f(0);
//% if is_centred
  for (var at = first; at.z < end; at.z += 4 * THREADS) { sum += less(at, 0.0); }
  mean = mean_of(sum, thread);
  sum = vec4f(0);
//% endif
  for (var at = first; at.z < end; at.z += 4 * THREADS) { sum += less(at, mean) * less(at, mean); }
  let scale = 1 / sqrt_of(mean_of(sum, thread) + params.eps);
  if first.y >= extent() { return; }
  for (var at = first; at.z < params.columns; at.z += 4 * THREADS) {
    let column = vec3i(0, 0, at.z);
    store_output0(at, select(vec4f(0), less(at, mean) * scale * load_gain(column) + load_bias(column), exists), params.columns - at.z);
  }
}
