"""Small torch models as ONNX files, and sessions of ours beside onnxruntime's."""

import io
import warnings

import numpy
import torch
import torch.nn.functional as F
from engines import assert_close
from torch import nn
from zoo import peer

import snakefuse as sf

C = 8


class Model(nn.Module):
    """Three convolutions, with `between` after the first."""

    def __init__(self, between=lambda x: x, *parts, channels=16):
        super().__init__()
        self.between, self.parts = between, nn.ModuleList(parts)
        self.first, self.up = nn.Conv1d(C, 16, 5, padding=2), nn.ConvTranspose1d(channels, 8, 8, 4, 2, output_padding=1)
        self.last = nn.Conv1d(8, 1, 3, padding=2, dilation=2)

    def forward(self, x, *others):
        return self.last(F.leaky_relu(self.up(self.between(self.first(x), *self.parts, *others)), 0.1)).tanh()


def exported(model, *args, free=((0, 2),), opset=17):
    """`free` has each argument's axes that may change."""
    peer("onnx")
    file, names = io.BytesIO(), [f"in{index}" for index in range(len(args))]
    axes = {name: {axis: f"{name}_{axis}" for axis in its} for name, its in zip(names, free, strict=False)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), args, file, input_names=names, dynamic_axes=axes, opset_version=opset, dynamo=False
        )
    return file.getvalue()


def feed_of(*args):
    return {f"in{index}": each.numpy() for index, each in enumerate(args)}


def assert_runs_alike(session, model, feed, precision="fp32"):
    """Through the launches of its report."""
    expected = peer("onnxruntime").InferenceSession(model).run(None, feed)
    session.run(None, feed)
    with sf.record() as launches:
        got = session.run(None, feed)
    assert tuple(launches) == session.report().launches
    for ours, theirs in zip(got, expected, strict=True):
        assert isinstance(ours, numpy.ndarray)
        assert_close(torch.from_numpy(ours), torch.from_numpy(theirs), precision)
