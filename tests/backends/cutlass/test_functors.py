"""The functors of snake.hpp and of exported epilogues, in their scalar and array forms."""

import ctypes
import itertools

import pytest
import torch
import torch.nn.functional as F
from cutlass_kit import entry, pasted
from definitions import DEFINITIONS, POINTS, PRIMITIVES, check_primitive, primitive_arguments
from harness import BFLOAT, FLOAT, HALF, INF, NAN, assert_rounds_to, check, snake

import snakefuse as sf
from snakefuse.expr.program import ARITY

TYPES = {HALF: "cutlass::half_t", BFLOAT: "cutlass::bfloat16_t", FLOAT: "float"}
CONSTANTS = [0.1, -3.0, -0.0, 1e-9, 1e-45, 1e-60, 16777217, 3.4028235e38, 1e39, -INF, NAN]
FIRST, SECOND = torch.empty(2, 2), torch.empty(2, 2)


def functors():
    """By name: the functor, its type and its arguments' types, and its exported header if it has one."""
    found = {}

    def export(name, epilogue, dtype=FLOAT, **tensors):
        header = sf.to_cutlass(epilogue, (2, 2), tensors, dtype=dtype, name=name)
        found[name] = f"{name}::Output0", [TYPES[dtype], *["float"] * (1 + len(tensors))], header

    for name, (function, _) in PRIMITIVES.items():
        second = {"second": SECOND} if ARITY[name] > 1 else {}
        export(f"primitive_{name}", lambda y, f=function, rest=second: f(y, *rest.values()).float(), **second)
    for index, (activation, _) in enumerate(DEFINITIONS):
        export(f"activation{index}", activation)
    for index, constant in enumerate(CONSTANTS):
        export(f"constant{index}", lambda y, constant=constant: torch.full_like(y, constant))
    # Fields follow the names' order, not the order of use, and names may be those of values and functions.
    export("reordered", lambda y: y / SECOND - FIRST, v1=FIRST, divide=SECOND)
    for dtype, element in TYPES.items():
        suffix = str(dtype).removeprefix("torch.")
        found[f"op_{suffix}"] = "snakefuse::SnakeOp", [element, element, "float"], ""
        found[f"beta_op_{suffix}"] = "snakefuse::SnakeBetaOp", [element, element, "float", "float"], ""
        export(f"exported_{suffix}", sf.FusedActivation.snake(FIRST), dtype, alpha=FIRST)
    found["all_half"] = "snakefuse::SnakeOp", [TYPES[HALF]] * 3, ""
    return found


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def apply(request, toolchain):
    device, table = request.param, functors()
    text = '#include <snakefuse/snake.hpp>\n#include "functors.hpp"\n'
    for name, (functor, types, header) in table.items():
        # The formulas need no tree, whose headers take longer to build than all of these.
        formulas = pasted(header).replace("#include <snakefuse/evt.hpp>", "").partition("  struct Tensors")[0]
        call = f"apply_functor<Applied<{functor}, {', '.join(types)}>>(inputs, results, count)"
        text += (formulas and formulas + "};\n") + entry(
            f"run_{name}", "float* inputs, float* results, int count", call
        )
    library = toolchain.library(text, device)

    def run(name, *arguments):
        assert len(arguments) == len(table[name][1]) - 1
        inputs = torch.stack(torch.broadcast_tensors(*(torch.as_tensor(each, dtype=FLOAT) for each in arguments)))
        padded = F.pad(inputs, (0, -inputs.shape[1] % 4)).to(device)
        results = padded.new_empty(2, padded.shape[1])
        pointers = (ctypes.c_void_p(each.data_ptr()) for each in (padded, results))
        assert library[f"run_{name}"](*pointers, padded.shape[1]) == 0
        scalars, arrays = results[:, : inputs.shape[1]].cpu()
        torch.testing.assert_close(arrays, scalars, rtol=0, atol=0, equal_nan=True)
        return scalars

    return run


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives(apply, name):
    arguments = primitive_arguments(name)
    check_primitive(name, apply(f"primitive_{name}", *arguments), arguments)


