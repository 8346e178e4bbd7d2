"""Compiles the Triton kernels for a GPU that is not here, and prints one line of JSON for each.

It is a script because the tests' own process has Triton in its interpreter.
"""

import io
import json
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from layers import audio_problems, problems
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from snakefuse.backends.triton import alarm, storage
from snakefuse.backends.triton.audio.kernel import make_audio_plan
from snakefuse.backends.triton.audio.moments import plan_merging
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.launcher import options_for
from snakefuse.backends.triton.plan import make_plan
from snakefuse.backends.triton.source import entry_point
from snakefuse.ir.problem import Problem, TensorInfo

TARGETS = {
    "sm_86": (GPUTarget("cuda", 86, 32), Target(99 * 1024, is_nvidia=True)),  # RTX 30; an A100 has more memory
    "sm_90": (GPUTarget("cuda", 90, 32), Target(227 * 1024, is_nvidia=True, can_overlap_launches=True)),
    "sm_120": (GPUTarget("cuda", 120, 32), Target(99 * 1024, is_nvidia=True, can_overlap_launches=True)),  # RTX 50
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target(64 * 1024, is_nvidia=False, warp_size=64)),  # MI300
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), Target(64 * 1024, is_nvidia=False)),  # RX 7900
}
TYPES = {
    "torch.float16": "fp16",
    "torch.bfloat16": "bf16",
    "torch.float32": "fp32",
    "torch.bool": "u1",
    "torch.int32": "i32",
    "torch.int64": "i64",
}
LENGTHS = TensorInfo((3,), (1,), torch.int32)


class Merging(NamedTuple):
    """The second launch of these."""

    moments: Problem


class Alarm(NamedTuple):
    kernel: str
    dtypes: list


def build(problem, gpu, target):
    if isinstance(problem, Alarm):
        tensors = [TensorInfo((1,), (1,), dtype) for dtype in (*problem.dtypes, torch.int32)]
        return None, compile_module(alarm.source_of(problem.kernel), tensors, gpu, 8, 1)
    if isinstance(problem, Merging):
        plan = plan_merging(problem.moments)
        return plan, compile_module(plan.text, [*[problem.moments.x] * 5, LENGTHS], gpu, plan.warps, 1)
    if not problem.weights:
        plan = make_audio_plan(problem, target)
        tensors = [
            problem.x,
            *problem.operands,
            *(buffer.info for buffer in plan.buffers),
            *[LENGTHS] * 2 * problem.is_ragged,
        ]
        return plan, compile_module(plan.text, tensors, gpu, plan.warps, 1, plan.registers)
    plan = make_plan(problem, target)
    tensors = [problem.x, problem.x, *problem.operands, *problem.outputs]
    tensors += [LENGTHS] * problem.is_ragged
    return plan, compile_module(plan.text, tensors, gpu, plan.blocks.warps, plan.blocks.stages)


def compile_module(text, tensors, gpu, warps, stages, registers=None):
    overlaps = dict(TARGETS.values())[gpu].can_overlap_launches
    function = entry_point(text, overlaps)
    types = [f"*{TYPES[str(tensor.dtype)]}" for tensor in tensors]
    types += [parameter.annotation_type for parameter in function.params[len(types) :]]
    aligned = {(index,): [["tt.divisibility", 16]] for index, tensor in enumerate(tensors) if tensor.is_aligned}
    ast = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), {}, aligned)
    triton.knobs.nvidia.dump_ptxas_log = True
    with storage.in_our_cache(), redirect_stdout(io.StringIO()) as log:
        kernel = triton.compile(ast, gpu, options_for(warps, stages, registers, overlaps))
    kernel.ptxas_log = log.getvalue()  # empty if it came from the cache
    return kernel


def spilled_bytes(kernel, name):
    if name.startswith("gfx"):
        return 4 * int(re.search(r"\.vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
    return int(re.search(r"(\d+) bytes spill stores", kernel.ptxas_log or _assembled_again(kernel, name))[1])


def _assembled_again(kernel, name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        architecture = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
        tools = triton.knobs.nvidia  # Triton 3.4 has one ptxas for all GPUs
        ptxas = getattr(tools, "ptxas_blackwell", tools.ptxas) if TARGETS[name][0].arch >= 100 else tools.ptxas
        command = [ptxas.path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def waits_first(assembly):
    """Whether every thread waits for the kernel before it, ahead of any branch, exit or access to a tensor."""
    first = re.search(r"^\s*(@\S+\s+)?(griddepcontrol\S+|bra|ret|exit|cp\.async|\w+\.global)", assembly, re.MULTILINE)
    return bool(first) and first[0].strip().removesuffix(";") == "griddepcontrol.wait"


if __name__ == "__main__":
    name, *wanted = sys.argv[1:]
    gpu, target = TARGETS[name]
    cases = problems() | audio_problems()
    cases["tf32"] = cases["float32"]._replace(allows_tf32=True)
    widest = problems(channels=1024)  # these have the largest blocks and the most stages
    widest["tf32"] = widest["float32"]._replace(allows_tf32=True)
    cases |= {f"{case}, widest": widest[case] for case in ("snake", "matmul", "prologue", "tf32")}
    cases["merging"] = Merging(cases["moments"])
    cases["finite"] = Alarm("unless_finite", [torch.float32])
    cases["equal"] = Alarm("unless_equal", [torch.int32, torch.int64, torch.int32])
    for case in wanted or cases:
        plan, kernel = build(cases[case], gpu, target)
        assembly = kernel.asm["amdgcn" if name.startswith("gfx") else "ptx"]
        report = {
            "case": case,
            "contraction": plan.blocks.contraction if hasattr(plan, "blocks") else None,
            "fits": kernel.metadata.shared <= target.shared_bytes,
            "spilled": spilled_bytes(kernel, name),
            "overlaps": getattr(kernel.metadata, "launch_pdl", False),
            "waits_first": waits_first(assembly),
            "tensor_cores": bool(re.search("mma|mfma", assembly)),
            "async_loads": "cp.async" in assembly,
            "wide_loads": bool(re.search(r"ld\.global\S*\.v4|_load_(dwordx4|b128)", assembly)),
        }
        print(json.dumps(report), flush=True)
