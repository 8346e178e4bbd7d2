// The pointwise program, on a quad at a time. What does not change from row to row is computed apart.

//% include "numbers.wgsl"

//% for op, arguments in program.lanewise
fn {{ op }}_of_quad({% for each in arguments %}{{ each }}: vec4f, {% endfor %}) -> vec4f {
  return vec4f(
  //% for lane in "xyzw"
    {{ op }}_of({% for each in arguments %}{{ each }}.{{ lane }}, {% endfor %}),
  //% endfor
  );
}

//% endfor
// Not aliases of arrays: for DirectX, wgpu defines an array's constructor once for each of its names, which is an error.
struct Hoisted { {% for name in program.handed_on or ["nothing"] %}{{ name }}: vec4f, {% endfor %}}
struct Results { {% for index in range(program.results | length) %}output{{ index }}: vec4f, {% endfor %}}

fn hoist(at: vec3i) -> Hoisted {
//% for line in program.hoisted
  {{ line }}
//% endfor
  return Hoisted({{ program.handed_on | join(", ") }});
}

fn evaluate(input: vec4f, {{ "seed: vec4f, " if program.takes_seed }}hoisted: Hoisted, at: vec3i) -> Results {
//% for name in program.handed_on
  let {{ name }} = hoisted.{{ name }};
//% endfor
//% for line in program.per_row
  {{ line }}
//% endfor
  return Results({{ program.results | join(", ") }});
}
