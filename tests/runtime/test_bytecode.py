"""Each version of Python spells a call in its own way."""

import dis

import pytest

from snakefuse.frontends.torch.bytecode import is_called

CALLS = ["f()", "f(a, b=1)", "f(*a, **b)", "f(a or b)", "f(a if b else a(b)) + 1", "a(f(b))", "f([each for each in a])"]
OTHER_USES = [
    "a(f)",
    "a(f, b())",
    "f.a(b)",
    "f.a(*b)",
    "f[0](a)",
    "a + f",
    "(f, a())",
    "a(b=f)",
    "f or a()",
    "a(*f)",
    "a.b(f)",
    "a(b, f)",
]


@pytest.mark.parametrize("parameters", ["a, b", "a, b, f"], ids=["global", "local"])
@pytest.mark.parametrize("expression", CALLS + OTHER_USES)
def test_a_call_of_a_variable_is_told_from_its_other_uses(expression, parameters):
    steps = list(dis.get_instructions(eval(f"lambda {parameters}: {expression}")))
    loads = [at for at, step in enumerate(steps) if step.opname.startswith("LOAD") and _last_name(step) == "f"]
    assert any(is_called(steps, index) for index in loads) == (expression in CALLS)


def _last_name(step):
    return step.argval[-1] if isinstance(step.argval, tuple) else step.argval
