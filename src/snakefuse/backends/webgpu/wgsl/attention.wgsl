// Attention with an online softmax: ir/ops/attention.py has the definition. Each thread has one query of one head.
//
// A head is held as two halves, which rotary positions turn into one another. Angles count from the query's row, so
// only the keys are turned. The loops over quads are unrolled, which keeps them in registers.

//% include "tensors.wgsl"
//% include "numbers.wgsl"

const THREADS = {{ threads }};
const WIDTH = {{ width }};
const HALF = (WIDTH + 1) / 2;
//% set half_quads = range(((width + 1) // 2 + 3) // 4)
//% set quads = range((width + 3) // 4)

fn first_lanes(quad: vec4f, count: i32) -> vec4f { return select(vec4f(0), quad, LANES < vec4i(count)); }
fn cosines(a: vec4f) -> vec4f { return vec4f(cos_of(a.x), cos_of(a.y), cos_of(a.z), cos_of(a.w)); }
fn sines(a: vec4f) -> vec4f { return vec4f(sin_of(a.x), sin_of(a.y), sin_of(a.z), sin_of(a.w)); }

// A quad of each half.
fn halves(head: vec3i, column: i32) -> mat2x4f {
  let first = first_lanes(load_x(head + vec3i(0, 0, column)), HALF - column);
  return mat2x4f(first, first_lanes(load_x(head + vec3i(0, 0, HALF + column)), WIDTH - HALF - column));
}

fn product(query: mat2x4f, key: mat2x4f, column: i32, ahead: f32) -> f32 {
//% if has_rotary
  let angles = ahead * first_lanes(load_frequencies(vec3i(0, 0, column)), HALF - column);
  let along = query[0] * key[0] + query[1] * key[1];
  let across = query[1] * key[0] - query[0] * key[1];
  return dot(along, cosines(angles)) + dot(across, sines(angles));
//% else
  return dot(query[0], key[0]) + dot(query[1], key[1]);
//% endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let at = vec3i(block.x, block.y * THREADS + i32(thread), block.z * WIDTH);
  if at.y >= extent() { return; }
  let exists = at.y < length_of(at.x);
  let row = at.y + params.first_query;
  let key_column = (params.heads + block.z / (params.heads / params.key_heads)) * WIDTH;

//% for quad in half_quads
  let query{{ quad }} = halves(vec3i(at.x, row, at.z), {{ 4 * quad }});
//% endfor
//% for quad in quads
  var mixed{{ quad }} = vec4f(0);
//% endfor
  var peak = -1e38;
  var total = 0.0;
//% if is_step
  let edges = vec2i(load_edges(vec3i(at.x, 0, 0)).xy);
  let first = row - (at.y + i32(load_cursor(vec3i(at.x, 0, 0)).w)) % params.block;
//% else
  let edges = vec2i(0, input_length_of(at.x));
  let first = row - row % params.block;
//% endif
  let end = select(0, first + min(params.block + params.future, edges.y - first), exists);
  for (var other = max(edges.x, first - params.past); other < end; other++) {
    let key = vec3i(at.x, other, key_column);
    let ahead = f32(other - row);
    var score = 0.0;
//% for quad in half_quads
    score += product(query{{ quad }}, halves(key, {{ 4 * quad }}), {{ 4 * quad }}, ahead);
//% endfor
    score *= params.scale;
//% if has_slopes
    score -= load_slopes(vec3i(0, 0, block.z)).x * abs(ahead);
//% endif
    let highest = max_of(peak, score);
    let weight = exp_of(score - highest);
    let decay = exp_of(peak - highest);
//% for quad in quads
    mixed{{ quad }} = mixed{{ quad }} * decay + weight * load_x(key + vec3i(0, 0, params.key_heads * WIDTH + {{ 4 * quad }}));
//% endfor
    total = total * decay + weight;
    peak = highest;
  }
//% for quad in quads
  store_output0(at + vec3i(0, 0, {{ 4 * quad }}), select(vec4f(0), mixed{{ quad }} / total, exists), WIDTH - {{ 4 * quad }});
//% endfor
}
