"""Random small convolutional networks, for hypothesis."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import snakefuse as sf

C = 8


class Layer(nn.Module):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(children)

    def extra_repr(self):
        return repr(self.function)

    def forward(self, x):
        return self.function(x, *self.parts)


def _gate(x, conv):
    a, b = conv(x).chunk(2, 1)
    return a.tanh() * b.sigmoid()


def _to_whole_frames(x, conv, mode):
    frames = math.ceil(x.shape[-1] / conv.stride[0])
    return conv(F.pad(x, (conv.kernel_size[0] - conv.stride[0], frames * conv.stride[0] - x.shape[-1]), mode))


def _istft(x, conv):
    return conv(torch.istft(torch.complex(x[:, :4], x[:, 4:]), 6, 2, window=torch.hamming_window(6).to(x))[:, None])


def _between(low, high):
    return st.integers(low, high)


MODES = st.sampled_from(["constant", "reflect", "replicate"])


@st.composite
def _same_length(draw, depth):
    kind = draw(
        st.sampled_from(["conv", "conv", "snake", "antialias", "gate", "norm", *["skip", "join", "unet"] * depth])
    )
    if kind == "conv":
        taps, dilation, mode = draw(_between(1, 5)), draw(_between(1, 3)), draw(MODES)
        left = draw(_between(0, (taps - 1) * dilation))
        conv = nn.Conv1d(C, C, taps, dilation=dilation, groups=draw(st.sampled_from([1, C])))
        return Layer(lambda x, conv: conv(F.pad(x, (left, (taps - 1) * dilation - left), mode)), conv)
    if kind == "snake":
        return Layer(lambda x: x + x.sin() ** 2)
    if kind == "antialias":
        return sf.nn.AntiAliasedActivation(sf.nn.Snake(C))
    if kind == "gate":
        return Layer(_gate, nn.Conv1d(C, 2 * C, 3, padding=1))
    if kind == "norm":
        return Layer(lambda x: F.layer_norm(x.mT, (C,), eps=0.1).mT)
    if kind == "unet":
        down, up = nn.Conv1d(C, C, 3, 2, 1), nn.ConvTranspose1d(C, C, 4, 2)
        return Layer(lambda x, down, up: x + up(down(x))[..., : x.shape[-1]], down, up)
    branch = nn.Sequential(*draw(st.lists(_same_length(depth - 1), min_size=1, max_size=2)))
    if kind == "skip":
        return Layer(lambda x, branch: x + branch(x), branch)
    return Layer(lambda x, branch: torch.cat([x[:, 3:], branch(x)[:, :3]], 1), branch)


@st.composite
def _other_length(draw):
    kind, stride = draw(st.sampled_from(["up", "up", "down", "whole", "pad", "istft"])), draw(_between(1, 3))
    if kind == "up":
        crop, extra, dilation = draw(_between(0, 3)), draw(_between(0, stride - 1)), draw(_between(1, 2))
        return nn.ConvTranspose1d(C, C, draw(_between(1, 6)), stride, crop, extra, dilation=dilation)
    if kind == "down":
        return nn.Conv1d(C, C, draw(_between(1, 5)), stride, draw(_between(0, 4)))
    if kind == "whole":
        return Layer(partial(_to_whole_frames, mode=draw(MODES)), nn.Conv1d(C, C, 2 * stride, stride))
    if kind == "istft":
        return Layer(_istft, nn.Conv1d(1, C, 2))
    return Layer(partial(F.pad, pad=(draw(_between(-2, 3)), draw(_between(-2, 3))), mode=draw(MODES)))


@st.composite
def networks(draw):
    layers = draw(st.lists(_same_length(1), min_size=1, max_size=3)) + draw(st.lists(_other_length(), max_size=2))
    return nn.Sequential(nn.Conv1d(C, C, 3, padding=draw(_between(0, 2))), *draw(st.permutations(layers))).eval()


def snake(width):
    activation = sf.nn.Snake(width)
    nn.init.uniform_(activation.alpha, 0.5, 2)
    return activation


def unit(width, taps=7, dilation=1, **options):
    first = nn.Conv1d(width, width, taps, padding="same", dilation=dilation, **options)
    branch = nn.Sequential(snake(width), first, snake(width), nn.Conv1d(width, width, 1))
    return Layer(lambda x, branch: x + branch(x), branch)


def stage(width, *layers):
    return nn.Sequential(nn.Conv1d(8, width, 3, padding=1), *layers, snake(width), nn.Conv1d(width, 8, 3, padding=1))
