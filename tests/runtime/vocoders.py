"""A tiny vocoder to give habits to, and ways to tell how a call of it ran."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from engines import assert_close, seeded
from torch import nn

import snakefuse as sf
from snakefuse.runtime import following

C = 8


class Vocoder(nn.Module):
    """`middle(model, hidden, *more)` lies between its first layer and the rest."""

    gain = 1.0

    def __init__(self, middle=lambda model, hidden: hidden):
        super().__init__()
        self.middle = middle
        self.first, self.up = nn.Conv1d(C, C, 3, padding=1), nn.ConvTranspose1d(C, C, 4, 2, 1)
        self.last = nn.Conv1d(C, 1, 3, padding=1)

    def forward(self, x, *more):
        return self.gain * self.last(self.up(self.middle(self, self.first(x).tanh(), *more)).tanh())


def latents(frames=20, batch=1, device="cpu"):
    return torch.randn(batch, C, frames).to(device)


def assert_answers(fast, model, *args, is_fused=True, precision="fp32"):
    """`fast` goes first, so it has no help from whatever the original does to itself."""
    with sf.record() as launches:
        got = seeded(fast, *args)
    assert_close(got, seeded(model, *args), precision)
    if is_fused is not None:
        assert any(each.op == "conv_transpose1d" for each in launches) == is_fused


@contextmanager
def counting_captures():
    with mock.patch.object(following, "build", wraps=following.build) as build:
        yield build


@contextmanager
def quietly():
    """For where the original may run."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "snakefuse")
        yield
