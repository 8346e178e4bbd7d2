"""`accelerate`, and the module that it returns."""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from snakefuse.backends import FORCEABLE
from snakefuse.engine.calling import as_positional, plain_torch
from snakefuse.engine.cuda_graphs import is_capturing
from snakefuse.engine.model import CapturedModel
from snakefuse.engine.pickling import allow_pickling
from snakefuse.engine.plan import PRECISIONS
from snakefuse.engine.report import Report
from snakefuse.engine.streaming.streams import Stream, Streams
from snakefuse.engine.verify import verified_runner
from snakefuse.graph.analyse import analyse
from snakefuse.graph.arguments import Arguments
from snakefuse.graph.recorder import is_recording
from snakefuse.ops.context import Context, check_backend_name, switched_to, with_options

_building = threading.RLock()  # a build seeds torch's generators, and sets its TF32 switches
_SHARED = (
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "training",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def accelerate(
    model: Callable[..., Any],
    example: Tensor | tuple[Any, ...],
    *,
    precision: str | None = None,
    backend: str | None = None,
    time_dim: int | tuple[int | None, ...] = -1,
    strict: bool = False,
) -> "Accelerated":
    """Rebuild a module or a bound method from fused kernels, for any length and batch size. The model is not changed.

    example    an input, or a tuple of arguments, on the model's device. Axis 0 is the batch.
    precision  "fp16" (a GPU's default), "bf16", "tf32" or "fp32" (a CPU's). Inputs and outputs keep the model's dtypes.
    backend    the back end to use, and not the fastest for each layer
    time_dim   the time axis, or one for each argument, with None for an argument that has none
    strict     raise RuntimeError if any call would stay in torch

    The result is checked against the model. If it disagrees, this warns and moves to a safer precision, or raises.
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a module or a bound method, got {model!r:.60}")
    if not isinstance(example, (Tensor, tuple, list)):
        raise TypeError(f"example must be a tensor or a tuple of arguments, got {type(example).__name__}")
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)} or None, got {precision!r}")
    if backend is not None:
        check_backend_name(backend)
    example = (example,) if isinstance(example, Tensor) else example
    copies = [each.detach().clone() if isinstance(each, Tensor) else each for each in example]
    original = model._model if isinstance(model, Accelerated) else model
    return Accelerated(original, copies, precision, with_options(backend), time_dim, strict)


class Accelerated(nn.Module):
    """Stands in for its model: it has the same attributes, parameters and state dict, but runs a snapshot of them."""

    _model: Callable[..., Any]

    def __init__(
        self,
        model: Callable[..., Any],
        example: list[Any],
        precision: str | None,
        backend: str | None,
        time_dim: int | tuple[int | None, ...],
        strict: bool,
    ) -> None:
        super().__init__()
        self.__dict__["_model"] = model  # not as a child, which would put its name into the state dict's keys
        self._example, self._time_dim = example, time_dim
        self._precision, self._backend, self._is_strict = precision, backend, strict
        self._captured: CapturedModel | None = None
        self._retired: list[CapturedModel] = []  # those whose weights a caller's CUDA graph still reads
        self.refresh()
        if isinstance(model, nn.Module):
            self.__dict__.update({name: model.__dict__[name] for name in _SHARED})

    def refresh(self) -> None:
        """Capture the model again, after its weights or its code have changed."""
        device = Arguments(self._example, self._time_dim).device
        precision = self._precision or ("fp16" if device.type == "cuda" else "fp32")
        _check_backend(self._backend, device, precision)
        if is_capturing(device):
            raise RuntimeError("the model has to be captured again: call it once before the CUDA graph's capture")
        devices = [] if device.type == "cpu" else [device]
        generators = torch.random.fork_rng(devices, device_type="cuda" if device.type == "cpu" else device.type)
        with _building, generators, torch.inference_mode(False), plain_torch(device), switched_to(Context(None, ())):
            analysis = analyse(self._model, self._example, self._time_dim)
            in_torch = analysis.partition.in_torch
            if self._is_strict and in_torch:
                calls = "\n  ".join(list(dict.fromkeys(in_torch))[:10])
                raise RuntimeError(f"strict=True, but {len(in_torch)} call(s) would stay in torch:\n  {calls}")
            if not analysis.partition.exports:
                warnings.warn("snakefuse: the whole model stays in torch; report() says why", stacklevel=4)
            runner, snr = verified_runner(self._model, analysis, precision, self._backend)
            runner.get_ready()
            self._retire()
            self._captured = CapturedModel(self._model, runner, snr)

    def forward(self, *args: Any, lengths: Tensor | Sequence[int] | None = None, **kwargs: Any) -> Any:
        """As the model. With `lengths`, each item's frames, it returns the padded result and its items' lengths."""
        if torch.compiler.is_compiling():  # not as a decorator, which would import the compiler for everyone
            return torch.compiler.disable(self.forward)(*args, lengths=lengths, **kwargs)
        if is_recording() and lengths is None:  # it is part of a larger model that is being accelerated
            return self._model(*args, **kwargs)
        if kwargs or len(args) != len(self._example):
            function = self._model.forward if isinstance(self._model, nn.Module) else self._model
            args = as_positional(function, self._example, args, kwargs)
        return self._current()(args, lengths)

    def report(self) -> Report:
        """What was fused, what stayed in torch and why, the launches, the precision and the SNR. Print it."""
        return self._current().report()

    def stream(self) -> Stream:
        """A new stream. Raises RuntimeError, naming the cause, if the model cannot stream exactly."""
        captured = self._current()
        return Stream(captured.streamer, captured.only_tensor)

    def streams(self) -> Streams:
        """A new set of streams that advance together, for serving."""
        captured = self._current()
        return Streams(captured.streamer, captured.only_tensor)

    def train(self, mode: bool = True) -> Self:
        if isinstance(self._model, nn.Module):
            if any(each.training != mode for each in self._model.modules()):
                self._retire()
            self._model.train(mode)
        self.training = mode
        return self

    def _current(self) -> CapturedModel:
        with _building if self._captured is None else nullcontext():
            if self._captured is None:
                self.refresh()
            assert self._captured
            return self._captured

    def _retire(self) -> None:
        """The next call captures the model again."""
        if self._captured and self._captured.runner.workspace.is_in_a_callers_graph:
            self._retired.append(self._captured)
        self._captured = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            model = self.__dict__.get("_model")
            if name.startswith("_") or not isinstance(model, nn.Module):
                raise
        return getattr(model, name)

    def __getstate__(self) -> dict[str, Any]:
        """Kernels and graphs belong to a process, so a copy captures the model again at its first call."""
        allow_pickling(self._model)
        return {**super().__getstate__(), "_captured": None, "_retired": []}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to()` and its like, here or on a parent, move the model."""
        if isinstance(self._model, nn.Module):
            self._model._apply(fn, recurse)
            moved = [fn(each) if isinstance(each, Tensor) else each for each in self._example]
            if any(new is not old for new, old in zip(moved, self._example, strict=True)):
                self._example = moved
                self._retire()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._model, nn.Module):
            self._model._load_from_state_dict(*args, **kwargs)
            self._retire()


def _check_backend(name: str | None, device: torch.device, precision: str) -> None:
    if name is not None:
        backend = FORCEABLE[name]
        reason = backend.rejects_device(device) or backend.toolchain_fault()
        if name == "hopper" and PRECISIONS[precision] == torch.float32:
            reason = reason or f"it takes fp16 and bf16, got {precision}"
        if reason:
            raise RuntimeError(f"the {backend.name} back end cannot run this model: {reason}")
