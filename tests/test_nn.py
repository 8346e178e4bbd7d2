import harness
import pytest
import torch
import torch.nn.functional as F
from models.makers import old_weight_norm, peer, randomise

import snakefuse as sf

LAYERS = [
    ("Conv1d", (8, 16, 3), {"padding": "same", "dilation": 2}, (2, 8, 20)),
    ("Conv1d", (8, 16, 4, 2, 3), {"groups": 2, "padding_mode": "reflect", "bias": False}, (8, 20)),
    ("ConvTranspose1d", (8, 16, 4, 2, 1, 1), {"dilation": 2, "groups": 2}, (2, 8, 20)),
    ("Linear", (8, 16), {}, (2, 5, 8)),
]
NORMS = {
    "plain": lambda layer: layer,
    "hook": torch.nn.utils.weight_norm,
    "parametrization": torch.nn.utils.parametrizations.weight_norm,
}


def assert_drops_in(ours, theirs, shape, op):
    """The same keys and starting values; and on random weights, one launch, the same result and gradients."""
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(randomise(theirs).state_dict())
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    with sf.record() as launches:
        got = ours.double()(x)
    assert launches == [(op, "reference")]
    expected = theirs.double()(x)
    torch.testing.assert_close(got, expected)
    seed = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(y, [x, *(each for each in module.parameters() if each.requires_grad)], seed)
        for y, module in ((got, ours), (expected, theirs))
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("name", "arguments", "options", "shape"), LAYERS)
def test_layers_replace_torchs(name, arguments, options, shape, norm):
    def build(namespace):
        torch.manual_seed(0)
        with old_weight_norm():
            return NORMS[norm](getattr(namespace, name)(*arguments, **options))

    op = {"Conv1d": "conv1d", "ConvTranspose1d": "conv_transpose1d", "Linear": "linear"}[name]
    assert_drops_in(build(sf.nn), build(torch.nn), shape, op)


@pytest.mark.parametrize("options", [{}, {"alpha": 2.0}, {"alpha_logscale": True}, {"alpha_trainable": False}])
@pytest.mark.parametrize("name", ["Snake", "SnakeBeta"])
def test_snakes_replace_bigvgans(name, options):
    theirs = getattr(peer("bigvgan.activations"), name)(6, **options)
    assert_drops_in(getattr(sf.nn, name)(6, **options), theirs, (2, 6, 6), "snake")


@pytest.mark.parametrize("arguments", [(), (3, 3, None, None), (2, 2, 9, 16)])
def test_the_anti_aliased_activation_replaces_bigvgans(arguments):
    their_type, their_snake = peer("bigvgan.alias_free_activation.torch").Activation1d, peer("bigvgan.activations")
    for activation in (sf.nn.SnakeBeta, their_snake.SnakeBeta):
        ours = sf.nn.AntiAliasedActivation(activation(6, alpha_logscale=True), *arguments)
        theirs = their_type(their_snake.SnakeBeta(6, alpha_logscale=True), *arguments)
        assert_drops_in(ours, theirs, (2, 6, 13), "antialias")


def test_modules_fuse_into_a_layer(on):
    conv, before, after = sf.nn.Conv1d(16, 24, 3, padding=1), sf.nn.Snake(16), sf.nn.SnakeBeta(24)
    randomise(torch.nn.ModuleList([conv, before, after])).to(on.device, torch.float16)
    x = on.layer()[0]
    with on.only():
        got = conv(x, prologue=before, epilogue=after)

    def formula(x, weight, bias, first, alpha, beta):
        return harness.snake(F.conv1d(harness.snake(x, first), weight, bias, padding=1), alpha, beta)

    parameters = [each[:, None] for each in (before.alpha, after.alpha, after.beta)]
    harness.check(got, formula, x, conv.weight, conv.bias, *parameters)


def test_snake_after_a_linear_runs_along_the_features():
    linear, snake, x = sf.nn.Linear(4, 5), randomise(sf.nn.Snake(5)), torch.randn(2, 5, 4)
    expected = harness.snake(F.linear(x, linear.weight, linear.bias), snake.alpha)
    torch.testing.assert_close(linear(x, epilogue=snake), expected)


def test_a_fused_module_keeps_its_hooks_and_overrides():
    class Doubled(sf.nn.Snake):
        def forward(self, x):
            return 2 * super().forward(x)

    conv, hooked, x = sf.nn.Conv1d(4, 4, 1), sf.nn.Snake(4), torch.randn(1, 4, 9)
    hooked.register_forward_hook(lambda module, arguments, y: 2 * y)
    for module in (Doubled(4), hooked):
        torch.testing.assert_close(conv(x, epilogue=module), 2 * harness.snake(conv(x), 1.0))


def test_output_size():
    ours, theirs = sf.nn.ConvTranspose1d(4, 4, 3, 3), torch.nn.ConvTranspose1d(4, 4, 3, 3)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(1, 4, 5)
    torch.testing.assert_close(ours(x, [17], epilogue=torch.tanh), theirs(x, [17]).tanh())


@pytest.mark.parametrize("norm", ["hook", "parametrization"])
def test_a_loaded_weight_norm_is_not_stale(norm):
    with old_weight_norm():
        conv = NORMS[norm](sf.nn.Conv1d(1, 1, 2, bias=False))
    conv(torch.ones(1, 1, 2))
    conv.load_state_dict({"weight_g": torch.tensor([[[10.0]]]), "weight_v": torch.tensor([[[3.0, 4.0]]])})
    assert conv(torch.ones(1, 1, 2)).item() == pytest.approx(14)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: sf.nn.Snake(0), ValueError, "in_features must be at least 1, got 0"),
        (lambda: sf.nn.SnakeBeta(2.5), TypeError, "in_features must be an integer, got 2.5"),
        (lambda: sf.nn.Snake(4)(torch.ones(1, 5, 4)), ValueError, "alpha has 4 values"),
        (lambda: sf.nn.AntiAliasedActivation("snake"), TypeError, "activation must be a module or a function"),
        (lambda: sf.nn.AntiAliasedActivation(sf.nn.Snake), TypeError, r"such as Snake\(channels\)"),
        (lambda: sf.nn.AntiAliasedActivation(torch.tanh, 2, 4), ValueError, "must be equal, got 2 and 4"),
        (lambda: sf.nn.AntiAliasedActivation(torch.tanh, 4, 4, 3), ValueError, "at least up_ratio, 4, got 3"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
