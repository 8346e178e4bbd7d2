// The largest channel of each row: ir/ops/argmax.py has the definition. Each thread searches one row.

//% include "tensors.wgsl"
//% include "numbers.wgsl"

const THREADS = {{ threads }};

// Whole numbers in the order of the floats, since WGSL promises nothing of NaN and infinity.
fn rank_of(x: f32) -> i32 {
  return select(i32(min(size_bits(x), INFINITE)), -i32(size_bits(x)), bits_of(x) >= SIGN && !is_nan(x));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = block_of(workgroup);
  let at = vec3i(block.x, block.y * THREADS + i32(thread), 0);
  if at.y >= extent() { return; }

  var peak = -i32(INFINITE);
  var found = 0;
  for (var column = 0; column < select(0, params.columns, at.y < length_of(at.x)); column += 4) {
    let quad = load_x(vec3i(at.xy, column));
//% for lane in range(4)
    if column + {{ lane }} < params.columns && rank_of(quad[{{ lane }}]) > peak {
      peak = rank_of(quad[{{ lane }}]);
      found = column + {{ lane }};
    }
//% endfor
  }
  store_output0(at, vec4f(f32(found)), 1);
}
