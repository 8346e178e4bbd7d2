"""ONNX models in `check` and `demo`: a session where the command runs, and its speed beside onnxruntime's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy
import torch

from snakefuse.cli.common import fail
from snakefuse.cli.placement import Placement
from snakefuse.cli.speed import milliseconds
from snakefuse.onnx import InferenceSession

_CPU = torch.device("cpu")


def session_on(where: Placement, model: str | bytes, precision: str | None) -> InferenceSession:
    try:
        import onnxruntime
    except ImportError:
        fail("an ONNX model needs onnxruntime: install snakefuse with its extra [onnx]")
    onnxruntime.set_seed(0)  # Piper draws its prosody
    on_cuda = [("CUDAExecutionProvider", {"device_id": where.device.index})] * (where.device.type == "cuda")
    with where.forced():
        return InferenceSession(model, None, [*on_cuda, "CPUExecutionProvider"], precision=precision)


def beside_onnxruntime(session: InferenceSession, model: str | bytes, feeds: Sequence[Mapping[str, Any]]) -> str:
    import onnxruntime

    theirs = onnxruntime.InferenceSession(model, session.get_session_options(), session.get_providers())
    ours, its = (sum(milliseconds(partial(each.run, None, feed), _CPU) for feed in feeds) for each in (session, theirs))
    device = "the CPU" if theirs.get_providers()[0] == "CPUExecutionProvider" else "the GPU"
    return f"{ours:.1f} ms, onnxruntime on {device} {its:.1f} ms: {its / ours:.2f}× (the whole model)"


def made_up_feed(session: InferenceSession, length: int) -> dict[str, Any]:
    """One item, whose other free sizes are `length`: small ids, their count, settings of 1, or noise."""
    random, feed = numpy.random.default_rng(0), {}
    for name, kind, sizes in ((each.name, each.type, each.shape) for each in session.get_inputs()):
        dtype = numpy.dtype("float32" if kind == "tensor(float)" else kind.removeprefix("tensor(").removesuffix(")"))
        shape = [size if isinstance(size, int) else length if axis else 1 for axis, size in enumerate(sizes)]
        if len(shape) > 1:
            values = random.normal(0, 0.1, shape) if dtype.kind == "f" else random.integers(1, 40, shape)
        else:
            values = numpy.full(shape, 1 if dtype.kind == "f" else length * ("len" in name))
        feed[name] = values.astype(dtype)
    return feed
