// The gradients of antialias.wgsl. Whatever was repeated past an end sends its gradient to that end.
// A sum's terms are stored whole, for another kernel to add.

//% include "tensors.wgsl"
//% include "program.wgsl"
//% include "resampling.wgsl"

// Of one row of the activated signal.
fn gradient_at(at: vec3i, length: i32) -> vec4f {
  let first = select(at.y + params.down_centre, 0, at.y == 0);
  let last = at.y + params.down_centre + select(0, params.down_taps / 2, at.y == length * params.ratio - 1);
  var sum = vec4f();
  for (var reach = first; reach <= last; reach++) {
    for (var tap = reach % params.ratio; tap < min(params.down_taps, reach + 1); tap += params.ratio) {
      let frame = (reach - tap) / params.ratio;
      if frame < length { sum = fma(load_gradient(vec3i(at.x, frame, at.z)), vec4f(down_tap(tap)), sum); }
    }
  }
  return sum;
}

fn resample(item: i32, length: i32, first_frame: i32, frames: i32,
            row_thread: i32, quad: i32, column: i32, lanes: i32) {
  let first_row = first_frame * params.ratio - params.up_centre;
  let rows = (frames - 1) * params.ratio + params.up_taps;
  let end_row = select(0, min(first_row + rows, length * params.ratio), frames > 0);
  let hoisted = hoist(vec3i(item, 0, column));
  for (var row = max(first_row, 0) + row_thread; row < end_row; row += ROW_THREADS) {
    let at = vec3i(item, row, column);
    let results = evaluate(upsampled(at, length), gradient_at(at, length), hoisted, at);
    let is_own = row >= first_frame * params.ratio && row < (first_frame + frames) * params.ratio;
//% for index in range(program.results | length)
  //% if index in sums
    if is_own { store_output{{ index }}(at, results.output{{ index }}, lanes); }
  //% else
    upsampled_rows[row - first_row][quad] = results.output{{ index }};
  //% endif
//% endfor
  }
  workgroupBarrier();

//% for index in range(program.results | length) if index not in sums
  for (var frame = first_frame + row_thread; frame < first_frame + frames; frame += ROW_THREADS) {
    let last = frame + select(0, params.margin, frame == length - 1);
    var sum = vec4f();
    for (var copy = select(frame, -params.margin, frame == 0); copy <= last; copy++) {
      let start = copy * params.ratio - params.up_centre;
      for (var row = max(start, 0); row < min(start + params.up_taps, end_row); row++) {
        sum = fma(upsampled_rows[row - first_row][quad], vec4f(up_tap(row - start)), sum);
      }
    }
    store_output{{ index }}(vec3i(item, frame, column), sum * f32(params.ratio), lanes);
  }
//% endfor
}
