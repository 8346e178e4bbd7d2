"""The anti-aliased activation and its backward pass: the windows that a thread needs, and the module."""

from collections.abc import Sequence

import torch

from snakefuse.backends.contraction import HALVES
from snakefuse.backends.triton.audio.plan import AudioPlan, Buffer, needs_64_bits
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.device.antialias import Options
from snakefuse.backends.triton.source import Signature, as_tuple, language_for, print_body
from snakefuse.expr.render import name_of
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward, kaiser_sinc
from snakefuse.ir.problem import Problem, TensorInfo

_WARPS = 4

_IMPORTS = """\
from snakefuse.backends.triton.device import antialias
from snakefuse.backends.triton.device.antialias import Options, Sizes, Tensors"""


def plan_antialias(operation: Antialias | AntialiasBackward, problem: Problem, target: Target) -> AudioPlan:
    program, ratio, is_backward = (
        operation.program,
        operation.resampling.ratio,
        isinstance(operation, AntialiasBackward),
    )
    up, down, rest = operation.resampling.split(problem.operands)
    signals, operands = [problem.x, *rest[:is_backward]], rest[is_backward:]
    stored = [info for info, output in zip(problem.outputs, program.outputs, strict=True) if not output.is_sum]
    options = _options(operation, problem, [*signals, *stored], target)

    batch, channels, length = problem.x.shape
    runs, vectors = ceil_div(length, options.run), channels // options.width
    partial_strides = (channels * runs, runs, 1) if options.is_time_fastest else (channels * runs, 1, channels)
    summed_axis = None if problem.allows_partial_sums else 2
    partials = Buffer(TensorInfo((batch, channels, runs), partial_strides, torch.float32), summed_axis)
    buffers = [Buffer(info) for info in stored] + [partials] * (len(problem.outputs) - len(stored))

    signature = Signature(options.is_wide)

    def views(name: str, infos: Sequence[TensorInfo]) -> list[str]:
        return [_view(f"{name}{index}", info, options.width, signature) for index, info in enumerate(infos)]

    # In the order of the entry point's tensors.
    up_taps, down_taps = operation.resampling.taps(problem.operands)
    x = views("x", signals[:1])
    filters = [_taps("up", up, up_taps, ratio, ratio, signature), _taps("down", down, down_taps, ratio, 1, signature)]
    tensors = [x + views("gradient", signals[1:]), *filters, views("operand", operands)]
    tensors += [
        [signature.real(value) for value in program.constants],
        views("output", [each.info for each in buffers]),
    ]
    threads = batch * runs * vectors
    arguments = [
        f"Tensors{as_tuple(map(as_tuple, tensors))}",
        f"Sizes{as_tuple(map(signature.integer, (length, vectors, runs, threads)))}",
        signature.lengths(problem.is_ragged)[0],
        *("antialias.backward" if is_backward else "antialias.forward", "program", f"Options{tuple(options)}"),
    ]

    language = language_for([info.dtype for info in problem.outputs], target.is_nvidia)
    loaded = [f"operands[{slot}]" for slot in range(program.operand_count)]
    results = as_tuple(f"tl.broadcast_to({name_of(output.node)}, value.shape)" for output in program.outputs)
    definitions = [_IMPORTS, "@triton.jit", "def program(value, operands, constants):"]
    definitions += print_body(language, program, loaded, f"return {results}")
    text = signature.module(f"fused_{operation.name}", definitions, [f"antialias.antialias({', '.join(arguments)})"])
    grid = ceil_div(threads, options.lanes)
    if options.is_time_fastest:
        grid = batch * ceil_div(channels, options.lanes // 32) * ceil_div(runs, 32)
    # Left alone, ptxas takes 168 registers for a pair. With 128 a fourth block fits on an SM: 6% faster on an H200.
    # GPUs from before compute capability 9 would spill.
    registers = 128 if options.width == 2 and target.can_overlap_launches else None
    return AudioPlan(text, grid, signature.values, buffers, _WARPS, registers)


def _options(
    operation: Antialias | AntialiasBackward, problem: Problem, signals: Sequence[TensorInfo], target: Target
) -> Options:
    program, ratio = operation.program, operation.resampling.ratio
    up_taps, down_taps = operation.resampling.taps(problem.operands)
    up_shift, down_shift = (up_taps - ratio) // 2, (down_taps - 1) // 2

    # The activated window is what the filter after it reaches: the downsampler, or backwards the upsampler.
    is_backward = isinstance(operation, AntialiasBackward)
    taps, before = (up_taps, up_shift) if is_backward else (down_taps, down_shift)
    after = max(taps - before - ratio, 0)
    halo = _reach(before, after, up_taps, up_shift, ratio)
    if is_backward:
        halo = max(halo, _reach(before + down_taps // 2, after + down_taps // 2, down_taps, down_shift, ratio))

    _, channel, time = problem.x.broadcast_strides(3)
    is_time_fastest = (channel == 0 or 0 < time < channel) and not problem.is_ragged
    # A longer run shares its halo among more samples, and a pair of channels its loads, while the registers last.
    is_light = max(up_taps, down_taps) <= 16 and ratio <= 2 and program.instructions(program.dependents([0])) <= 64
    run = 4 if ratio > 4 else 16 if is_light and not is_backward else 8
    is_paired = is_light and problem.x.dtype in HALVES and problem.x.shape[1] % 2 == 0 and all(map(_has_pairs, signals))
    return Options(
        ratio=ratio,
        run=run,
        lanes=_WARPS * target.warp_size,
        width=2 if is_paired and not (is_time_fastest or is_backward) else 1,
        is_time_fastest=is_time_fastest,
        is_wide=needs_64_bits([*signals, *problem.operands]) or problem.x.shape[2] * ratio >= 2**30,
        up_shift=up_shift,
        down_shift=down_shift,
        margin=up_taps // ratio - 1,
        halo=halo,
        span=1 << (run + 2 * halo - 1).bit_length(),
        before=before,
        after=after,
        has_fast_path=is_light,
        is_ragged=problem.is_ragged,
        writes_signal=not program.outputs[0].is_sum,
    )


def _reach(before: int, after: int, taps: int, shift: int, ratio: int) -> int:
    """How far past a run an upsampler reads, on either side, to give this many samples before and after it."""
    return max(
        (before + taps - 1 - shift) // ratio, (after - 1 + shift) // ratio + 1, ceil_div(max(before, after), ratio)
    )


def _has_pairs(info: TensorInfo) -> bool:
    """Whether each two channels are one aligned load."""
    batch, channel, time = info.broadcast_strides(3)
    return info.is_aligned and channel == 1 and batch % 2 == 0 and time % 2 == 0


def _view(name: str, info: TensorInfo, width: int, signature: Signature) -> str:
    batch, channel, time = info.broadcast_strides(3)
    return signature.view(name, batch, time, channel, width if _has_pairs(info) else 1)


def _taps(name: str, given: TensorInfo | None, taps: int, ratio: int, gain: int, signature: Signature) -> list[str]:
    """The default filter is compiled in, so that it takes no register, and no upload during a graph's capture."""
    if given is None:
        return [repr(gain * tap) for tap in kaiser_sinc(taps, ratio, torch.float64, "cpu").tolist()]
    signature.tensor(name)
    return [f"tl.load({name} + {tap * given.strides[-1]}).to(tl.float32) * {gain}" for tap in range(taps)]
