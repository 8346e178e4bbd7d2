// Convolution and transposed convolution with one channel in each group. A quad is four groups.

//% include "tensors.wgsl"
//% include "program.wgsl"
//% include "polyphase.wgsl"

//% set rows = range(tile.rows_per_thread)
var<workgroup> inputs: array<array<vec4f, COLUMN_THREADS>, ROWS + HALO>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let item = block.x;
  let phase = block.y % params.phases;
  let first_row = block.y / params.phases * ROWS;
  if first_row * params.phases >= extent() { return; }
  let input_length = input_length_of(item);
  let row_thread = i32(thread / COLUMN_THREADS);
  let column_thread = i32(thread % COLUMN_THREADS);
  let column = (block.z * COLUMN_THREADS + column_thread) * 4;

  {% for row in rows %}var sum{{ row }} = vec4f(); {% endfor %}

  for (var index = 0; index < params.runs; index++) {
    let run = run_of(phase, index);
    for (var place = row_thread; place < run.rows; place += ROW_THREADS) {
      let row = run.offset + (first_row + place) * params.input_step;
      var value = vec4f();
      if row >= 0 && row < input_length && column < params.columns { value = load_x(vec3i(item, row, column)); }
      inputs[place][column_thread] = value;
    }
    workgroupBarrier();
    for (var tap = 0; tap < run.taps; tap++) {
      let weight = load_weight(vec3i(0, run.first_tap + tap * params.tap_step, column));
      let place = row_thread + tap * params.row_step;
//% for row in rows
      sum{{ row }} = fma(inputs[place + {{ row }} * ROW_THREADS][column_thread], weight, sum{{ row }});
//% endfor
    }
    workgroupBarrier();
  }

  let sums = array({% for row in rows %}sum{{ row }}, {% endfor %});
  finish(sums, vec3i(item, first_row + row_thread, column), phase, params.columns - column);
}
