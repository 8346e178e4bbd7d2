"""Accelerates a model on one back end, and judges it against the original."""

import math
from contextlib import nullcontext

import pytest
import torch
from harness import BACKENDS, FLOAT

import snakefuse as sf

# The least SNR in dB, and the worst sample's error as a share of the peak.
BOUNDS = {"fp32": (90, 1e-4), "tf32": (48, 1e-2), "fp16": (48, 1e-2), "bf16": (30, 8e-2)}
WITHOUT_INTERPRETER = [each for each in BACKENDS if each.id != "interpreter"]


def accelerate(on, model, example, **options):
    """In the finest precision that the back end has. The launches must be its own, or for hopper its helper's."""
    getattr(model, "__self__", model).to(on.device)
    options = {"precision": "fp32" if on.finest == FLOAT else "fp16"} | options
    with on.forced() if on.backend != "cpu" else nullcontext():  # on `cpu`, with Winograd
        fast = sf.accelerate(model, moved(on, example), backend=on.backend, **options)
    report = fast.report()
    assert report.precision == options["precision"]
    backends = {launch.backend for launch in report.launches}
    assert backends
    assert backends <= on.team
    return fast


def moved(on, args):
    args = (args,) if isinstance(args, torch.Tensor) else args
    return tuple(each.to(on.device) if isinstance(each, torch.Tensor) else each for each in args)


@torch.no_grad()
def seeded(model, *args, **kwargs):
    torch.manual_seed(1)
    return model(*args, **kwargs)


def snr(got, expected):
    error = (got.double() - expected.double()).norm()
    return 20 * math.log10(expected.double().norm() / error) if error else math.inf


def assert_close(got, expected, precision):
    least, worst = BOUNDS[precision]
    assert (got.shape, got.dtype, got.device) == (expected.shape, expected.dtype, expected.device)
    assert expected.abs().max() > 1e-3
    assert (got.double() - expected.double()).abs().max() <= worst * expected.abs().max()
    assert snr(got, expected) >= least


def assert_agrees(fast, model, *args):
    """Whatever an earlier call left in the arena, and through the kernels."""
    report, expected = fast.report(), seeded(model, *args)
    poison(fast)
    with sf.record() as launches:
        got = seeded(fast, *args)
    assert tuple(launches) == report.launches
    assert_close(got, expected, report.precision)


def poison(fast):
    """All ones is NaN in every float type."""
    for block in fast._captured.runner.workspace._blocks:
        if isinstance(block, torch.Tensor):
            block.fill_(255)
        else:
            block.write(torch.full((block.size,), 255, dtype=torch.uint8))


def ops_of(fast):
    return [launch.op for launch in fast.report().launches]


no_warnings = pytest.mark.filterwarnings("error:snakefuse")
