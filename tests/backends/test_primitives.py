"""Each back end's spelling of each primitive, over ordinary, extreme and special values."""

import pytest
import torch
from definitions import PRIMITIVES, check_primitive, primitive_arguments
from harness import BFLOAT, FLOAT, HALF, through_identity

from snakefuse.expr.program import ARITY


def test_every_primitive_is_listed():
    assert PRIMITIVES.keys() == ARITY.keys()


@pytest.mark.parametrize("name", PRIMITIVES)
def test_accuracy(on, name):
    if name == "to_bfloat16" and BFLOAT not in on.dtypes:
        pytest.skip("no bfloat16 in the interpreter")
    function, arguments = PRIMITIVES[name][0], primitive_arguments(name)
    a, *rest = (argument.to(on.device) for argument in arguments)
    got = through_identity(on, [0] * len(a), lambda y: function(y + a, *rest).float(), HALF)
    check_primitive(name, got, arguments)


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_sines_of_absurd_angles_stay_bounded(on, dtype):
    angles = on.tensor([1e7, -3e8, 1e9, 1e20, -1e30], FLOAT)
    got = through_identity(on, [0] * 5, lambda y: (torch.sin(y + angles) ** 2).to(dtype), HALF)
    assert ((got >= 0) & (got <= 1.000001)).all()
