"""One region of an ONNX model on the kernels. Its own nodes in onnxruntime are its judge, and take what it cannot."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from snakefuse.forks import new_lock
from snakefuse.frontends.onnx.file import Array, OnnxFile, element_type
from snakefuse.frontends.onnx.partition import Part
from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.ir.length import Size
from snakefuse.passes.pipeline import optimise
from snakefuse.runtime.agreement import LEAST_SNR, Agreement, agreement_of, judged_by
from snakefuse.runtime.calling import plain_torch
from snakefuse.runtime.executable import Executable
from snakefuse.runtime.onnx.engines import Engines
from snakefuse.runtime.plan import PRECISIONS
from snakefuse.runtime.ports import Port
from snakefuse.runtime.quiet import Floors, floors_of, is_too_quiet, peaks
from snakefuse.runtime.shapes import Target
from snakefuse.runtime.workspace import Workspace

Values = Mapping[str, Array | Tensor]
EXAMPLE = Size(1, 128)  # at which its kernels are compiled


class RegionRunner:
    def __init__(self, file: OnnxFile, part: Part, engines: Engines, precision: str) -> None:
        assert part.region
        self._file, self._part, self._engines, self._graph = file, part, engines, part.graph
        self._conditions, self._has_one_item = part.region.build.conditions, part.region.has_one_item
        self._imports = [
            (name, Port(index, value.channels, value.length, axes, torch.float32, ()))
            for index, (name, value, axes) in enumerate(part.region.imports)
        ]
        self._exports = [
            Port(index, view.value.channels, view.value.length, view.axes, view.dtype, ())
            for index, view in part.exports.items()
        ]
        self.snr, self._floors, self._lock = math.nan, Floors(), new_lock()
        self._judge: Any = None
        self._warned: set[str] = set()
        self._build(precision)

    def __call__(self, values: Values, run_options: Any) -> list[Any]:
        with plain_torch(self._engines.device), torch.inference_mode(False):
            try:
                args = self._arguments(values)
                if math.isnan(self.snr):
                    with self._lock:
                        self._check(values, args)
                if not self.workspace:
                    return self._in_onnxruntime(values, run_options)
                results = self._on_the_kernels(args)
                self._check_range(args, results)
                return results
            except OtherPathError as error:
                reason = str(error)
        results = self._in_onnxruntime(values, run_options)  # which raises first, if the input is wrong
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"snakefuse: onnxruntime ran this input, because {reason}", stacklevel=4)
        return results

    def _build(self, precision: str) -> None:
        target = Target(self._engines.device, self._engines.backend, precision == "tf32", EXAMPLE)
        workspace = Workspace(Executable(optimise(self._graph, PRECISIONS[precision]), target))
        workspace.binding(EXAMPLE).compile_ahead()
        self.precision = precision
        self.workspace: Workspace | None = workspace

    def _arguments(self, values: Values) -> list[Tensor]:
        """By port. Raises OtherPathError unless each fits it."""
        args = [_as_tensor(values[name]) for name, _ in self._imports]
        first, port = args[0], self._imports[0][1]
        size = self._size_of(args) if first.dim() == len(port.axes) else Size(0, 0)
        if 0 in size or first.shape != port.arranged(size.batch, port.channels, size.frames):
            raise OtherPathError(f"`{self._imports[0][0]}` has the shape {tuple(first.shape)}")
        if self._has_one_item and size.batch > 1:
            raise OtherPathError("the model was exported for a batch of one")
        for reason in (why for condition, why in self._conditions.items() if not condition.is_met(size.frames)):
            raise OtherPathError(reason)
        for value, (name, port) in zip(args, self._imports, strict=True):
            shape = port.arranged(size.batch, port.channels, port.length.at(size.frames))
            pairs = zip(reversed(value.shape), reversed(shape), strict=False)
            if value.dim() > len(shape) or any(ours not in (1, its) for ours, its in pairs):
                raise OtherPathError(f"`{name}` is larger than the signal that it meets")
        return args

    def _size_of(self, args: Sequence[Tensor]) -> Size:
        return Size(args[0].shape[0], args[0].shape[self._imports[0][1].axes.index("t")])

    def _on_the_kernels(self, args: Sequence[Tensor]) -> list[Tensor]:
        assert self.workspace
        size = self._size_of(args)
        with self.workspace.borrow(size) as replay:
            replay.set_lengths([size.frames] * size.batch)
            for value, (_, port) in zip(args, self._imports, strict=True):
                if replay.has_port(port.index):
                    port.from_signal(replay.tensor(port.index, 0, *size)).copy_(value)
            replay.run(0)
            return [
                port.from_signal(replay.tensor(port.index, 0, *size)).to(port.dtype, copy=True)
                for port in self._exports
            ]

    def _check_range(self, args: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if self.precision == "fp16":
            is_quiet = any(is_too_quiet(peaks(args[index]), floor) for index, floor in self._floors.items())
            if is_quiet or not all(each.isfinite().all() for each in results):
                raise OtherPathError("it is too loud or too quiet for fp16")

    def _check(self, values: Values, args: Sequence[Tensor]) -> None:
        """Where it disagrees, it moves to fp32, and then to onnxruntime."""
        while math.isnan(self.snr):
            if (found := self._agreement(values, args)) is None:
                raise OtherPathError("its result is not finite")
            least = min(LEAST_SNR[self.precision], judged_by(each.dtype for each in args))
            if found.reaches(least):
                if self.precision == "fp16":
                    self._floors = floors_of(args[:1], partial(self._agrees, values, args, least))
                self.snr, self._judge = found.snr, None
                return
            safer = "onnxruntime" if self.precision == "fp32" else "fp32"
            warnings.warn(f"snakefuse: in {self.precision} a region {found}; moving it to {safer}", stacklevel=5)
            if safer == "fp32":
                self._build(safer)
            else:
                self.snr, self.workspace = math.inf, None

    def _agreement(self, values: Values, args: Sequence[Tensor]) -> Agreement | None:
        expected = [torch.from_numpy(each) for each in self._in_onnxruntime(values, None)]
        is_finite = all(each.isfinite().all() for each in expected)
        return agreement_of([each.cpu() for each in self._on_the_kernels(args)], expected) if is_finite else None

    def _agrees(self, values: Values, args: Sequence[Tensor], least: float, quieter: Sequence[Tensor]) -> bool:
        first = self._imports[0][0]
        args = [quieter[0] if name == first else each for each, (name, _) in zip(args, self._imports, strict=True)]
        found = self._agreement({**values, first: quieter[0]}, args)
        return found is None or found.reaches(least)

    def _in_onnxruntime(self, values: Values, run_options: Any) -> list[Any]:
        feed, judge = {name: as_array(values[name]) for name in self._part.inputs}, self._judge
        if judge is None:
            types = {name: element_type(each) for name, each in feed.items()}
            judge = self._judge = self._engines.session(self._file.part(self._part.nodes, types, self._part.outputs))
        return list(judge.run(self._part.outputs, feed, run_options))


def as_array(value: Array | Tensor) -> Array:
    return value.cpu().contiguous().numpy() if isinstance(value, Tensor) else value


def _as_tensor(value: Array | Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(numpy.require(value, requirements=["C", "W"]))
