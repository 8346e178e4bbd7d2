"""`accelerate`, and the module that it returns."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from snakefuse.backends import FORCEABLE
from snakefuse.engine import ragged
from snakefuse.engine.plan import PRECISIONS
from snakefuse.engine.replay import upload
from snakefuse.engine.report import Report
from snakefuse.engine.runner import Runner
from snakefuse.engine.verify import Verified, verified_runner
from snakefuse.graph.analyse import analyse
from snakefuse.graph.arguments import Arguments, Size
from snakefuse.graph.recorder import is_recording
from snakefuse.graph.trace import OtherPathError
from snakefuse.ops.context import Context, check_backend_name, switched_to, with_options
from snakefuse.ops.fusion import autocast_dtype
from snakefuse.reference import without_autocast

_building = threading.RLock()  # a build seeds torch's generators, and sets its TF32 switches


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
        self._warned: set[str] = set()
        self._verified: Verified | None = None
        self.refresh()
        if isinstance(model, nn.Module):
            for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training"):
                self.__dict__[name] = model.__dict__[name]

    def refresh(self) -> None:
        """Capture the model again, after its weights or its code have changed."""
        device = Arguments(self._example, self._time_dim).device
        precision = self._precision or ("fp16" if device.type == "cuda" else "fp32")
        _check_backend(self._backend, device, precision)
        devices = [] if device.type == "cpu" else [device]
        generators = torch.random.fork_rng(devices, device_type="cuda" if device.type == "cpu" else device.type)
        with _building, generators, torch.inference_mode(False), _plain_torch(device), switched_to(Context(None, ())):
            analysis = analyse(self._model, self._example, self._time_dim)
            in_torch = analysis.partition.in_torch
            if self._is_strict and in_torch:
                calls = "\n  ".join(list(dict.fromkeys(in_torch))[:10])
                raise RuntimeError(f"strict=True, but {len(in_torch)} call(s) would stay in torch:\n  {calls}")
            if not analysis.partition.exports:
                warnings.warn("snakefuse: the whole model stays in torch; report() says why", stacklevel=4)
            verified = verified_runner(self._model, analysis, precision, self._backend)
            verified.runner.get_ready()
        self._verified = verified

    def report(self) -> Report:
        runner, snr = self._current()
        steps = [each for stage in runner.workspace.binding(runner.plan.arguments.size).stages for each in stage]
        launches, fused = tuple(each.launch for each in steps), tuple(each.step.description for each in steps)
        return Report(runner.plan.precision, snr, launches, fused, tuple(runner.plan.in_torch), runner.workspace.bytes)

    def forward(self, *args: Any, lengths: Tensor | Sequence[int] | None = None, **kwargs: Any) -> Any:
        """As the model. With `lengths`, each item's frames, it returns the padded result and its items' lengths."""
        if torch.compiler.is_compiling():  # not as a decorator, which would import the compiler for everyone
            return torch.compiler.disable(self.forward)(*args, lengths=lengths, **kwargs)
        if is_recording() and lengths is None:  # it is part of a larger model that is being accelerated
            return self._model(*args, **kwargs)
        runner = self._current().runner
        arguments = runner.plan.arguments
        if kwargs or len(args) != len(self._example):
            args = self._as_positional(args, kwargs)
        if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args):
            raise RuntimeError(
                "an accelerated model has no gradients, but its input requires them. "
                "Call it under torch.no_grad(), or train the original model"
            )
        args = tuple(map(_without_autocast, args, self._example))
        size = arguments.size_of(args)
        with _plain_torch(arguments.device):
            if lengths is not None:
                return self._run_ragged(runner, args, size, ragged.checked_lengths(lengths, size))
            return self._run(runner, args, size)

    def _run(self, runner: Runner, args: Sequence[Any], size: Size) -> Any:
        try:
            if 0 in size:
                raise OtherPathError("it is empty")
            return pytree.tree_unflatten(runner.run_batch(args, size), runner.plan.structure)
        except OtherPathError as error:
            reason = str(error)
        result = self._model(*(each.clone() if isinstance(each, Tensor) else each for each in args))
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"snakefuse: the original model ran this input of {size.frames} frames, because {reason}"
            warnings.warn(message, stacklevel=7)
        return result

    def _run_ragged(self, runner: Runner, args: Sequence[Any], size: Size, frames: list[int]) -> tuple[Any, Tensor]:
        plan, timed = runner.plan, ragged.timed_result(runner.plan)
        port = next(
            (each for stage in plan.stages for each in stage.exports if plan.results[timed].index == each.index), None
        )
        try:
            if port and not runner.has_calls:
                longest = Size(size.batch, max(frames))
                leaves = runner.run_batch(plan.arguments.cut(args, longest.frames), longest, frames)
                counts = [port.window.buffer.length.at(each) for each in frames]
            else:
                leaves, counts = ragged.stacked(plan, runner.run_items(args, frames))
        except OtherPathError:
            alone = (
                self._run(runner, plan.arguments.item(args, *each), Size(1, each[1])) for each in enumerate(frames)
            )
            leaves, counts = ragged.stacked(plan, [pytree.tree_leaves(each) for each in alone])
        lengths = upload(counts, leaves[timed].new_empty(len(counts), dtype=torch.int64))
        return pytree.tree_unflatten(leaves, plan.structure), lengths

    def _as_positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments that the example had. The model's others must be left at their defaults."""
        signature = inspect.signature(self._model.forward if isinstance(self._model, nn.Module) else self._model)
        given, example = signature.bind(*args, **kwargs), signature.bind(*self._example)
        given.apply_defaults()
        for name, value in given.arguments.items():
            default = signature.parameters[name].default
            is_default = value is default or (not isinstance(value, Tensor) and value in (default, (), {}))
            if name not in example.arguments and not is_default:
                raise TypeError(f"the argument {name!r} was not in the example, so it cannot be given now")
        if (
            len(given.args) < len(self._example)
            or signature.bind(*given.args).arguments.keys() < example.arguments.keys()
        ):
            raise TypeError(f"the model was accelerated for {len(self._example)} argument(s), got {len(args)}")
        return given.args[: len(self._example)]

    def _current(self) -> Verified:
        if self._verified is None:
            self.refresh()
        assert self._verified
        return self._verified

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
        return {**super().__getstate__(), "_verified": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to()` and its like, here or on a parent, move the model. The next call captures it again."""
        if isinstance(self._model, nn.Module):
            self._model._apply(fn, recurse)
            moved = [fn(each) if isinstance(each, Tensor) else each for each in self._example]
            if any(new is not old for new, old in zip(moved, self._example, strict=True)):
                self._example, self._verified = moved, None
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._model, nn.Module):
            self._model._load_from_state_dict(*args, **kwargs)
            self._verified = None


@contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    is_elsewhere = device.type != "cpu" and device.index != torch.accelerator.current_device_index()
    on_device = torch.accelerator.device_index(device.index) if is_elsewhere else nullcontext()
    with torch.no_grad(), without_autocast(device), on_device:
        yield


def _without_autocast(value: Any, example: Any) -> Any:
    """Under autocast the layers before this one hand on half types."""
    are_floats = all(isinstance(each, Tensor) and each.is_floating_point() for each in (value, example))
    return value.to(example.dtype) if are_floats and value.dtype != example.dtype and autocast_dtype(value) else value


def _check_backend(name: str | None, device: torch.device, precision: str) -> None:
    if name is not None:
        backend = FORCEABLE[name]
        reason = backend.rejects_device(device) or backend.toolchain_fault()
        if name == "hopper" and PRECISIONS[precision] == torch.float32:
            reason = reason or f"it takes fp16 and bf16, got {precision}"
        if reason:
            raise RuntimeError(f"the {backend.name} back end cannot run this model: {reason}")