@pytest.mark.parametrize("index", range(len(DEFINITIONS)), ids=[repr(each) for each, _ in DEFINITIONS])
def test_activations(apply, index):
    check(apply(f"activation{index}", POINTS), DEFINITIONS[index][1], torch.tensor(POINTS))


def test_constants_keep_their_bits(apply):
    got = torch.cat([apply(f"constant{index}", [1.0]) for index in range(len(CONSTANTS))])
    expected = torch.tensor(CONSTANTS, dtype=torch.float64).float()
    assert torch.equal(got[:-1].view(torch.int32), expected[:-1].view(torch.int32))
    assert got[-1].isnan()


def test_arguments_come_in_the_order_of_their_names(apply):
    assert apply("reordered", [12.0], [1.0], [4.0]).tolist() == [2.0]


def snake_of(apply, kind, dtype, x, alpha):
    parameters = [alpha] * (2 if kind == "beta_op" else 1)
    return apply(f"{kind}_{str(dtype).removeprefix('torch.')}", x, *parameters).to(dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("kind", ["op", "beta_op", "exported"])
class TestSnake:
    def test_each_sample_is_right(self, apply, kind, dtype):
        sizes = torch.logspace(-3, 3, 61)
        alphas = torch.tensor([1e-7, 2**-17, 1e-4, 0.02, 0.5, 1, 3.3, 37, 1024])
        x, alpha = torch.cartesian_prod(torch.cat([sizes, -sizes]).to(dtype).float(), torch.cat([alphas, -alphas])).T
        exact = snake(x.double(), alpha.double())
        # One rounding of the result. Then fp32's on each term, and twice the hardware sine's error, which the division
        # scales by at most |x|; its square is divided by α alone.
        bound = torch.finfo(dtype).eps / 2 * exact.abs() + (16 * 2**-24 + 2 * 2**-20.5) * x.abs() + 2**-41 / alpha.abs()
        assert ((snake_of(apply, kind, dtype, x, alpha).double() - exact).abs() <= bound).all()

    def test_alpha_zero_is_the_identity(self, apply, kind, dtype):
        x = [0.0, 1.0, -2.0, 2.0**15]
        assert snake_of(apply, kind, dtype, x, 0.0).tolist() == x

    def test_nan_stays_in_its_lane(self, apply, kind, dtype):
        got = snake_of(apply, kind, dtype, [NAN, 1, 1, INF, 0], [1, 1, NAN, 1, 1])
        assert got.isnan().tolist() == [True, False, True, True, False]

    def test_absurd_angles_stay_bounded(self, apply, kind, dtype):
        assert snake_of(apply, kind, dtype, 2.0, [1e9, -1e20, 1e30]).tolist() == [2.0] * 3


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_beta_divides_and_alpha_does_not(apply, dtype):
    cases = itertools.product([2**-6, -0.75, 27.25, 128], [1, -0.5, 37, 1024], [1, -3, 2**-12])
    x, alpha, beta = torch.tensor([*cases, (2**-14, 2**-6, 0), (0, 1, 0)]).T
    x = x.to(dtype).float()
    got = apply(f"beta_op_{str(dtype).removeprefix('torch.')}", x, alpha, beta).double()
    exact = snake(x.double(), alpha.double(), beta.double())
    # The angles are exact in fp32, so this is sin²'s 12 roundings, the division's 4, and the three other operations'.
    bound = torch.finfo(dtype).eps / 2 * exact.abs() + 19 * 2**-24 * ((exact - x).abs() + x.abs())
    assert ((got - exact).abs() <= bound).all()


def test_half_arguments_are_widened_before_any_arithmetic(apply):
    got = apply("all_half", [1, 100, 27.25, 0.5], [0, 2**-17, 37, -0.5]).half()
    assert_rounds_to(got, [1, 100.0763, 27.251080, 0.3775826], roundings=1)
