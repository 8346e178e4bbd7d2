"""Whole epilogues through CUTLASS's own nodes: visited on the host, compiled for sm_90a, and run in a GEMM."""

import ctypes
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from cutlass_kit import entry, pasted
from harness import BFLOAT, FLOAT, HALF, slow, snake

import snakefuse as sf

# No size is a multiple of the tile's, and M and N each take several tiles.
L, M, N, K = 2, 70, 136, 8
EXAMPLE = Path(__file__).parents[3] / "examples" / "cutlass_snake.cu"
UNTOUCHED = 77


class Case(NamedTuple):
    """`function(y, snake, **tensors)` is both the epilogue and, with the tests' own snake, its formula."""

    function: Callable
    shapes: dict  # of each tensor as it is stored, ([L,] M or 1, N or 1), with its dtype
    outputs: tuple
    is_convolution: bool = False


def conv_layer(y, snake, alpha, bias):
    return (snake(y + bias, alpha),)


def wide(y, snake, first, second, third, fourth):
    return (((y - first) * second - third) * fourth,)


def residual(y, snake, skip, alpha):
    return y + skip, snake(y + skip, alpha)


def block(y, snake, gain, skip, envelope, scale, bias, alpha):
    y = ((y + bias) * scale - envelope) * gain + skip
    return snake(y, alpha), y, y * envelope


def every_dtype(y, snake, mask, skip, steps, fine, coarse, gain):
    y = torch.where(mask, y + skip, (y - steps) * fine) + coarse
    return y.float(), (y * gain).bfloat16(), (y * 16).short(), (y > 0).bool()


def by_hand(y, snake, first_alpha, second_alpha, beta):
    return (snake(snake(y, first_alpha), second_alpha, beta),)


ROW = (1, N), FLOAT
CASES = {
    # CUTLASS holds the arguments of up to four nodes in a struct, and of more in a tuple.
    "ConvLayer": Case(conv_layer, {"alpha": ROW, "bias": ROW}, (HALF,), is_convolution=True),
    "Wide": Case(wide, dict.fromkeys(["first", "second", "third", "fourth"], ROW), (HALF,)),
    "Residual": Case(residual, {"skip": ((L, M, N), HALF), "alpha": ROW}, (HALF, HALF)),
    "Block": Case(
        block,
        {
            "gain": ((L, 1, 1), FLOAT),
            "skip": ((L, M, N), HALF),
            "envelope": ((L, M, 1), FLOAT),
            "scale": ((L, 1, N), FLOAT),
            "bias": ROW,
            "alpha": ROW,
        },
        (HALF, HALF, HALF),
        is_convolution=True,
    ),
    "EveryDtype": Case(
        every_dtype,
        {
            "mask": ((M, N), torch.bool),
            "skip": ((L, M, N), FLOAT),
            "steps": ((M, 1), torch.int64),
            "fine": ((1, N), HALF),
            "coarse": ((L, M, 1), BFLOAT),
            "gain": ((1, 1), HALF),
        },
        (FLOAT, BFLOAT, torch.int16, torch.bool),
    ),
    "ByHand": Case(by_hand, dict.fromkeys(["first_alpha", "second_alpha", "beta"], ROW), (HALF,)),
}
# Each kind of node in each dtype takes seconds to build, and CUTLASS widens bytes with a device instruction.
ON_HOST = ["ConvLayer", "Wide", "Block", "ByHand"]


def source(names, harness):
    text = f'#include "{harness}"\n#include "by_hand.hpp"\n'
    for name in names:
        case = CASES[name]
        is_matrix = [shape[-2:] == (M, N) for shape, _ in case.shapes.values()] + [True] * len(case.outputs[1:])
        initialisers = ["{t[i].data, t[i].batch_stride}", "{t[i].data, t[i].row_stride, t[i].batch_stride}"]
        spellings = ["t[i].data" if name == "ByHand" else initialisers[each] for each in is_matrix]
        fields = [spelling.replace("[i]", f"[{index}]") for index, spelling in enumerate(spellings)]
        call = f"run_tree<{name}>(*problem, {{{', '.join(fields)}}})"
        text += "" if name == "ByHand" else pasted(export(name, case))
        text += entry(f"run_{name}", "Problem const* problem, Strided const* t", call)
    return text


