// The primitives that WGSL's own functions do not serve. Those promise little: a sine only on ±π, a logarithm with no
// relative accuracy near 1, and nothing at all for NaN, which compilers assume away. So NaN is found by its bits.
// Coefficients that are not a Taylor series' are minimax fits.

const PI = 3.14159265358979;
const SIGN = 0x80000000u;
const INFINITE = 0x7f800000u;
const NOT_A_NUMBER = 0x7fc00000u;

fn bits_of(x: f32) -> u32 { return bitcast<u32>(x); }
fn size_bits(x: f32) -> u32 { return bits_of(x) & ~SIGN; }
fn is_nan(x: f32) -> bool { return size_bits(x) > INFINITE; }
fn is_finite(x: f32) -> bool { return size_bits(x) < INFINITE; }
fn with_sign_of(size: f32, x: f32) -> f32 { return bitcast<f32>(size_bits(size) | (bits_of(x) & SIGN)); }

// WGSL has no way to write NaN or infinity as a constant.
fn bits_if(condition: bool, bits: u32, otherwise: f32) -> f32 {
  return bitcast<f32>(select(bits_of(otherwise), bits, condition));
}

fn keeping_nan(x: f32, result: f32) -> f32 { return bits_if(is_nan(x), NOT_A_NUMBER, result); }

// x itself, but no compiler can tell, so it cannot regroup the arithmetic around it.
fn sealed(x: f32) -> f32 { return bitcast<f32>(bits_of(x) ^ params.zero); }

// Comparisons

fn are_ordered(a: f32, b: f32) -> bool { return max(size_bits(a), size_bits(b)) <= INFINITE; }
fn lt_of(a: f32, b: f32) -> f32 { return f32(are_ordered(a, b) & (a < b)); }
fn le_of(a: f32, b: f32) -> f32 { return f32(are_ordered(a, b) & (a <= b)); }
fn eq_of(a: f32, b: f32) -> f32 { return f32(are_ordered(a, b) & (a == b)); }
fn min_of(a: f32, b: f32) -> f32 { return bits_if(!are_ordered(a, b), NOT_A_NUMBER, bits_if(b < a, bits_of(b), a)); }
fn max_of(a: f32, b: f32) -> f32 { return bits_if(!are_ordered(a, b), NOT_A_NUMBER, bits_if(b > a, bits_of(b), a)); }
fn where_of(condition: f32, a: f32, b: f32) -> f32 { return bits_if(size_bits(condition) != 0u, bits_of(a), b); }

// Rounding to 16 bits, to nearest even. WGSL's own conversion may round either way, and is undefined past 65504.

fn float16_bits(x: f32) -> u32 {
  let size = size_bits(x);
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let subnormal = u32(round(abs(x) * 0x1p24f));
  let rounded = select(normal, subnormal, size < 0x38800000u) | ((bits_of(x) & SIGN) >> 16u);
  return select(rounded, 0x7e00u, is_nan(x));
}

