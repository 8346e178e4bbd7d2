"""The cpu back end's code compiles for the processors and systems that this host is not."""

import re

import pytest
import torch
from backends.test_primitives import PRIMITIVES
from harness import BFLOAT, FLOAT, HALF, problem_of
from layers import SEQUENCES, sequence_problem, step_problems

import snakefuse as sf
from snakefuse.backends import BACKENDS
from snakefuse.backends.cpu import compiler, machine, packing
from snakefuse.backends.cpu.code.multiply import multiply
from snakefuse.expr.program import ARITY

TARGETS = [
    (machine.AVX512, "x86_64-unknown-linux-gnu"),
    (machine.AVX2, "x86_64-pc-windows-msvc-elf"),  # as llvmlite has it there
    (machine.AVX2, "x86_64-unknown-linux-gnu"),
    (machine.NEON, "arm64-apple-darwin"),
    (machine.NEON, "aarch64-unknown-linux-gnu"),
    (machine.PLAIN, "x86_64-unknown-linux-gnu"),
]


def every_primitive(y):
    for name, (function, _) in PRIMITIVES.items():
        y = function(*[y, y + 1][: ARITY[name]]).float()
    return y, y.to(torch.int64), y.sum(-1)


def problems():
    """They reach every driver, every kind of tile and every way to memory."""
    x, ones, alpha = torch.ones(2, 32, 50), torch.ones, torch.ones(32, requires_grad=True)
    last, snake = sf.channels_last(x), sf.FusedActivation.snake(alpha)
    calls = [
        *(lambda n=n: sf.conv1d(last, sf.pack(ones(n, 32, 7))) for n in (1, 8, 12, 32, 48, 64)),
        *(lambda t=t: sf.conv1d(x.to(t)[..., ::2], ones(32, 1, 3, dtype=t), groups=32) for t in (HALF, BFLOAT, FLOAT)),
        lambda: sf.conv1d(last, ones(32, 32, 1), epilogue=every_primitive),
        lambda: sf.pad1d(x, (2, 2), "reflect"),
        lambda: sf.antialias(last, snake),
    ]
    backward = problem_of(lambda: sf.antialias(last, snake).sum().backward(), index=1)
    by_rows = [sequence_problem(*SEQUENCES[name]) for name in ("layer norm", "lookup")]
    return [*map(problem_of, calls), backward, *by_rows, step_problems()["attention, step"]]


@pytest.mark.parametrize(("target", "triple"), TARGETS, ids=[f"{each.name}-{triple}" for each, triple in TARGETS])
def test_it_needs_no_library_and_its_tiles_stay_in_registers(target, triple, monkeypatch):
    addresses = {}
    monkeypatch.setattr(machine, "host", lambda: target)
    monkeypatch.setattr(compiler, "_addresses", addresses)
    monkeypatch.setattr(compiler, "_load", lambda text, machine: 1)
    for problem in problems():
        kernel = BACKENDS["cpu"].bind(problem)
        if problem.weights:
            packing._launcher.__wrapped__(kernel.weight_format)

    names = {"convolution", "packing", "elementwise", "antialias", "multiply", "transform", "resample", "transpose"}
    assert {write.__name__ for write, *_ in addresses} == names | {
        "stage",
        "mix",
        "screen",
        "survey",
        "row_by_row",
        "normalise",
        "look_up",
        "attend",
    }
    for write, *arguments in addresses:
        module, target_machine = compiler.optimised(str(write(*arguments)), target, triple)
        assembly = target_machine.emit_assembly(module)
        # A call of a name, and not of a register, would need something to link to.
        assert not re.findall(r"\t(?:callq?|bl)\t[^*].*|movabsq\t\$[a-z_].*|:abs_g3:[a-z_].*", assembly)
        if write is multiply and target.is_modern:
            assert re.search(r"vfmadd\d+ps|fmla", assembly)
            assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)\n.*vfmadd|(?:st[rp])\tq.*\[sp.*\n.*fmla", assembly)
