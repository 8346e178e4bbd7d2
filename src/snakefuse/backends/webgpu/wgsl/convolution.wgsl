// Matmul, convolution and transposed convolution.
//
// The sum goes in stages: a block of channels and a run of taps. A stage's rows of x are loaded once, with their halo,
// and a tap is a row offset into them. The next stage travels from memory to registers while this one is multiplied.
//
// wgpu puts a counter on every loop, after which drivers do not unroll it. So whatever must stay in registers is
// unrolled here.

//% include "tensors.wgsl"
//% include "program.wgsl"
//% include "polyphase.wgsl"

//% set rows = range(tile.rows_per_thread)
//% set quads = range(tile.quads_per_thread)
//% set input_loads = range(-((tile.rows + stage.halo) * stage.quads // -tile.threads))
//% set weight_loads = range(-(stage.taps * stage.quads * tile.columns // -tile.threads))
const COLUMNS = {{ tile.columns }};
const DEPTH = {{ stage.quads }};  // quads of channels in a stage
const TAP_SIZE = DEPTH * COLUMNS;  // quads of weights

var<workgroup> inputs: array<vec4f, (ROWS + HALO) * DEPTH>;  // by row, then quad of channels
var<workgroup> weights: array<vec4f, {{ stage.taps }} * TAP_SIZE>;  // by tap, channel, then quad of columns

// Four channels into four columns.
fn accumulate(sum: vec4f, x: vec4f, w: mat4x4f) -> vec4f {
  return fma(x.wwww, w[3], fma(x.zzzz, w[2], fma(x.yyyy, w[1], fma(x.xxxx, w[0], sum))));
}

fn weights_at(first: i32) -> mat4x4f {
  return mat4x4f({% for channel in range(4) %}weights[first + {{ channel }} * COLUMNS / 4], {% endfor %});
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) invocation: u32) {
  let block = block_of(workgroup);
  let item = block.x;
  let phase = block.y % params.phases;
  let first_row = block.y / params.phases * ROWS;
  if first_row * params.phases >= extent() { return; }
  let group = block.z / params.column_tiles;
  let input_length = input_length_of(item);
  let stages = select(0, params.runs * params.channel_blocks, first_row * params.phases < length_of(item));

  let thread = i32(invocation);
  let row_thread = i32(invocation / COLUMN_THREADS);
  let column_thread = i32(invocation % COLUMN_THREADS);
//% for quad in quads
  {% for row in rows %}var sum{{ quad }}_{{ row }} = vec4f(); {% endfor %}

//% endfor

  var steps = 0u;  // that workgroup memory holds: one for each tap and quad of channels
  for (var stage = 0; stage <= stages; stage++) {
    // Start this stage's loads. There is one round more than stages, to multiply the last.
    var run = TapRun();
    if stage < stages { run = run_of(phase, stage % params.runs); }
    let channel_block = stage / params.runs;
    let channel = (channel_block * DEPTH + i32(invocation % DEPTH)) * 4;
//% for load in input_loads
    var input{{ load }} = vec4u();
    {
      let place = i32((invocation + {{ load }} * THREADS) / DEPTH);
      let row = run.offset + (first_row + place) * params.input_step;
      if (place < run.rows) & (row >= 0) & (row < input_length) & (channel < params.channels) {
        input{{ load }} = fetch_x(vec3i(item, row, group * params.channels + channel));
      }
    }
//% endfor
    let first_weight = (run.first_tap * params.channel_blocks + channel_block * run.taps) * TAP_SIZE + thread;
//% for load in weight_loads
    var weight{{ load }} = vec4u();
    if thread + {{ load }} * THREADS < run.taps * TAP_SIZE {
      weight{{ load }} = fetch_weight(vec3i(item, block.z, (first_weight + {{ load }} * THREADS) * 4));
    }
//% endfor

    // Multiply the stage before.
    for (var step = 0u; step < steps; step++) {
      let first_input = (row_thread + i32(step / DEPTH) * params.row_step) * DEPTH + i32(step % DEPTH);
//% for quad in quads
      let w{{ quad }} = weights_at(i32(step) * COLUMNS + column_thread + {{ quad }} * COLUMN_THREADS);
//% endfor
//% for row in rows
      let x{{ row }} = inputs[first_input + {{ row }} * ROW_THREADS * DEPTH];
  //% for quad in quads
      sum{{ quad }}_{{ row }} = accumulate(sum{{ quad }}_{{ row }}, x{{ row }}, w{{ quad }});
  //% endfor
//% endfor
    }
    workgroupBarrier();

    // Put this stage in its place. Lanes past the last channel may hold NaN, which a zero weight would not stop.
    let is_channel = channel + LANES < vec4i(params.channels);
//% for load in input_loads
    if thread + {{ load }} * THREADS < run.rows * DEPTH {
      inputs[thread + {{ load }} * THREADS] = select(vec4f(), decode_x(input{{ load }}), is_channel);
    }
//% endfor
//% for load in weight_loads
    if thread + {{ load }} * THREADS < run.taps * TAP_SIZE {
      weights[thread + {{ load }} * THREADS] = decode_weight(weight{{ load }});
    }
//% endfor
    steps = u32(run.taps * DEPTH);
    workgroupBarrier();
  }

  let sums = array(
//% for quad in quads
    array({% for row in rows %}sum{{ quad }}_{{ row }}, {% endfor %}),
//% endfor
  );
  for (var quad = 0; quad < {{ tile.quads_per_thread }}; quad++) {
    let column = block.z % params.column_tiles * COLUMNS + (quad * COLUMN_THREADS + column_thread) * 4;
    let first = vec3i(item, first_row + row_thread, group * params.columns + column);
    finish(sums[quad], first, phase, params.columns - column);
  }
}