def export(name, case):
    tensors = {key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in case.shapes.items()}
    shape, options = (L, M, N), {}
    if case.is_convolution:
        tensors, shape, options = {key: each.mT for key, each in tensors.items()}, (L, N, M), {"channel_dim": 1}
    return sf.to_cutlass(lambda y: case.function(y, sf.snake, **tensors), shape, tensors, name=name, **options)


def eighths(*shape, dtype=HALF):
    """Never zero. Sums and products of a few of these are exact in fp32."""
    values = torch.randint(4, 13, shape) * (2 * torch.randint(2, shape) - 1)
    return values > 0 if dtype == torch.bool else (values / 8 if dtype.is_floating_point else values).to(dtype)


def with_margins(tensor, device):
    """A view with the same values, and the canvas around it. Its rows are an odd number of elements apart."""
    *batch, rows, columns = tensor.shape
    canvas = torch.full((*batch, rows + 2, columns + 3 * (columns > 1)), UNTOUCHED, device=device).to(tensor.dtype)
    return canvas[..., :rows, :columns].copy_(tensor), canvas


def run_and_check(library, name, device):
    case = CASES[name]
    a, b = eighths(L, M, K).to(device), eighths(L, N, K).to(device)
    tensors = {key: eighths(*shape, dtype=dtype) for key, (shape, dtype) in case.shapes.items()}
    d = torch.full((L, M, N), UNTOUCHED, dtype=case.outputs[0], device=device)
    loads = [with_margins(tensor, device) for tensor in tensors.values()]
    stores = [with_margins(d.to(dtype), device) for dtype in case.outputs[1:]]

    problem = torch.tensor([M, N, K, L, a.data_ptr(), b.data_ptr(), d.data_ptr()])
    strided = torch.tensor([[t.data_ptr(), t.stride(-2), t.stride(0) * (t.dim() == 3)] for t, _ in loads + stores])
    assert library[f"run_{name}"](ctypes.c_void_p(problem.data_ptr()), ctypes.c_void_p(strided.data_ptr())) == 0

    doubles = {key: each if each.dtype == torch.bool else each.double() for key, each in tensors.items()}
    expected = case.function((a.double() @ b.double().mT).cpu(), snake, **doubles)
    for got, wanted in zip([d, *(view for view, _ in stores)], expected, strict=True):
        # Only Snake is not exact: one rounding of the output, and fp32's of a value of up to 32.
        rounding = torch.finfo(got.dtype).eps / 2 if got.is_floating_point() else 0
        torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=rounding, atol=8 * 32 * 2**-24)
    for view, canvas in stores:
        view.fill_(UNTOUCHED)
        assert (canvas == torch.tensor(UNTOUCHED).to(canvas.dtype)).all()


@pytest.mark.parametrize("name", ON_HOST)
@slow
def test_on_the_host(toolchain, name):
    run_and_check(toolchain.library(source(ON_HOST, "visit.hpp"), "cpu"), name, "cpu")


@slow
def test_they_compile_for_hopper(toolchain):
    _, log = toolchain.nvcc(source(["Residual", "ByHand"], "visit.hpp"), "-cubin", "-Xptxas=-v")
    assert len(re.findall(r"Compiling entry function '\w+kernel\w+' for 'sm_90a'", log)) == 2
    assert "warning" not in log


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_in_a_gemm(toolchain, name):
    run_and_check(toolchain.library(source([name], "gemm.hpp"), "cuda"), name, "cuda")


@pytest.mark.gpu
def test_the_example(toolchain):
    program, _ = toolchain.nvcc(EXAMPLE.read_text(encoding="utf-8"), "-O2")
    result = subprocess.run([program], capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"(.*): 0 of \d+ samples wrong", result.stdout) == ["gemm", "conv1d k=7"]
