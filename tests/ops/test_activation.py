import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from definitions import DEFINITIONS, POINTS
from harness import FLOAT, check, snake, through_identity

import snakefuse as sf
from snakefuse import FusedActivation as Act


@pytest.mark.parametrize(("activation", "definition"), DEFINITIONS, ids=[repr(each) for each, _ in DEFINITIONS])
def test_factories(on, activation, definition):
    x = on.tensor(POINTS, on.finest)
    check(through_identity(on, POINTS, activation, on.finest), definition, x)
    check(activation(x), definition, x)


def test_descriptors_are_values():
    alpha = torch.ones(3)
    assert Act.elu(2) == Act.elu(alpha=2.0) != Act.celu(2)
    assert len({Act.snake(alpha), Act.snake(alpha), Act.snake(alpha.clone()), Act.relu()}) == 3
    with pytest.raises(AttributeError, match="immutable"):
        Act.elu().alpha = 2
    assert pickle.loads(pickle.dumps(Act.shrink(1, 2))) == copy.deepcopy(Act.shrink(1, 2)) == Act.shrink(1, 2)


def test_pickles_name_only_the_public_api():
    for stored in (Act.snake(torch.ones(3)), sf.pack(torch.ones(2, 2))):
        assert b"snakefuse." not in pickle.dumps(stored)


def test_tensor_parameters_are_read_on_every_call():
    slope = torch.ones(2)
    activation, x = Act.prelu(slope), -torch.eye(2)
    assert sf.matmul(x, -x, activation).diag().tolist() == [-1, -1]
    slope.data = torch.tensor([2.0, 3.0])
    assert sf.matmul(x, -x, activation).diag().tolist() == [-2, -3]


@pytest.mark.parametrize("spelling", ["function", "descriptor", "descriptor in a function"])
def test_a_vector_runs_along_the_channel_axis(on, spelling):
    def epilogue(*parameters, **options):
        if spelling == "function":
            return lambda y: sf.snake(y, *parameters, **options)
        activation = Act.snake(*parameters, **options)
        return activation if spelling == "descriptor" else lambda y: activation(y)

    # Every axis has the same size, so only the values can tell them apart.
    x, weight, alpha, beta = on.randn(8, 8, 8), on.randn(8, 8, 1), on.randn(8, dtype=FLOAT), on.randn(8).exp()
    with on.only(5):
        got = (
            sf.conv1d(x, weight, epilogue=epilogue(alpha, beta)),
            sf.conv1d(x[0], weight, epilogue=epilogue(alpha, beta, logscale=True)),
            sf.conv1d(x, weight, epilogue=epilogue(alpha, dim=-1)),
            sf.conv1d(x, weight, epilogue=epilogue(alpha.view(8, 1, 1))),
            sf.linear(x, weight[..., 0], epilogue=epilogue(alpha)),
        )

    def formula(x, weight, alpha, beta):
        y, column = F.conv1d(x, weight), (slice(None), None)
        logscale = snake(y[0], alpha.exp()[column], beta.exp()[column])
        others = snake(y, alpha), snake(y, alpha.view(8, 1, 1)), snake(F.linear(x, weight[..., 0]), alpha)
        return snake(y, alpha[column], beta[column]), logscale, *others

    check(got, formula, x, weight, alpha, beta)


def test_by_itself_a_vector_runs_along_axis_1():
    x, alpha = torch.randn(3, 3, 3, 3), torch.rand(3) + 0.5
    with sf.record() as launches:
        check(sf.snake(x, alpha), lambda x, alpha: snake(x, alpha.view(3, 1, 1)), x, alpha)
    assert [(launch.op, launch.backend) for launch in launches] == [("snake", "reference")]
    assert sf.snake(x.half(), alpha).dtype == torch.float16
