"""Models on hopper's claims. With no GPU, what it claims runs as its composition."""

import pytest
import torch
from engines import assert_agrees, assert_close, poison, seeded
from harness import HOPPER, REFERENCE

import snakefuse as sf
from snakefuse.backends.cuda.gates import GatedProduct
from snakefuse.backends.cuda.units import ResidualUnit
from snakefuse.backends.hopper import HopperBackend
from snakefuse.backends.hopper.chain.operator import Chain
from snakefuse.backends.reference import ReferenceBackend
from snakefuse.ir.length import Size

_CLAIMED = ResidualUnit, Chain, GatedProduct
TARGETS = [pytest.param(REFERENCE, id="composed"), pytest.param(HOPPER, id="hopper", marks=pytest.mark.gpu)]


class ComposingBackend(ReferenceBackend):
    claims = HopperBackend.claims

    def declines(self, problem):
        return HopperBackend().declines(problem) if isinstance(problem.operation, _CLAIMED) else None


def claimed(fast, kind, batch=1, frames=100):
    """The bound kernels of that operator."""
    (nodes,) = fast._captured.runner.workspace.binding(Size(batch, frames)).stages
    return [each.bound for each in nodes if type(each.node.op) is kind]


def accelerated(on, model, kind, count, precision="fp16", frames=100):
    example = torch.randn(1, 8, frames, device=on.device)
    fast = sf.accelerate(model.to(on.device), example, backend=on.backend, precision=precision)
    assert fast.report().precision == precision
    assert [each.launch.backend for each in claimed(fast, kind)] == [on.backend] * count
    return fast


def assert_ragged_agrees(fast, model, x, lengths):
    """Past its length an item holds NaN, and so does all that earlier calls left."""
    x = x.masked_fill(torch.arange(x.shape[2], device=x.device) >= x.new_tensor(lengths)[:, None, None], torch.nan)
    fast(x, lengths=lengths)
    poison(fast)
    audio, counts = fast(x, lengths=lengths)
    for item, (length, count) in enumerate(zip(lengths, counts.tolist(), strict=True)):
        expected = seeded(model, x[item : item + 1, :, :length])
        assert_close(audio[item : item + 1, :, :count], expected, fast.report().precision)
        assert not audio[item, :, count:].any()


def check_every_use(fast, model, streams=True):
    x = torch.randn(3, 8, 333, device=next(model.parameters()).device)
    assert_agrees(fast, model, x)
    assert_agrees(fast, model, x[:1, :, :5])
    assert torch.equal(fast(x), fast(x))
    assert_ragged_agrees(fast, model, x, [333, 1 if streams else 9, 70])  # a norm needs a few rows
    if streams:
        stream = fast.stream()
        pieces = [*map(stream.push, x.split(37, -1)), stream.flush()]
        assert_close(torch.cat(pieces, -1), seeded(model, x), fast.report().precision)
