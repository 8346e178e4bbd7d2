// A stream's rows, padded at its signal's edges: ir/ops/window.py has the definition. Each thread has one quad.

//% include "tensors.wgsl"

const QUADS = {{ quads }};
const ROWS = {{ rows }};

@compute @workgroup_size(QUADS, ROWS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_id) thread: vec3u) {
  let block = block_of(workgroup);
  let at = vec3i(block.x, block.y * ROWS + i32(thread.y), (block.z * QUADS + i32(thread.x)) * 4);
  if at.y >= extent() || at.z >= params.columns { return; }
  let edges = vec2i(load_edges(vec3i(at.x, 0, 0)).xy);
  let own = vec2i(load_own_edges(vec3i(at.x, 0, 0)).xy);
  var place = at.y + params.offset + select(0, edges.x, params.shift > 0);
  let is_padding = {{ (mode == "zeros") | lower }} && (place < edges.x || place >= edges.y);
//% if mode == "reflect"
  place = edges.y - 1 - abs(edges.y - 1 - edges.x - abs(place - edges.x));
//% endif
  place = min(max(place, edges.x), edges.y - 1) - select(0, edges.x, params.shift < 0);
  var value = vec4f(0);
  if at.y >= own.x && at.y < own.y {
    value = select(load_x(vec3i(at.x, clamp(place, 0, params.last_row), at.z)), vec4f(params.value), is_padding);
  }
  store_output0(at, value, params.columns - at.z);
}
