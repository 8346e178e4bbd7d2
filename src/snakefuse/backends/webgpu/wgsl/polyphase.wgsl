// What the two convolution kernels share. A workgroup makes ROWS rows of one phase: see geometry.Polyphase.

const THREADS = {{ tile.threads }};
const COLUMN_THREADS = {{ tile.column_threads }};
const ROW_THREADS = THREADS / COLUMN_THREADS;
const ROWS = {{ tile.rows }};
const HALO = {{ stage.halo }};

struct TapRun {
  first_tap: i32,  // in the packed weight
  taps: i32,
  offset: i32,
  rows: i32,  // of x that a tile needs for it
}

fn run_of(phase: i32, index: i32) -> TapRun {
  let entry = params.table[phase * params.runs + index];
  return TapRun(entry.x, entry.y, entry.z, entry.w);
}

// Applies the epilogue to a thread's sums for one quad. Its rows lie ROW_THREADS apart.
fn finish(sums: array<vec4f, ROWS / ROW_THREADS>, first: vec3i, phase: i32, lanes: i32) {
  if lanes <= 0 { return; }
  let hoisted = hoist(first);
  let length = length_of(first.x);
  let end_row = extent();
  // A loop, since each unrolled copy of the program would add to the time that the shader takes to compile.
  for (var index = 0; index < ROWS / ROW_THREADS; index++) {
    let at = vec3i(first.x, (first.y + index * ROW_THREADS) * params.phases + phase, first.z);
    if at.y >= end_row { break; }
    var results = Results();
    if at.y < length { results = evaluate(sums[index], hoisted, at); }
//% for index in range(program.results | length)
    store_output{{ index }}(at, results.output{{ index }}, lanes);
//% endfor
  }
}
