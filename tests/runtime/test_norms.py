"""Norms over time, with the style that scales them and the memory of their branches; and norms over channels."""

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, moved, no_warnings, ops_of, poison
from harness import FLOAT, REFERENCE
from runtime.networks import Layer
from torch import nn

pytestmark = no_warnings


class Statistics(nn.Module):
    def forward(self, x):
        return x.mean(-1, keepdim=True), x.var(-1, keepdim=True)


def with_own_kernels(on):
    if on.backend == "hopper":
        pytest.skip("cuda takes its moments")
    return on


@pytest.mark.parametrize("channels", [1, 5, 136])
def test_moments_hold_a_small_variance_about_a_large_mean(on, channels):
    fast = accelerate(with_own_kernels(on), Statistics(), torch.randn(1, channels, 30), strict=True)
    assert ops_of(fast).count("moments") == 1

    # Around the edges of tiles. On a GPU, also more tiles than are merged at a time.
    lengths = [2, 64, 65, 127, 1100] if on.device == "cpu" else [2, 64, 65, 127, 1100, 8193, 70_001]
    x = 1000 + torch.randn(len(lengths), channels, max(lengths) + 3)
    x[..., 0] += 50  # as zero padding makes an edge stand out
    x += torch.linspace(0, 3, x.shape[2])  # the tiles' means differ
    for item, frames in enumerate(lengths):
        x[item, :, frames:] = torch.nan
    (x,), runner = moved(on, x), fast._captured.runner

    def moments():
        poison(fast)
        return [torch.cat(each) for each in zip(*runner.run_items([x], lengths), strict=True)]

    means, variances = moments()
    for item, frames in enumerate(lengths):
        exact = x[item, :, :frames].double()
        torch.testing.assert_close(means[item, :, 0].double(), exact.mean(-1), rtol=1e-6, atol=0)
        torch.testing.assert_close(variances[item, :, 0].double(), exact.var(-1), rtol=1e-5, atol=0)
    for _ in range(1 if on.device == "cpu" else 3):
        assert all(map(torch.equal, moments(), (means, variances)))


def test_a_constant_has_no_negative_variance(on):
    fast = accelerate(with_own_kernels(on), Statistics(), torch.randn(1, 3, 30), strict=True)
    (x,) = moved(on, torch.tensor([0.1, 0.7, -11.5129])[None, :, None].repeat(1, 1, 2000))
    variances = fast(x)[1]
    assert ((variances >= 0) & (variances < 1e-9)).all()


def test_a_nan_stays_in_its_channel(on):
    fast = accelerate(with_own_kernels(on), Statistics(), torch.randn(1, 8, 30), strict=True)
    (x,) = moved(on, torch.randn(2, 8, 1500))
    x[1, 3, 1200] = torch.nan
    assert all(each.isnan().nonzero().tolist() == [[1, 3, 0]] for each in fast(x))


class Styled(nn.Module):
    def __init__(self, style, channels):
        super().__init__()
        self.conv, self.scale, self.shift = nn.Conv1d(16, channels, 3), *(nn.Linear(style, channels) for _ in "ab")

    def forward(self, x, style):
        return F.instance_norm(self.conv(x)) * self.scale(style).tanh()[..., None] + self.shift(style)[..., None]


@pytest.mark.parametrize(("style", "channels"), [(7, 16), (128, 72), (300, 24)])
def test_a_style_is_one_matrix_times_a_vector(on, style, channels):
    model = Styled(style, channels)
    fast = accelerate(on, model, (torch.randn(1, 16, 20), torch.randn(1, style)), time_dim=(-1, None), strict=True)
    assert_agrees(fast, model, *moved(on, (torch.randn(3, 16, 9), torch.randn(3, style))))

    workspace = fast._captured.runner.workspace
    steps = workspace.binding(fast._captured.runner.plan.arguments.size).stages[0]
    (linear,) = (each.bound for each in steps if "and 1 more" in each.node.label)
    assert linear.problem.x.dtype == FLOAT
    if on.backend == "triton":
        assert linear.kernel.plan.blocks.contraction == "one_row"


class Branches(nn.Module):
    """They start from a sum that no convolution's epilogue can hold."""

    def __init__(self, count):
        super().__init__()
        self.left, self.right = nn.Conv1d(16, 16, 1), nn.Conv1d(16, 16, 2)
        self.branches = nn.ModuleList(nn.Conv1d(16, 16, 3, padding=1) for _ in range(count))

    def forward(self, x):
        x = self.left(x) + F.pad(self.right(x), (1, 0), "reflect")
        total = x
        for slope, branch in enumerate(self.branches):
            total = total + (branch(F.leaky_relu(F.instance_norm(x), slope / 8)) + x)
        return total


def test_branches_share_their_moments_and_take_no_more_memory_for_being_many():
    arenas = []
    for count in (3, 6):
        model = Branches(count)
        fast = accelerate(REFERENCE, model, torch.randn(1, 16, 2000), strict=True)
        assert_agrees(fast, model, torch.randn(2, 16, 31))
        runner = fast._captured.runner
        arenas.append(runner.workspace.binding(runner.plan.arguments.size).bytes)

        kernels = runner.workspace.executable.storage.stages[0].kernels
        assert ops_of(fast).count("moments") == 1
        (padded,) = kernels[ops_of(fast).index("pad1d")].outputs
        assert sum(padded in node.inputs for node in kernels) == 1  # it is added once
    assert arenas[0] == arenas[1]


def by_hand(x, eps=1e-3):
    centred = x - x.mean(1, keepdim=True)
    return 0.5 + 2 * (centred / (centred.pow(2).mean(1, keepdim=True) + eps).sqrt())


@pytest.mark.parametrize("channels", [3, 100, 1030])
@pytest.mark.parametrize("kind", ["layer", "RMS"])
def test_a_norm_over_channels_is_one_kernel(audio, kind, channels):
    norm = {"layer": nn.LayerNorm, "RMS": nn.RMSNorm}[kind](channels, eps=1e-5)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    (x,) = moved(audio, 30 + torch.randn(2, 19, channels))  # whose mean must not drown its variance
    fast = accelerate(audio, norm, x[:1, :9], time_dim=1, strict=True)
    assert fast.report().fused == (f"{kind} norm {channels}",)

    x[0, 3, 1] = x[1, 5:] = torch.nan
    poison(fast)
    (got, _), expected = fast(x, lengths=[19, 5]), norm.double()(x.double()).detach()
    expected[1, 5:] = 0
    torch.testing.assert_close(
        got.double(), expected, rtol=0, atol=3e-5 * expected.nan_to_num().abs().max(), equal_nan=True
    )


WRITTEN_OUT = {
    "a layer norm": (by_hand, 1),
    "an RMS norm": (lambda x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * torch.arange(8.0)[:, None], 1),
    "a norm that is used twice": (lambda x: by_hand(x) * by_hand(x).tanh(), 1),
    "a sum for the mean": (lambda x: x * torch.rsqrt(x.square().sum(1, keepdim=True) + 1e-6), 0),
    "another signal's spread": (lambda x: x.tanh() * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6), 0),
    "eps outside the root": (lambda x: x / (x.square().mean(1, keepdim=True).sqrt() + 0.1), 0),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_norm_is_known_by_its_arithmetic(name):
    function, norms = WRITTEN_OUT[name]
    fast = accelerate(REFERENCE, Layer(function), torch.randn(1, 8, 20), strict=True)
    assert ops_of(fast).count("norm") == norms
    assert_agrees(fast, function, torch.randn(2, 8, 9))
