"""Gathers signals into kernels, and decides which are stored, in what dtype.

Every signal but a map or a slice is an anchor, with a kernel of its own. A map belongs to the last anchor that it
waits for. If that is a convolution of its shape, the map is part of the epilogue: so bias, skip adds, branch means and
the next activation end up there. Any other map is computed again by each kernel that reads it, unless its moments are
taken, for which it is stored anyway.

Anchors are taken last to first, so all that is wanted of one is known by its turn.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from snakefuse.expr.program import IDENTITY, Program, parse
from snakefuse.frontends.torch import ir
from snakefuse.frontends.torch.ir import Signal
from snakefuse.frontends.torch.length import ONE
from snakefuse.frontends.torch.programs import program_of, stretch_of
from snakefuse.frontends.torch.schedule import scheduled
from snakefuse.frontends.torch.siblings import merge_siblings
from snakefuse.frontends.torch.steps import Buffer, Operand, Step, Window
from snakefuse.reference.antialias import Antialias, Resampling
from snakefuse.reference.contraction import Operation
from snakefuse.reference.moments import Moments
from snakefuse.reference.padding import Pad
from snakefuse.reference.pointwise import Pointwise

FP32 = torch.float32
_MAX_OUTPUTS = 4

# The buffers are settled only once every step has said what it wants.
Later: TypeAlias = Callable[[], Window]


class Fused(NamedTuple):
    steps: dict[int, list[Step]]  # by stage
    windows: dict[Signal, Window]  # of the imports and the exports


def fuse(stages: dict[Signal, int], exports: Sequence[Signal], dtype: torch.dtype) -> Fused:
    """Convolutions read `dtype`, and skip connections are kept in it. Whatever else is stored is fp32."""
    after = merge_siblings(list(stages))
    known = {after[signal]: stage for signal, stage in stages.items()}
    merged = {each: known[each if each in known else each.inputs[0]] for each in ir.ancestry(known)}
    steps, windows = _Fuser(merged, dtype).run([after[each] for each in exports])
    steps = {stage: scheduled(each) for stage, each in steps.items()}
    return Fused(steps, {signal: windows[each] for signal, each in after.items() if each in windows})


class _Fuser:
    def __init__(self, stages: dict[Signal, int], dtype: torch.dtype) -> None:
        self._stages, self._dtype = stages, dtype
        self._wanted: dict[Signal, dict[torch.dtype | None, None]] = defaultdict(dict)  # None: any will do
        self._buffers: dict[tuple[Signal, torch.dtype], Buffer] = {}
        self._drafts: list[tuple[int, Callable[[], Step]]] = []  # last to first
        self._scatters = {each.inputs[0]: each for each in stages if isinstance(each, ir.Scatter)}  # by their sums
        self._measured = {total.inputs[0] for total in self._scatters}

        self._followers: dict[Signal, list[Signal]] = {}
        self._hosts: dict[Signal, Signal] = {}
        anchors: dict[Signal, Signal] = {}
        for signal in stages:
            if isinstance(signal, (ir.Map, ir.Slice)):
                waits_for = [anchors[each] for each in signal.inputs if each in anchors]
                if waits_for:
                    anchor = anchors[signal] = max(waits_for, key=self._turn)
                    self._followers[anchor].append(signal)
                    within = (each for each in signal.inputs if anchors.get(each) is anchor)
                    if _can_host(anchor, signal) and all(each is anchor or each in self._hosts for each in within):
                        self._hosts[signal] = anchor
            elif signal.inputs or isinstance(signal, ir.Imported):
                anchors[signal], self._followers[signal] = signal, []

    def run(self, exports: Sequence[Signal]) -> Fused:
        windows = {signal: self._want(signal, FP32) for signal in exports}
        for anchor in sorted(self._followers, key=self._turn, reverse=True):
            self._emit_maps([each for each in self._followers[anchor] if each not in self._hosts])
            if isinstance(anchor, ir.Conv):
                self._emit_conv(anchor)
            elif isinstance(anchor, ir.Imported):
                windows[anchor] = self._want(anchor, FP32)
            elif anchor in self._scatters:
                self._emit_moments(anchor)
            elif not isinstance(anchor, ir.Scatter):  # which comes with its sum
                for dtype in self._dtypes(anchor):
                    self._emit(anchor, dtype)
        steps = defaultdict(list)
        for stage, draft in reversed(self._drafts):
            steps[stage].append(draft())
        return Fused(steps, {signal: window() for signal, window in windows.items()})

    def _turn(self, anchor: Signal) -> tuple[int, int]:
        return self._stages[anchor], -1 if isinstance(anchor, ir.Imported) else anchor.serial

    def _is_recomputed(self, signal: Signal) -> bool:
        return signal not in self._hosts and signal not in self._measured

    def _want(self, signal: Signal, dtype: torch.dtype | None) -> Later:
        stored, start = (signal.inputs[0], signal.start) if isinstance(signal, ir.Slice) else (signal, 0)
        self._wanted[stored][dtype] = None

        def window() -> Window:
            chosen = dtype or max(self._dtypes(stored), key=lambda each: each.itemsize)
            buffer = self._buffers.setdefault((stored, chosen), Buffer(stored.channels, stored.length, chosen))
            return Window(buffer, start, signal.channels, signal.length)

        return window

    def _dtypes(self, signal: Signal) -> list[torch.dtype]:
        wanted = self._wanted[signal]
        is_cheap = signal.length == ONE or signal.channels == 1
        return [each for each in wanted if each] or [FP32 if is_cheap else self._dtype][: len(wanted)]

    def _operands(self, signals: Sequence[Signal], dtype: torch.dtype | None) -> Callable[[], list[Operand]]:
        def later(signal: Signal) -> Callable[[], Operand]:
            if isinstance(signal, ir.Constant):
                return lambda: signal.values
            if isinstance(signal, ir.Count):
                return lambda: signal.of
            return self._want(signal, dtype)

        operands = [later(signal) for signal in signals]
        return lambda: [each() for each in operands]

    def _emit_conv(self, conv: ir.Conv) -> None:
        hosted = [each for each in self._followers[conv] if each in self._hosts]

        def epilogue() -> tuple[list[tuple[Signal, torch.dtype]], Callable[[], tuple[Program, list[Signal]]] | None]:
            outputs = [(signal, dtype) for signal in (conv, *hosted) for dtype in self._dtypes(signal)]
            roots = [each for each, _ in outputs]
            stretch = stretch_of(roots, lambda each: self._hosts.get(each) is conv or self._is_recomputed(each))
            fits = stretch.is_whole and len(outputs) <= _MAX_OUTPUTS
            return outputs, partial(program_of, stretch, conv, outputs) if fits else None

        outputs, printed = epilogue()
        if printed is None:
            for each in hosted:
                del self._hosts[each]
            self._emit_maps(hosted)
            hosted = []
            outputs, printed = epilogue()
        assert printed
        program, read = printed()
        dtype = FP32 if conv.is_exact else self._dtype
        x, operands = self._want(conv.inputs[0], dtype), self._operands(read, None)
        results = [self._want(*each) for each in outputs]
        name = "conv_transpose1d" if conv.spec.transposed else "conv1d"
        shape = f"{conv.inputs[0].channels}->{conv.channels} k{conv.weight.shape[2]}"
        fixed = partial(
            Step,
            Operation(name, conv.spec, parse(IDENTITY), program),
            length=conv.length,
            description=_describe(conv, f"{name} {shape}", program),
            weight=conv.weight.to(dtype, copy=True),
            bias=None if conv.bias is None else conv.bias.to(FP32, copy=True),
            reach=conv.reach,
            is_exact=conv.is_exact,
        )
        self._drafts.append((self._stages[conv], lambda: fixed(x(), operands(), [each() for each in results])))

    def _emit_maps(self, signals: Sequence[Signal]) -> None:
        for signal in reversed(signals):
            for dtype in self._dtypes(signal):
                self._emit_pointwise(signal, signal, dtype, self._want(signal, dtype))

    def _emit_pointwise(self, root: Signal, result: Signal, dtype: torch.dtype, output: Later) -> None:
        """Write `root` into `result`: itself, its sum, or a join that it is part of."""
        stretch = stretch_of([root], lambda each: each is result or self._is_recomputed(each))
        stored = [each for each in stretch.leaves if not isinstance(each, (ir.Constant, ir.Count))]
        first = max(stored, key=lambda each: (each.length == root.length, each.channels))
        program, read = program_of(stretch, first, [(root, dtype)], sums=isinstance(result, ir.Sum))
        x, operands = self._want(first, FP32), self._operands(read, FP32)
        name = "pointwise" if result is root else type(result).__name__.lower()
        fixed = partial(Step, Pointwise(program, "pointwise"), length=root.length)
        description = _describe(result, name, program)
        self._drafts.append((self._stages[result], lambda: fixed(x(), operands(), [output()], description=description)))

    def _emit_moments(self, total: Signal) -> None:
        (signal,) = total.inputs
        x, outputs = self._want(signal, FP32), [self._want(each, FP32) for each in (total, self._scatters[total])]
        fixed = partial(Step, Moments(), length=signal.length, description=_describe(total, "moments"))
        self._drafts.append((self._stages[total], lambda: fixed(x(), [signal.length], [each() for each in outputs])))

    def _emit(self, anchor: Signal, dtype: torch.dtype) -> None:
        output = self._want(anchor, dtype)
        if isinstance(anchor, (ir.Sum, ir.Join)):
            start = 0
            for part in anchor.inputs:
                self._emit_pointwise(part, anchor, dtype, partial(_part_of, output, start, part.channels))
                start += part.channels
            return

        x, operands = self._want(anchor.inputs[0], dtype), self._operands(anchor.inputs[1:], FP32)
        filters: list[Operand] = []
        if isinstance(anchor, ir.Antialias):
            filters += [each for each in (anchor.up, anchor.down) if each is not None]
            resampling = Resampling(anchor.ratio, anchor.up is not None, anchor.down is not None)
            fixed = partial(Step, Antialias(anchor.program, resampling))
            description = _describe(anchor, "antialias", anchor.program)
        else:
            assert isinstance(anchor, ir.Pad)
            fixed = partial(Step, Pad(anchor.left, 0, anchor.mode, anchor.value))
            description = _describe(anchor, f"pad1d {anchor.mode}")
        self._drafts.append(
            (self._stages[anchor], lambda: fixed(x(), filters + operands(), [output()], anchor.length, description))
        )


def _can_host(anchor: Signal, signal: Signal) -> bool:
    has_its_shape = (signal.channels, signal.length) == (anchor.channels, anchor.length)
    return isinstance(anchor, ir.Conv) and isinstance(signal, ir.Map) and has_its_shape


def _part_of(whole: Later, start: int, channels: int) -> Window:
    return whole()._replace(start=start, channels=channels)


def _describe(signal: Signal, name: str, program: Program | None = None) -> str:
    ops = [node.op for node in (program.nodes if program else ()) if node.args and node.op != "detach"]
    return (f"{signal.scope}: " if signal.scope else "") + name + (f" + {', '.join(ops)}" if ops else "")
