// Upsample, activate, downsample.

//% include "tensors.wgsl"
//% include "program.wgsl"
//% include "resampling.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let item = block.x;
  let length = length_of(item);
  let first_frame = block.y * params.frames;
  let row_thread = i32(thread / QUADS);
  let quad = i32(thread % QUADS);
  let column = (block.z * QUADS + quad) * 4;
  let lanes = params.columns - column;

  // Past an end it is the activated signal that repeats.
  let frames = select(0, min(params.frames, length - first_frame), lanes > 0);
  let first_row = first_frame * params.ratio - params.down_centre;
  let rows = select(0, (frames - 1) * params.ratio + params.down_taps, frames > 0);
  let hoisted = hoist(vec3i(item, 0, column));
  for (var place = row_thread; place < rows; place += ROW_THREADS) {
    let at = vec3i(item, clamp(first_row + place, 0, length * params.ratio - 1), column);
    upsampled_rows[place][quad] = evaluate(upsampled(at, length), hoisted, at)[0];
  }
  workgroupBarrier();

  let written = select(0, min(params.frames, extent() - first_frame), lanes > 0);
  for (var frame = row_thread; frame < written; frame += ROW_THREADS) {
    var sum = vec4f();
    for (var tap = 0; tap < select(0, params.down_taps, frame < frames); tap++) {
      sum = fma(upsampled_rows[frame * params.ratio + tap][quad], vec4f(down_tap(tap)), sum);
    }
    store_output0(vec3i(item, first_frame + frame, column), sum, lanes);
  }
}