fn bfloat16_bits(x: f32) -> u32 {
  let bits = bits_of(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

fn to_float16_of(x: f32) -> f32 { return unpack2x16float(float16_bits(x)).x; }
fn to_bfloat16_of(x: f32) -> f32 { return bitcast<f32>(bfloat16_bits(x) << 16u); }

// Sines

// sin(x - half_turns π). π comes in parts of 7 bits, whose products are exact up to 2e5 even where fma is not fused.
fn reduced_sine(x: f32, half_turns: f32) -> f32 {
  var angle = sealed(fma(half_turns, -101 / 0x1p5, x));
  angle = sealed(fma(half_turns, 15 / 0x1p10, angle));
  angle = sealed(fma(half_turns, 75 / 0x1p23, angle));
  angle = clamp(fma(half_turns, -3.17865095e-8, angle), -2.4, 2.4);  // bounded where the reduction fails
  let q = angle * angle;
  let series = (((-2.23351574e-8 * q + 2.7378397e-6) * q - 1.98357976e-4) * q + 8.33325857e-3) * q - 0.166666632;
  return bits_if(!is_finite(x), NOT_A_NUMBER, fma(angle * q, series, angle));
}

fn negated_if_odd(value: f32, count: f32) -> f32 { return bitcast<f32>(bits_of(value) ^ (u32(i32(count)) << 31u)); }

fn sin_of(x: f32) -> f32 {
  let half_turns = round(x * (1 / PI));
  return negated_if_odd(reduced_sine(x, half_turns), half_turns);
}

fn cos_of(x: f32) -> f32 {
  let half_turns = round(fma(x, 1 / PI, 0.5));
  return negated_if_odd(reduced_sine(x, sealed(half_turns - 0.5)), half_turns);
}

fn sin_squared_of(x: f32) -> f32 {
  let sine = reduced_sine(x, round(x * (1 / PI)));
  return sine * sine;
}

fn atan_of(x: f32) -> f32 {
  // Within tan(π/8) the series converges fast.
  let size = min(abs(x), 1e30);
  let is_large = size > 2.41421356;
  let is_middling = size > 0.41421356;
  let near = select(select(size, (size - 1) / (size + 1), is_middling), -1 / size, is_large);
  let q = near * near;
  let tail = ((q / 17 - 1.0 / 15) * q + 1.0 / 13) * q - 1.0 / 11;
  let series = (((tail * q + 1.0 / 9) * q - 1.0 / 7) * q + 1.0 / 5) * q - 1.0 / 3;
  let base = select(select(0.0, PI / 4, is_middling), PI / 2, is_large);
  return keeping_nan(x, with_sign_of(base + sealed(fma(near * q, series, near)), x));
}

// Exponentials and logarithms

const LN2_HEAD = 0.693359375;
const LN2_REST = -2.12194440e-4;

// For |x| < 0.5.
fn expm1_near_zero(x: f32) -> f32 {
  let tail = ((x / 40320 + 1.0 / 5040) * x + 1.0 / 720) * x + 1.0 / 120;
  return fma(x * x, ((tail * x + 1.0 / 24) * x + 1.0 / 6) * x + 0.5, x);
}

fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>((exponent + 127) << 23u); }

fn exp_of(x: f32) -> f32 {
  let bounded = clamp(x, -104.0, 89.0);
  let doublings = round(bounded * 1.44269504);
  let near = expm1_near_zero(fma(doublings, -LN2_REST, sealed(fma(doublings, -LN2_HEAD, bounded)))) + 1;
  // In two factors, since the power of two alone may be out of range.
  let first = i32(doublings) >> 1u;
  return keeping_nan(x, sealed(near * power_of_two(first)) * power_of_two(i32(doublings) - first));
}

fn expm1_of(x: f32) -> f32 { return keeping_nan(x, select(exp_of(x) - 1, expm1_near_zero(x), abs(x) < 0.5)); }
fn sigmoid_of(x: f32) -> f32 { return 1 / (exp_of(-x) + 1); }

fn tanh_of(x: f32) -> f32 {
  let grown = sealed(expm1_of(2 * min(abs(x), 10.0)));
  return keeping_nan(x, with_sign_of(select(grown / (grown + 2), 1.0, abs(x) > 9.1), x));
}

fn erf_of(x: f32) -> f32 {
  let size = min(abs(x), 4.0);
  let q = size * size;
  let gain_tail = ((7.88911328e-5 * q - 8.02083941e-4) * q + 5.18953513e-3) * q - 2.68544445e-2;
  let gain = ((gain_tail * q + 0.112836002) * q - 0.376126271) * q + 0.128379166;
  let past = sealed(size - 1);
  let log_tail = ((1.54285437e-4 * past - 1.71388522e-3) * past + 9.74974396e-3) * past - 4.14247883e-2;
  let log_rest = ((log_tail * past - 0.843135311) * past - 2.63896555) * past - 1.84960553;
  return keeping_nan(x, with_sign_of(select(1 - exp_of(log_rest), fma(size, gain, size), size < 1), x));
}

// The result of a function that has none below zero, and takes infinity to itself.
fn for_positive(x: f32, at_zero: u32, result: f32) -> f32 {
  let special = select(select(bits_of(x), NOT_A_NUMBER, bits_of(x) > INFINITE), at_zero, size_bits(x) == 0u);
  return bits_if(bits_of(x) - 1u >= INFINITE - 1u, special, result);
}

fn sqrt_of(x: f32) -> f32 { return for_positive(x, bits_of(x), sqrt(x)); }

fn log_of(x: f32) -> f32 {
  // Arithmetic may flush a subnormal to zero, but its bits count steps of 2^-149.
  let is_subnormal = bits_of(x) < 0x800000u;
  let bits = bitcast<i32>(select(x, f32(bits_of(x)), is_subnormal));
  let power = (bits - 0x3f3504f3) >> 23u;  // which leaves a factor between √½ and √2
  let excess = sealed(bitcast<f32>(bits - (power << 23u)) - 1);
  // log(1 + e) = 2 atanh(s) with s = e / (2 + e), and 2 s = e - s e.
  let s = excess / (excess + 2);
  let q = s * s;
  let near = fma(s, fma(q, ((q * 2 / 9 + 2.0 / 7) * q + 2.0 / 5) * q + 2.0 / 3, -excess), excess);
  let exponent = f32(power - select(0, 149, is_subnormal));
  return for_positive(x, SIGN | INFINITE, fma(exponent, LN2_HEAD, sealed(fma(exponent, LN2_REST, near))));
}

fn log1p_of(x: f32) -> f32 {
  // The quotient undoes the rounding of 1 + x.
  let total = sealed(x + 1);
  return keeping_nan(x, select(log_of(total) * select(1.0, x / (total - 1), x < 1), x, total == 1));
}

fn pow_of(x: f32, exponent: f32) -> f32 {
  let is_one = (size_bits(exponent) == 0u) | (size_bits(x) == bits_of(1));
  let size = select(exp_of(exponent * log_of(abs(x))), 1.0, is_one);
  let is_whole = eq_of(round(exponent), exponent) == 1;
  let is_odd = is_whole & (round(exponent * 0.5) != exponent * 0.5);
  let is_defined = is_whole | (le_of(0, x) == 1) | (size_bits(x) == INFINITE);
  return bits_if(!is_defined, NOT_A_NUMBER, select(size, with_sign_of(size, x), is_odd));
}
