"""The kernel of a convolution or a matmul. A prologue, any padding but zeros, and a sum are launches of their own."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.contraction import Contraction, View, lower
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.elementwise import record_program, record_sum, sums_of
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.launch import Lengths
from snakefuse.backends.webgpu.layer import Layer, Shape
from snakefuse.backends.webgpu.memory import Array, Triple
from snakefuse.backends.webgpu.round_trip import round_trip
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.problem import Problem

shared_layer = lru_cache(1024)(Layer)  # by every length


def layer_of(work: Contraction) -> Layer:
    spec = work.spec if work.spec.padding_mode == "zeros" else work.spec._replace(left=0)
    return shared_layer(spec._replace(right=0), Shape(work.spec.groups, work.taps, work.columns, work.channels))


class Product(Kernel):
    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self._gpu, self._problem = gpu, problem
        work = self._work = lower(problem)
        self._layer = layer_of(work)
        self._input_shape = work.batch, work.input_rows, work.channels * work.spec.groups
        self._shape = work.batch, work.output_rows, work.columns * work.spec.groups
        self._weight_shape = (
            work.batch if work.weight.batch else 1,
            work.spec.groups,
            work.taps,
            work.columns,
            work.channels,
        )
        self.weight_format: Hashable | None = (
            gpu,
            self._layer.weight_format,
            self._weight_shape,
            work.weight,
            work.x.dtype,
        )

    @property
    def tiling(self) -> str:
        return str(self._layer.tile)

    def pack(self, weights: Sequence[Tensor]) -> Array:
        viewed = weights[0].detach().as_strided(self._weight_shape, self._work.weight[:5])
        return self._layer.pack(self._gpu, viewed.to(self._work.x.dtype))

    def record(
        self,
        commands: Commands,
        x: Array,
        operands: Sequence[Array],
        outputs: Sequence[Array],
        lengths: Lengths | None = None,
    ) -> None:
        """The operands begin with the packed weight. A sum has one row."""
        weight, *operands = operands
        work, spec, split = self._work, self._work.spec, self._work.prologue.operand_count
        pad = None if spec.padding_mode == "zeros" else Pad(spec.left, spec.right, spec.padding_mode)
        if pad or not work.prologue.is_identity:
            items, rows, channels = x.shape
            shape = items, rows + (pad.left + pad.right if pad else 0), channels
            x, source = commands.scratch.array("prologue", shape, x.dtype), x
            ends = Lengths(lengths.inputs, lengths.inputs) if lengths and not pad else None
            record_program(commands, work.prologue, source, operands[:split], [x], ends, pad)

        terms = {index: commands.scratch.array(("terms", index), self._shape) for index in sums_of(work.epilogue)}
        stored = [terms.get(index, each) for index, each in enumerate(outputs)]
        self._layer.record(commands, x, weight, stored, work.epilogue, operands[split:], lengths)
        for index, each in terms.items():
            record_sum(commands, each if work.is_convolution else each.transposed(), outputs[index])

    def run(self, x: Tensor, operands: Sequence[Any], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged is None, "a model's steps are recorded, not run"
        (weight, *operands), work, split = operands, self._work, self._work.prologue.operand_count
        shapes = [self._input_shape] * (1 + split) + [self._shape] * (len(work.operands) - split)
        inputs = list(map(_viewed, (x, *operands), shapes, (work.x, *work.operands)))
        outputs = [info.allocate(torch.device("cpu")) for info in self._problem.outputs]
        targets = [
            _viewed(output, self._shape, view) if view else output.view(work.batch, 1, -1)
            for output, view in zip(outputs, work.outputs, strict=True)
        ]
        round_trip(self._gpu, self.record, inputs, targets, [weight])
        return outputs


def _viewed(tensor: Tensor, shape: Triple, view: View) -> Tensor:
    return tensor.detach().as_strided(shape, view[:3])
