// Code lookup: ir/ops/lookup.py has the definition. Each thread sums one quad of one row.

//% include "tensors.wgsl"
//% include "numbers.wgsl"

const QUADS = {{ quads }};
const ROWS = {{ rows }};

@compute @workgroup_size(QUADS * ROWS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let at = vec3i(block.x, block.y * ROWS + i32(thread) / QUADS, (block.z * QUADS + i32(thread) % QUADS) * 4);
  if at.y >= extent() || at.z >= params.columns { return; }

  var total = vec4f(0);
  for (var index = 0; index < select(0, params.book_count, at.y < length_of(at.x)); index++) {
    let book = load_books(vec3i(0, index, 0));  // the channel, the bounds and the offset
    let code = load_x(vec3i(at.xy, i32(book.x))).x;
    if is_finite(code) && code >= book.y && code < book.z { total += load_entries(vec3i(0, i32(code + book.w), at.z)); }
  }
  store_output0(at, total, params.columns - at.z);
}
