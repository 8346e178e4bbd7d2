// What the anti-aliased activation and its backward pass share. ir/ops/antialias.py has the formulas.
// A workgroup takes `params.frames` frames, whose upsampled rows never leave its memory. Each defines `resample`.

const THREADS = {{ threads }};
const QUADS = {{ quads }};
const ROW_THREADS = THREADS / QUADS;

var<workgroup> upsampled_rows: array<array<vec4f, QUADS>, {{ staged_rows }}>;

fn up_tap(tap: i32) -> f32 { return load_up_filter(vec3i(0, 0, tap)).x; }
fn down_tap(tap: i32) -> f32 { return load_down_filter(vec3i(0, 0, tap)).x; }

fn upsampled(at: vec3i, length: i32) -> vec4f {
  let reach = at.y + params.up_centre;
  var frame = reach / params.ratio;
  var sum = vec4f();
  for (var tap = reach - frame * params.ratio; tap < params.up_taps; tap += params.ratio) {
    if frame >= -params.margin && frame < length + params.margin {
      sum = fma(load_x(vec3i(at.x, clamp(frame, 0, length - 1), at.z)), vec4f(up_tap(tap)), sum);
    }
    frame--;
  }
  return sum * f32(params.ratio);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let length = length_of(block.x);
  let first_frame = block.y * params.frames;
  let quad = i32(thread % QUADS);
  let column = (block.z * QUADS + quad) * 4;
  let lanes = params.columns - column;
  let frames = select(0, min(params.frames, length - first_frame), lanes > 0);
  resample(block.x, length, first_frame, frames, i32(thread / QUADS), quad, column, lanes);
}
