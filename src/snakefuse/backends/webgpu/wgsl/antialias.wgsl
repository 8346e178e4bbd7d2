// Upsample, activate, downsample.

//% include "tensors.wgsl"
//% include "program.wgsl"
//% include "resampling.wgsl"

fn resample(item: i32, length: i32, first_frame: i32, frames: i32,
            row_thread: i32, quad: i32, column: i32, lanes: i32) {
  // Past an end it is the activated signal that repeats.
  let first_row = first_frame * params.ratio - params.down_centre;
  let rows = select(0, (frames - 1) * params.ratio + params.down_taps, frames > 0);
  let hoisted = hoist(vec3i(item, 0, column));
  for (var place = row_thread; place < rows; place += ROW_THREADS) {
    let at = vec3i(item, clamp(first_row + place, 0, length * params.ratio - 1), column);
    upsampled_rows[place][quad] = evaluate(upsampled(at, length), hoisted, at).output0;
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
