// A program by itself, with sums over the rows, or followed by padding.
//
// A workgroup is `params.quads` threads wide. Each thread keeps its columns, and takes `params.run` rows.

//% include "tensors.wgsl"
//% include "program.wgsl"

const THREADS = {{ threads }};

// The row of x that this one copies. With zero padding it may lie outside x.
fn source_of(row: i32, last: i32) -> i32 {
  let shifted = row - params.left;
//% if mode == "reflect"
  return last - abs(last - abs(shifted));
//% elif mode == "replicate"
  return clamp(shifted, 0, last);
//% elif mode == "circular"
  return (shifted + last + 1) % (last + 1);
//% else
  return shifted;
//% endif
}

//% if sums
var<workgroup> partial_sums: array<vec4f, THREADS>;
//% endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let item = block.x;
  let row_threads = THREADS / params.quads;
  let row_thread = i32(thread) / params.quads;
  let column = (block.z * params.quads + i32(thread) % params.quads) * 4;
  let lanes = select(0, params.columns - column, row_thread < row_threads);
  let first_row = block.y * row_threads * params.run;
  let end_row = select(0, min(first_row + row_threads * params.run, extent()), lanes > 0);
  let length = length_of(item);
//% if mode
  let last = input_length_of(item) - 1;
//% endif

  let hoisted = hoist(vec3i(item, 0, column));
  var totals = Results();
  for (var row = first_row + row_thread; row < end_row; row += row_threads) {
    var results = Results();
    if row < length {
//% if mode
      let at = vec3i(item, source_of(row, last), column);
      results.output0 = vec4f(params.fill);
      if at.y >= 0 && at.y <= last { results = evaluate(load_x(at), hoisted, at); }
//% else
      let at = vec3i(item, row, column);
      results = evaluate(load_x(at), hoisted, at);
//% endif
    }
//% for index in range(program.results | length)
  //% if index in sums
    totals.output{{ index }} += results.output{{ index }};
  //% else
    store_output{{ index }}(vec3i(item, row, column), results.output{{ index }}, lanes);
  //% endif
//% endfor
  }

//% for index in sums
  // One partial sum for each block of rows, added in a fixed order.
  partial_sums[thread] = totals.output{{ index }};
  workgroupBarrier();
  if row_thread == 0 && lanes > 0 {
    var total = vec4f();
    for (var other = 0; other < row_threads; other++) { total += partial_sums[i32(thread) + other * params.quads]; }
    store_output{{ index }}(vec3i(item, block.y, column), total, lanes);
  }
  workgroupBarrier();
//% endfor
}
