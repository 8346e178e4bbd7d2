"""The operators on (B, C, T) tensors whose items end at lengths of their own. Past its end, an item comes out zero.

Only on the CPU are the lengths read, so a CUDA graph can hold all of this.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snakefuse.expr.evaluate import evaluate, working_dtype
from snakefuse.expr.program import Program
from snakefuse.reference import AudioOperation
from snakefuse.reference.antialias import Antialias, Filters
from snakefuse.reference.moments import SCATTER, TOTAL, Moments
from snakefuse.reference.padding import Pad
from snakefuse.reference.pointwise import Pointwise


def compose_ragged(
    operation: AudioOperation, x: Tensor, operands: Sequence[Tensor], input_lengths: Tensor, lengths: Tensor
) -> list[Tensor]:
    if isinstance(operation, Pointwise):
        return _pointwise(operation.program, x, operands, lengths)
    if isinstance(operation, Moments):
        total = _pointwise(TOTAL, x, (), lengths)[0][..., None]
        return [total, _pointwise(SCATTER, x, (total, *operands), lengths)[0][..., None]]
    if isinstance(operation, Pad):
        return [zero_tails(_pad(operation, x, input_lengths), lengths)]
    assert isinstance(operation, Antialias)
    return [zero_tails(_antialias(operation, x, operands, lengths), lengths)]


def zero_tails(x: Tensor, lengths: Tensor) -> Tensor:
    return x if _fill(x, lengths) else x.masked_fill(_times(x.shape[2], x) >= lengths[:, None, None], 0)


def _fill(x: Tensor, lengths: Tensor) -> bool:
    """Whether the items are known to leave no tails."""
    return lengths.is_cpu and min(lengths.tolist()) == x.shape[2]


def _times(count: int, x: Tensor) -> Tensor:
    return torch.arange(count, device=x.device)


def _pointwise(program: Program, x: Tensor, operands: Sequence[Tensor], lengths: Tensor) -> list[Tensor]:
    outputs = program.outputs
    terms = (each._replace(is_sum=False, dtype=working_dtype(x.dtype)) if each.is_sum else each for each in outputs)
    values = evaluate(replace(program, outputs=tuple(terms)), x, operands, x.dtype)
    values = [zero_tails(value, lengths) for value in values]
    return [value.sum(-1) if output.is_sum else value for value, output in zip(values, outputs, strict=True)]


def _pad(pad: Pad, x: Tensor, lengths: Tensor) -> Tensor:
    times, last = _times(x.shape[2] + pad.left + pad.right, x) - pad.left, lengths[:, None, None] - 1
    if pad.mode == "reflect":
        times = last - (last - times.abs()).abs()
    elif pad.mode == "circular":
        times = times % (last + 1)
    padded = x.gather(2, times.minimum(last).clamp(min=0).expand(*x.shape[:2], -1))
    return padded.masked_fill((times < 0) | (times > last), pad.value) if pad.mode == "zeros" else padded


def _antialias(operation: Antialias, x: Tensor, operands: Sequence[Tensor], lengths: Tensor) -> Tensor:
    def repeat_ends(signal: Tensor, ends: Tensor) -> Tensor:
        return signal if _fill(signal, ends) else _pad(Pad(0, 0, "replicate"), signal, ends)

    up, down, operands = operation.resampling.split(operands)
    ratio = operation.resampling.ratio
    filters = Filters(x, up, down, ratio)
    (activated,) = evaluate(operation.program, filters.upsample(repeat_ends(x, lengths)), operands, filters.dtype)
    return filters.downsample(repeat_ends(activated, lengths * ratio))
