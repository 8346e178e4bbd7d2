"""Compiles the stft and istft kernels for a GPU that is not here, and prints one line of JSON for each."""

import json
import re
import sys

import torch
from cross_compile import TARGETS, TYPES, compile_module, spilled_bytes
from harness import problem_of
from layers import backward_problem, widened

import snakefuse as sf
from snakefuse.backends.triton.audio.spectral import is_direct, plan_spectral
from snakefuse.backends.triton.audio.spectral_kernel import AS_INTEGER

TYPES.update({"torch.int32": "i32", "torch.int64": "i64"})


def stft(n_fft, hop, dtype=torch.float32, frames=40, **options):
    x = torch.zeros(2, frames * hop + n_fft, dtype=dtype, requires_grad=True)
    return lambda: sf.stft(x, n_fft, hop, **{"window": torch.ones(n_fft, dtype=dtype), **options})


def istft(n_fft, hop, dtype=torch.float32, frames=40, spectrum=torch.complex64, bins_last=False, **options):
    x = torch.zeros(2, n_fft // 2 + 1, frames, dtype=spectrum)
    x = (sf.channels_last(x) if bins_last else x).requires_grad_()
    return lambda: sf.istft(x, n_fft, hop, **{"window": torch.ones(n_fft, dtype=dtype), **options})


def problems(frames=40):
    cases = {}
    for size, n_fft, hop in (("small", 20, 5), ("large", 1024, 256)):
        for name, call in (("stft", stft), ("istft", istft)):
            cases[f"{size}_{name}"] = problem_of(call(n_fft, hop, frames=frames))
            cases[f"{size}_{name}_backward"] = backward_problem(call(n_fft, hop, torch.bfloat16, frames))
            bare = call(n_fft, hop, torch.float16, frames, window=None, win_length=n_fft - 3, center=False)
            cases[f"{size}_{name}_wide"] = widened(problem_of(bare))
    return cases | {
        "bins_last": problem_of(istft(16, 4, torch.float16, frames, torch.complex32, bins_last=True)),
        "longest_stft": problem_of(stft(32, 8, frames=frames, pad_mode="circular")),
        "longest_istft": problem_of(istft(30, 6, frames=frames)),
        "odd_stft": problem_of(stft(401, 160, frames=frames, pad_mode="replicate")),
        "odd_istft": problem_of(istft(401, 7, frames=frames)),
    }


def build(problem, gpu, target):
    plan = plan_spectral(problem.operation, problem, target)
    stand_ins = AS_INTEGER if is_direct(problem.operation) else {torch.complex64: torch.float32}
    tensors = [problem.x, *problem.operands, plan.buffers[0].info]
    tensors = [info._replace(dtype=stand_ins.get(info.dtype, info.dtype)) for info in tensors]
    return compile_module(plan.text, tensors, gpu, plan.warps, 1)


if __name__ == "__main__":
    name, *wanted = sys.argv[1:]
    cases = problems()
    for case in wanted or cases:
        kernel = build(cases[case], *TARGETS[name])
        assembly = kernel.asm["amdgcn" if name.startswith("gfx") else "ptx"]
        report = {
            "case": case,
            "fits": kernel.metadata.shared <= TARGETS[name][1].shared_bytes,
            "spilled": spilled_bytes(kernel, name),
            "loads": len(re.findall(r"ld\.global|global_load|buffer_load", assembly)),
            "forbidden": sorted(set(re.findall(r"\b(?:mma|wgmma|atom|red)\.|mfma|wmma|_atomic|\.f64|_f64", assembly))),
        }
        print(json.dumps(report), flush=True)
