"""An operator that no pass and no back end has heard of. All that they do with it follows from its own answers."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from engines import assert_agrees, assert_close, no_warnings, seeded
from torch import nn

import snakefuse as sf
from snakefuse.frontends.torch.rules.table import RULES
from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.problem import Problem, TensorInfo

pytestmark = no_warnings


@dataclass(frozen=True)
class Smoothing(Operator):
    """The mean of a row and its neighbours, with zeros past the ends. It states no reach."""

    radius: int
    name = "smoothing"

    def types(self, inputs):
        return inputs

    def compose(self, x, operands):
        return [F.avg_pool1d(x, 2 * self.radius + 1, 1, self.radius)]


class SmoothingWithReach(Smoothing):
    def reach(self, inputs):
        return [Reach(past=self.radius, future=self.radius)]


def accelerated(monkeypatch, operator, **options):
    def rule(build, x, taps, stride, padding, *_):
        return build.add(operator(padding[0]), x.shaped("ct"))

    monkeypatch.setitem(RULES, "avg_pool1d", rule)
    model = nn.Sequential(
        nn.Conv1d(8, 8, 3, padding=1), nn.AvgPool1d(5, 1, 2), nn.Tanh(), nn.Conv1d(8, 8, 3, padding=1)
    )
    return model, sf.accelerate(model, torch.randn(1, 8, 20), strict=True, **options)


def test_its_composition_runs_between_the_kernels(monkeypatch):
    (model, fast), x = accelerated(monkeypatch, Smoothing), torch.randn(2, 8, 33)
    assert [each.op for each in fast.report().launches if each.backend != "cpu"] == ["smoothing"]
    assert_agrees(fast, model, x)
    assert_close(fast(x, lengths=[33, 6])[0][1:, :, :6], seeded(model, x[1:, :, :6]), "fp32")


def test_without_a_reach_it_cannot_stream(monkeypatch):
    _, fast = accelerated(monkeypatch, Smoothing)
    with pytest.raises(RuntimeError, match="`1: smoothing`: it does not say how far into the past and the future"):
        fast.stream()


def test_with_a_reach_it_streams(monkeypatch):
    (model, fast), x = accelerated(monkeypatch, SmoothingWithReach), torch.randn(2, 8, 60)
    stream = fast.stream()
    assert stream.lookahead == 1 + 2 + 1
    pieces = [*map(stream.push, x.split([20, 1, 1, 7, 31], -1)), stream.flush()]
    assert [each.shape[-1] for each in pieces] == [16, 1, 1, 7, 31, 4]
    assert_close(torch.cat(pieces, -1), seeded(model, x), "fp32")


def test_a_back_end_declines_it(on_kernels):
    info = TensorInfo((1, 8, 9), (72, 1, 8), torch.float16)
    problem = Problem(Smoothing(2), torch.device(on_kernels.device), info, (), (info,), info.shape, is_ragged=True)
    assert "kernel" in on_kernels.implementation.declines(problem)
