"""A derived program gives the gradients that autograd finds in the composition."""

import pytest
import torch

from snakefuse.expr.derivative import Request, differentiate
from snakefuse.expr.evaluate import evaluate
from snakefuse.expr.program import ARITY, parse, spell

DOUBLE = torch.float64


@pytest.mark.parametrize("op", ARITY)
def test_each_primitive(op):
    values = torch.tensor([-2.5, -1, -0.25, 0, 0.25, 1, 2, 3.5], dtype=DOUBLE)  # every pair, so ties and kinks too
    inputs = [each.clone().requires_grad_() for each in torch.cartesian_prod(values, values, values).unbind(1)]
    text = f"v1;input;load 0;load 1;{op} {' '.join('012'[: ARITY[op]])};mul 3 2;store 4 same"
    seed = torch.linspace(0.5, 2, len(inputs[0]), dtype=DOUBLE)
    (y,) = evaluate(parse(text), inputs[0], inputs[1:], DOUBLE)
    expected = torch.autograd.grad(y, inputs, seed, materialize_grads=True)

    derivative = differentiate(text, (True,), tuple(Request(slot, DOUBLE) for slot in (None, 0, 1)), True)
    tensors = [seed, *inputs[1:]]
    outputs = evaluate(parse(derivative.text), inputs[0], [tensors[index] for index in derivative.reads], DOUBLE)
    got = dict(zip(derivative.computes, outputs, strict=True))
    # Autograd rounds the gradient of a cast to that cast's dtype, and a kernel does not.
    tolerance = {"to_float16": 2**-11, "to_bfloat16": 2**-8}.get(op, 1e-12)
    for index, wanted in enumerate(expected):
        ours = got.get(index, torch.zeros_like(wanted))
        torch.testing.assert_close(ours, wanted, rtol=tolerance, atol=1e-14, equal_nan=True)


def test_a_skip_needs_no_program_and_a_scale_no_input():
    requests = (Request(None, torch.float16), Request(0, torch.float16))
    skip = differentiate("v1;input;load 0;add 0 1;store 2 same", (True,), requests, True)
    assert (skip.text, skip.passes) == (None, ((0, 0), (1, 0)))
    mean = differentiate("v1;input;load 0;add 0 1;const 3;div 2 3;store 4 same", (True,), requests, True)
    assert (mean.reads, mean.computes, mean.reads_input) == ((0,), (0, 1), False)


def test_a_derivative_past_the_limits_is_refused():
    chain = ";".join(f"tanh {index}" for index in range(100))
    assert differentiate(f"v1;input;{chain};store 100 same", (True,), (Request(None, DOUBLE),), True) is None


def test_spelling_undoes_parsing():
    program = parse(
        "v1;input;load 0;const -inf;const 1e-09;where 1 2 3;sin 0;mul 5 5;store 4 float32;sum 6;store 0 same"
    )
    assert parse(spell(program)) == program
