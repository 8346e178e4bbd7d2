// What every kernel starts with: its parameters, and the functions through which it reaches its tensors.
//
// A position is (item, row, column), and every access takes a quad: four adjacent columns. Memory is bound as plain
// words, so 16-bit types need nothing of the adapter, and tensors of any types can share a binding.

struct Params {
  first: vec3i,  // this dispatch's first workgroup in the grid
  zero: u32,
//% for tensor in tensors
  {{ tensor.name }}: vec4u,
//% endfor
  constants: array<vec4f, {{ constant_quads }}>,
//% if table_rows
  table: array<vec4i, {{ table_rows }}>,
//% endif
//% for name, type in numbers
  {{ name }}: {{ type }},
//% endfor
}

@group(0) @binding(0) var<uniform> params: Params;
//% for binding in bindings
@group(1) @binding({{ loop.index0 }})
var<storage, {{ binding.access }}> memory{{ loop.index0 }}: array<{{ binding.element }}>;
//% endfor

const LANES = vec4i(0, 1, 2, 3);

fn block_of(workgroup: vec3u) -> vec3i { return params.first + vec3i(workgroup.zyx); }

// A view is three strides and an offset from the binding's start. That may lie past the tensor's, so this wraps.
fn index_of(view: vec4u, at: vec3i) -> u32 {
  return view.w + view.x * u32(at.x) + view.y * u32(at.y) + view.z * u32(at.z);
}

fn from_float32(bits: vec4u) -> vec4f { return bitcast<vec4f>(bits); }
fn from_int32(bits: vec4u) -> vec4f { return vec4f(bitcast<vec4i>(bits)); }
fn from_float16(bits: vec4u) -> vec4f { return vec4f(unpack2x16float(bits.x), unpack2x16float(bits.y)); }
fn from_bfloat16(bits: vec4u) -> vec4f { return bitcast<vec4f>((bits.xxyy >> vec4u(0, 16, 0, 16)) << vec4u(16)); }

//% for name, dtype, is_half, is_vector, is_splat, is_written, binding in tensors
//% set memory = "memory%d" % binding
//% if is_written

// Only the first `lanes` columns exist.
fn store_{{ name }}(at: vec3i, value: vec4f, lanes: i32) {
  let first = index_of(params.{{ name }}, at);
  //% if is_half
  let bits = vec4u({% for lane in "xyzw" %}{{ dtype }}_bits(value.{{ lane }}), {% endfor %});
  //% else
  let bits = bitcast<vec4u>(value);
  //% endif
  //% if is_vector
  {{ memory }}[first / 4u] = {{ "bits.xz | (bits.yw << vec2u(16))" if is_half else "bits" }};
  //% else
  for (var lane = 0; lane < min(lanes, 4); lane++) {
    let index = first + u32(lane) * params.{{ name }}.z;
    //% if is_half
    // The word's other half may be another thread's.
    let shift = index % 2u * 16u;
    atomicAnd(&{{ memory }}[index / 2u], ~(0xffffu << shift));
    atomicOr(&{{ memory }}[index / 2u], bits[lane] << shift);
    //% else
    atomicStore(&{{ memory }}[index], bits[lane]);
    //% endif
  }
  //% endif
}
//% else

//% if not is_vector
fn element_of_{{ name }}(index: u32) -> u32 {
  return {{ "(%s[index / 2u] >> (index %% 2u * 16u)) & 0xffffu" % memory if is_half else "%s[index]" % memory }};
}

//% endif
// Lanes past the last column hold anything.
fn fetch_{{ name }}(at: vec3i) -> vec4u {
  let first = index_of(params.{{ name }}, at);
  //% if is_vector
  return vec4u({{ memory }}[first / 4u]{{ ", 0u, 0u" if is_half }});
  //% else
  let bits = vec4u(
    //% for lane in range(1 if is_splat else 4)
    element_of_{{ name }}(first + {{ lane }}u * params.{{ name }}.z),
    //% endfor
  );
  return {{ "vec4u(bits.xz | (bits.yw << vec2u(16)), 0u, 0u)" if is_half else "bits" }};
  //% endif
}

fn decode_{{ name }}(bits: vec4u) -> vec4f { return from_{{ dtype }}(bits); }
fn load_{{ name }}(at: vec3i) -> vec4f { return decode_{{ name }}(fetch_{{ name }}(at)); }
//% endif
//% endfor

// Outputs are written up to the extent, with zeros past each item's length.
//% if is_ragged
fn extent() -> i32 { return i32(fetch_lengths(vec3i(0)).x); }
fn length_of(item: i32) -> i32 { return i32(fetch_lengths(vec3i(1 + item, 0, 0)).x); }
fn input_length_of(item: i32) -> i32 { return i32(fetch_input_lengths(vec3i(1 + item, 0, 0)).x); }
//% else
fn extent() -> i32 { return params.rows; }
fn length_of(item: i32) -> i32 { return params.rows; }
fn input_length_of(item: i32) -> i32 { return params.input_rows; }
//% endif
