// One time step of an LSTM or a GRU: ir/ops/recurrence.py has the definition. The state's two rows are h and c.
//
// A workgroup has one quad of units. Its threads share out the sum over h, and the first one finishes the step.

//% include "tensors.wgsl"
//% include "numbers.wgsl"

const THREADS = {{ threads }};

var<workgroup> shares: array<mat4x4f, THREADS>;  // a column for each gate

fn sigmoids(a: vec4f) -> vec4f { return vec4f(sigmoid_of(a.x), sigmoid_of(a.y), sigmoid_of(a.z), sigmoid_of(a.w)); }
fn tanhs(a: vec4f) -> vec4f { return vec4f(tanh_of(a.x), tanh_of(a.y), tanh_of(a.z), tanh_of(a.w)); }
fn recalled(at: vec3i) -> vec4f { return select(vec4f(0), load_state(at), params.has_past != 0); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let length = length_of(block.x);
  let is_live = params.step < length;
  let at = vec3i(block.x, select(params.step, length - 1 - params.step, is_live && {{ is_reversed | lower }}), block.z * 4);

  var s = mat4x4f();
  for (var other = i32(thread); other < select(0, params.units, is_live); other += THREADS) {
    let h = recalled(vec3i(at.x, 0, other)).x;
//% for gate in range(gates)
    s[{{ gate }}] += h * load_weight(vec3i(0, other, {{ gate }} * params.units + at.z));
//% endfor
  }
  shares[thread] = s;
  workgroupBarrier();
  if thread > 0 { return; }

  for (var other = 1; other < THREADS; other++) { s += shares[other]; }
//% for gate in range(gates)
  let x{{ gate }} = load_x(at + vec3i(0, 0, {{ gate }} * params.units));
//% endfor
  let lanes = params.units - at.z;
//% if gates == 4
  let c = sigmoids(x1 + s[1]) * recalled(vec3i(at.x, 1, at.z)) + sigmoids(x0 + s[0]) * tanhs(x2 + s[2]);
  let h = sigmoids(x3 + s[3]) * tanhs(c);
//% else
  let c = vec4f(0);
  let n = tanhs(x2 + sigmoids(x0 + s[0]) * (s[2] + load_bias(vec3i(0, 0, at.z))));
  let h = n + sigmoids(x1 + s[1]) * (recalled(vec3i(at.x, 0, at.z)) - n);
//% endif
  store_output1(vec3i(at.x, 0, at.z), select(recalled(vec3i(at.x, 0, at.z)), h, is_live), lanes);
  store_output1(vec3i(at.x, 1, at.z), select(recalled(vec3i(at.x, 1, at.z)), c, is_live), lanes);
  if params.step < extent() { store_output0(at, select(vec4f(0), h, is_live), lanes); }
}
