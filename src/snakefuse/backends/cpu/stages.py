"""Binds a program to the tensors and panels that it reads and writes. Only their kinds decide what is compiled."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import View
from snakefuse.backends.cpu import compiler
from snakefuse.backends.cpu.code.stage import TENSOR_WORDS, Access, Form, stage
from snakefuse.backends.cpu.launch import Record, word_of
from snakefuse.backends.cpu.machine import Machine
from snakefuse.expr.program import IDENTITY, Node, Output, Program, parse

COPY = parse(IDENTITY)
NO_STAGE = Record([0, 0])  # for one that is never reached


class Strided(NamedTuple):
    """One of the call's tensors. A sum's has a stride of 0 along the axis that it runs over."""

    index: int  # type: ignore[assignment]  # among the addresses
    view: View
    slot_stride: int = 0


class Panel(NamedTuple):
    offset: int = 0  # from the one that the driver names
    dtype: torch.dtype = torch.float32  # what is stored in it is rounded to this


def runs_in_time(view: View) -> bool:
    """Whether vectors should lie down this tensor's rows."""
    return view.row > 0 and (view.column == 0 or view.row < view.column)


def bind_stage(
    machine: Machine,
    program: Program,
    sources: Sequence[Strided | Panel],
    targets: Sequence[Strided | Panel],
    is_turned: bool,
    sums_rows: bool = True,
) -> Record:
    has_sums = any(output.is_sum for output in program.outputs)
    form = Form(
        program.nodes,
        program.outputs,
        tuple(_access(each, is_turned, is_target=False) for each in sources),
        tuple(_access(each, is_turned, is_target=True) for each in targets),
        is_turned,
        sums_along=has_sums and is_turned == sums_rows,
    )
    words = [compiler.address_of(stage, machine, form), int(is_turned)]
    for each in (*sources, *targets):
        if isinstance(each, Panel):
            words += [each.offset, *[0] * (len(TENSOR_WORDS) - 1)]
        else:
            words += [each.index, each.view.batch, each.view.row, each.view.column, each.slot_stride]
    return Record([*words, *(word_of(ctypes.c_float(constant).value) for constant in program.constants)])


def bind_fill(machine: Machine, value: float, targets: Sequence[Strided], is_turned: bool) -> Record:
    """It leaves out the targets that are sums."""
    stored = [each for each in targets if not each.slot_stride]
    program = Program((Node("input"), Node("const")), (Output(1),) * len(stored), (value,), 0)
    # The input is never used, so it is never read.
    return bind_stage(machine, program, [Panel()], stored, is_turned)


def _access(place: Strided | Panel, is_turned: bool, is_target: bool) -> Access:
    if isinstance(place, Panel):
        return Access(place.dtype, is_panel=True)
    view = place.view
    across, along = (view.column, view.row) if is_turned else (view.row, view.column)
    if along == 0 and not is_target:
        return Access(view.dtype, "broadcast", varies_across=across != 0)
    return Access(view.dtype, "adjacent" if along <= 1 else "strided", varies_across=is_target or across != 0)
