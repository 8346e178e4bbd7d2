"""An ONNX model in parts: our regions, and onnxruntime's sessions before, between and after them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import onnx
from onnx import TensorProto, helper

from snakefuse.backends import FORCEABLE
from snakefuse.frontends.onnx.file import OnnxFile, element_type
from snakefuse.frontends.onnx.lower import lower
from snakefuse.frontends.onnx.partition import Part, left_over, partition
from snakefuse.runtime.onnx.engines import Engines
from snakefuse.runtime.onnx.region import EXAMPLE, RegionRunner, Values, as_array
from snakefuse.runtime.plan import precision_on
from snakefuse.runtime.report import Report

_TYPES = {f"tensor({name.lower()})": kind for name, kind in TensorProto.DataType.items()}


@dataclass(frozen=True)
class OnnxReport(Report):
    in_onnxruntime: tuple[str, ...] = ()  # each layer that stayed there, and each node that ended a region, and why

    def _left_over(self) -> tuple[str, Sequence[str]]:
        return "onnxruntime", self.in_onnxruntime


class _UncuttableError(Exception):
    """The model has to stay in one piece."""


class OnnxModel:
    """If the kernels take nothing, `whole` is onnxruntime's session for the model as it was given."""

    def __init__(self, source: str | bytes, engines: Engines, precision: str | None) -> None:
        self._engines, self.whole = engines, None
        self._precision = precision_on(engines.device, precision)
        if engines.backend:
            FORCEABLE[engines.backend].check_can_run(engines.device, self._precision)
        self._steps: list[tuple[Part, Callable[[Values, Any], Sequence[Any]]]] = []
        self._regions: list[RegionRunner] = []
        self.providers: list[str] = []
        try:
            self._cut(source)
        except _UncuttableError as error:
            self._steps, self._regions, self._left = [], [], [f"the whole model: {error}"]
            self.whole = engines.session(source)  # which says what is wrong, if the file is

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        values, names = self._checked(feed), names or list(self.file.outputs)
        for name in (each for each in names if each not in self.file.outputs):
            raise ValueError(f"the model has no output {name!r}; it has {', '.join(self.file.outputs)}")
        with self._engines.threads():
            for part, step in self._steps:
                values.update(zip(part.outputs, step(values, run_options), strict=True))
            return [as_array(values[name]) for name in names]

    def report(self) -> OnnxReport:
        regions = [each for each in self._regions if each.workspace]
        workspaces = [each.workspace for each in regions if each.workspace]
        nodes = [node for each in workspaces for stage in each.binding(EXAMPLE).stages for node in stage]
        snrs, left = [each.snr for each in regions], ["a region: it disagreed"] * (len(self._regions) - len(regions))
        return OnnxReport(
            " and ".join(dict.fromkeys(each.precision for each in regions)) or self._precision,
            math.nan if any(map(math.isnan, snrs)) else min(snrs, default=math.inf),
            tuple(filter(None, (each.bound.launch for each in nodes))),
            tuple(each.node.label for each in nodes),
            (),
            sum(each.bytes for each in workspaces),
            (*left, *self._left),
        )

    def _cut(self, source: str | bytes) -> None:
        if self._engines.rival:
            raise _UncuttableError(f"it is to run on {self._engines.rival}")
        try:
            read: Any = onnx.load_from_string if isinstance(source, bytes) else onnx.load
            file = self.file = OnnxFile(read(source, "protobuf"))
        except Exception as error:  # protobuf's, onnx's and the system's share no class
            raise _UncuttableError(f"onnx cannot read it ({error})") from None
        lowered = lower(file, self._engines.device)
        parts = partition(file, lowered)
        if not any(each.region for each in parts):
            raise _UncuttableError("it has no run of 1-D convolutions in floats")
        types = {name: each.type.tensor_type.elem_type for name, each in file.inputs.items()}
        for part in parts:
            if not all(types.get(name) for name in part.inputs):
                raise _UncuttableError("its parts would hand on something that is no tensor")
            self._steps.append((part, self._region(part, types) if part.region else self._session(part, types)))
        self._left = left_over(file, lowered, parts)
        file.keep_only({number for each in parts if each.region for number in each.nodes})
        self.report()  # which binds the kernels

    def _region(self, part: Part, types: dict[str, int]) -> RegionRunner:
        self._regions.append(RegionRunner(self.file, part, self._engines, self._precision))
        for name, view in zip(part.outputs, part.exports.values(), strict=True):
            types[name] = element_type(numpy.empty(0, str(view.dtype).removeprefix("torch.")))
        return self._regions[-1]

    def _session(self, part: Part, types: dict[str, int]) -> Callable[[Values, Any], Sequence[Any]]:
        inputs = {name: types[name] for name in part.inputs}
        session = self._engines.session(self.file.part(part.nodes, inputs, part.outputs))
        types |= {each.name: _TYPES.get(each.type, 0) for each in session.get_outputs()}
        self.providers = session.get_providers()
        return partial(_run_session, session, part)

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        inputs, values = self.file.inputs, {}
        if feed.keys() != inputs.keys():
            raise ValueError(f"the model's inputs are {', '.join(inputs)}, got {', '.join(feed) or 'none'}")
        for name, value in feed.items():
            dtype = helper.tensor_dtype_to_np_dtype(inputs[name].type.tensor_type.elem_type)
            values[name] = value.numpy() if hasattr(value, "numpy") else value  # as an OrtValue has
            if not isinstance(values[name], numpy.ndarray):
                values[name] = numpy.asarray(value, dtype)
            if values[name].dtype != dtype and dtype.kind != "O":
                raise TypeError(f"the input {name!r} must be {dtype}, got {values[name].dtype}")
        return values


def _run_session(session: Any, part: Part, values: Values, run_options: Any) -> Sequence[Any]:
    return list(session.run(part.outputs, {name: as_array(values[name]) for name in part.inputs}, run_options))
