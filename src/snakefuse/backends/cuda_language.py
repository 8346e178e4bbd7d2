"""The primitives in CUDA C++, over the functions in include/snakefuse/primitives.hpp.

The two roundings to 16 bits name our own kernels' types. Code with other types replaces them.
"""

from dataclasses import replace
from pathlib import Path

from snakefuse.expr.render import Language

INCLUDE = Path(__file__).parents[1] / "include"

CUDA = Language(
    "const float {name} = {value};",
    {
        "neg": "-{0}",
        "abs": "fabsf({0})",
        "floor": "floorf({0})",
        "round": "rintf({0})",
        "sqrt": "square_root({0})",
        "exp": "expf({0})",
        "expm1": "expm1f({0})",
        "log": "logf({0})",
        "log1p": "log1pf({0})",
        "sin": "sine({0})",
        "cos": "cosine({0})",
        "sin_squared": "sine_squared({0})",
        "atan": "atanf({0})",
        "tanh": "tanhf({0})",
        "sigmoid": "divide(1.0f, 1.0f + expf(-{0}))",
        "erf": "erff({0})",
        "to_float16": "to_float(from_float<Half>({0}))",
        "to_bfloat16": "to_float(from_float<BFloat>({0}))",
        "detach": "{0}",
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "mul": "{0} * {1}",
        "div": "divide({0}, {1})",
        "pow": "powf({0}, {1})",
        "min": "min_keeping_nan({0}, {1})",
        "max": "max_keeping_nan({0}, {1})",
        "lt": "{0} < {1}",
        "le": "{0} <= {1}",
        "eq": "{0} == {1}",
        "where": "{0} != 0.0f ? {1} : {2}",
    },
)
# For programs whose results are all rounded to 16-bit floats.
_FAST = {"sin_squared": "fast_sine_squared({0})", "expm1": "fast_expm1({0})", "erf": "fast_erf({0})"}
CUDA_FOR_HALVES = replace(CUDA, primitives={**CUDA.primitives, **_FAST})
