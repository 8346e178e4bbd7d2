// A running sum of turns, over one stretch of one quad's rows: ir/ops/phase.py has the definition.
//
// Each thread sums a run of rows, adds the runs before its own, and goes through its run again. The sum has 48 bits in
// two halves, which fp32 holds exactly on the way to the next stretch.

//% include "tensors.wgsl"
//% include "numbers.wgsl"

const THREADS = {{ threads }};
const RUN = {{ run }};
const SCALE = 16777216.0;
const MASK = vec4i(0xffffff);

struct Sum { high: vec4i, low: vec4i, spoilt: vec4i }

var<workgroup> runs: array<Sum, THREADS>;

fn added(a: Sum, b: Sum) -> Sum {
  let low = a.low + b.low;
  return Sum((a.high + b.high + (low >> vec4u(24))) & MASK, low & MASK, a.spoilt | b.spoilt);
}

fn step_at(at: vec3i) -> Sum {
  if at.y >= length_of(at.x) { return Sum(); }
  let x = load_x(at);
  let is_spoilt = (bitcast<vec4u>(x) & vec4u(~SIGN)) >= vec4u(INFINITE);
  let scaled = select(x - round(x), vec4f(0), is_spoilt) * SCALE;
  return Sum(vec4i(round(scaled)), vec4i((scaled - round(scaled)) * SCALE), vec4i(is_spoilt));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let top = vec3i(block.x, params.first_row + i32(thread) * RUN, block.z * 4);
  let lanes = params.columns - top.z;
  var sum = Sum();
  for (var row = 0; row < RUN; row++) { sum = added(sum, step_at(top + vec3i(0, row, 0))); }
  runs[thread] = sum;
  workgroupBarrier();

  let held = array(vec3i(top.x, 0, top.z), vec3i(top.x, 1, top.z), vec3i(top.x, 2, top.z));
  sum = Sum();
  if params.has_past != 0 {
    sum = Sum(vec4i(load_state(held[0])), vec4i(load_state(held[1])), vec4i(load_state(held[2])));
  }
  for (var earlier = 0u; earlier < thread; earlier++) { sum = added(sum, runs[earlier]); }
  for (var at = top; at.y < min(top.y + RUN, extent()); at.y++) {
    sum = added(sum, step_at(at));
    let bits = select(bitcast<vec4u>(vec4f(sum.high) / SCALE), vec4u(NOT_A_NUMBER), sum.spoilt != vec4i(0));
    store_output0(at, bitcast<vec4f>(select(vec4u(0), bits, at.y < length_of(at.x))), lanes);
  }
  if thread == THREADS - 1 {
    store_output1(held[0], vec4f(sum.high), lanes);
    store_output1(held[1], vec4f(sum.low), lanes);
    store_output1(held[2], vec4f(sum.spoilt), lanes);
  }
}
