"""Graphs of torch's calls, at a size that keeps coming."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, seeded
from harness import GPU_BACKENDS, REFERENCE
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import ZOO

from snakefuse.frontends.torch.replayable import is_replayable
from snakefuse.runtime import repeats

pytestmark = no_warnings


class Excited(nn.Module):
    """A long source that stays in torch, with `middle` in it."""

    def __init__(self, middle=lambda x: x, returns_source=False):
        super().__init__()
        self.middle, self.returns_source, self.conv = middle, returns_source, nn.Conv1d(16, 16, 3)

    def forward(self, x):
        source = (x * torch.randn_like(x)).flip(-1)
        source[:, 0] = 0
        for step in range(14):
            source = (self.middle(source) if step == 7 else source).roll(1, -1).sin() + 0.1 * torch.rand_like(x)
        source = source.flip(1)
        return (self.conv(source), source.unfold(-1, 2, 2)) if self.returns_source else self.conv(source)


def graphed(fast):
    """The names of the calls in each run that is worth a graph."""
    runs = [calls for stage in repeats.split_calls(fast._captured.runner.plan) for calls, worth in stage if worth]
    return [[call.name for _, call, _ in calls] for calls in runs]


UNSAFE = {
    "stft": lambda x: x + torch.stft(x[:, 0], 4, 1, window=torch.ones(4), return_complex=True).abs()[:, :1, 1:],
    "item": lambda x: x / x.abs().max().item(),
    "__getitem__": lambda x: x[:, list(range(16))],
    "rand": lambda x: x + torch.rand(x.shape, generator=torch.default_generator),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_call_that_no_graph_can_hold_splits_the_run(name):
    runs = graphed(accelerate(REFERENCE, Excited(UNSAFE[name]), torch.randn(1, 16, 20)))
    assert len(runs) == 2
    assert not any(name in run for run in runs)


def test_no_graph_copies_between_devices():
    here, there, device = torch.ones(()), torch.ones((), device="meta"), torch.device("meta")
    assert is_replayable(torch.ops.aten.copy_.default, (there, there), there, device)
    assert not is_replayable(torch.ops.aten.copy_.default, (there, here), there, device)
    assert not is_replayable(torch.ops.aten._to_copy.default, (there,), here, device)


def test_what_the_model_returns_is_in_no_graph():
    assert len(graphed(accelerate(REFERENCE, Excited(), torch.randn(1, 16, 20)))) == 1
    assert graphed(accelerate(REFERENCE, Excited(returns_source=True), torch.randn(1, 16, 20))) == []


class Tape(TorchDispatchMode):
    """Stands for a CUDA graph and its maker on the CPU: it repeats operators on the tensors that they first had."""

    def __init__(self, device):
        super().__init__()
        self._operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__:
            self._operators.append((func, args, kwargs or {}, result))
        return result

    def capture(self, launch):
        with torch.random.fork_rng(devices=[]), Tape(None) as tape:
            launch()
        return tape

    def replay(self):
        for func, args, kwargs, result in self._operators:
            result.copy_(func(*args, **kwargs))


def replaying(on, model, example, **options):
    fast = accelerate(on, model, example, **options)
    runner = fast._captured.runner
    if on.device == "cpu":
        with mock.patch.object(repeats, "GraphMaker", Tape):
            runner.runs = [
                [
                    repeats.ReplayableRun(calls, torch.device("cpu")) if worth else repeats.Run(calls)
                    for calls, worth in s
                ]
                for s in repeats.split_calls(runner.plan)
            ]
    (run,) = (run for stage in runner.runs for run in stage if isinstance(run, repeats.ReplayableRun))
    return fast, run


TARGETS = [pytest.param(REFERENCE, id="tape"), *GPU_BACKENDS]


@pytest.mark.parametrize("target", TARGETS)
def test_a_replay_gives_the_same_bits_and_draws_as_much(target):
    on, entry = target.or_skip(), ZOO["kokoro"]
    model = entry.build()
    fast, run = replaying(on, model, entry.inputs(1, 20), time_dim=entry.time_dim)
    assert len(run.calls) > 30

    def outcome(args):
        return seeded(fast, *args), torch.rand(4, device=on.device)

    for batch, frames in [(1, 9), (2, 7)]:
        first, second = (moved(on, entry.inputs(batch, frames, seed=seed)) for seed in (0, 1))
        before, expected = run.captured, [outcome(first), outcome(second)]
        assert run.captured is before
        for _ in range(4):  # while the kernels' graphs are captured too
            with torch.inference_mode():
                assert all(map(torch.equal, outcome(first), expected[0]))
            assert all(map(torch.equal, outcome(second), expected[1]))
        assert run.captured is not before
        assert_agrees(fast, model, *first)
        assert not torch.equal(fast(*first), fast(*first))


@pytest.mark.parametrize("target", TARGETS)
def test_what_a_graph_cannot_serve_is_launched(target):
    on, model = target.or_skip(), Excited()
    fast, run = replaying(on, model, torch.randn(1, 16, 20))
    (x,) = moved(on, torch.randn(2, 16, 12))
    for _ in range(3):
        assert_agrees(fast, model, x[:1])
    captured = run.captured
    assert captured

    alone = seeded(lambda: torch.cat([model(x[:1]), model(x[1:])]))
    for _ in range(3):
        assert_close(seeded(fast, x, lengths=[12, 12])[0], alone, fast.report().precision)
    for _ in range(3):
        assert_agrees(fast, model, F.pad(x[:1], (0, 1))[..., :12])  # with gaps
    for frames in (5, 6, 5, 6, 5, 6):
        assert_agrees(fast, model, x[:1, :, :frames].contiguous())
    assert_agrees(fast, model, x[:1].mT.contiguous().mT)
    with mock.patch.object(repeats, "_MOST_BYTES", 100):
        for _ in range(3):
            assert_agrees(fast, model, x)
    assert run.captured is captured
