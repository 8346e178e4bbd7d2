"""Times snakefuse beside its peers on a CUDA GPU, and prints the tables of docs/benchmarks.md.

python benchmarks/targets.py [CHART.png]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import peers
import torch
from torch import Tensor

import snakefuse as sf
from snakefuse.bench import report, workloads
from snakefuse.bench.measure import CONTENDERS, Contender, Row, measure
from snakefuse.bench.workloads import Inputs, Workload

GPU, HALF = torch.device("cuda"), torch.float16
CUDNN, CUBLAS = "cuDNN + compiled Snake", "cuBLAS + compiled Snake"


def on_triton(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    return sf.use_backend("triton")(workload.fused(inputs))


def on_plain_tensors(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    """As eager gets them: channels first, and a weight that is packed again on every call."""
    snake = sf.FusedActivation.snake(inputs.alpha)
    return partial(getattr(sf, workload.op), *inputs[:3], **workload.geometry, epilogue=snake)


def table(title: str, layers: Sequence[Workload], contenders: dict[str, Contender]) -> list[Row]:
    rows = [measure(layer, GPU, HALF, contenders) for layer in layers]
    print(f"\n{title} ({', '.join(sorted({row.backend for row in rows}))}), µs\n")
    print(f"| Shape | {' | '.join(contenders)} | TFLOP/s | Max error: eager, snakefuse |")
    print("|---" + "|--:" * (len(contenders) + 2) + "|")
    for row in rows:
        times = " | ".join(f"{figure.microseconds:.1f}" for figure in row.figures.values())
        errors = ", ".join(f"{row.figures[name].max_error:.1e}" for name in ("eager", "snakefuse"))
        print(f"| {row.workload.name} | {times} | {row.teraflops:.0f} | {errors} |")
    return rows


def python_microseconds() -> float:
    """A warm call on a layer so short that the GPU keeps up."""
    layer = Workload("conv1d", 64, 96, 96, taps=7)
    call = layer.fused(layer.inputs(GPU, HALF))
    times = []
    for _ in range(3000):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def first_call_seconds(backend: str) -> float:
    """In a new process with empty caches, our own and the CUDA driver's."""
    script = (
        "import time, torch, snakefuse as sf; from snakefuse.bench.workloads import HEADLINE\n"
        "call = HEADLINE[6].fused(HEADLINE[6].inputs(torch.device('cuda'), torch.float16)); torch.cuda.synchronize()\n"
        f"start = time.perf_counter(); sf.use_backend({backend!r})(call)(); torch.cuda.synchronize()\n"
        "print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "SNAKEFUSE_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def workspace_bytes(taps: int) -> int:
    """The peak memory of a warm call, beyond its output."""
    layer = Workload("conv1d", 24000, 192, 192, taps)
    call = layer.fused(layer.inputs(GPU, HALF))
    call()
    torch.cuda.reset_peak_memory_stats()
    output = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del output
    return extra


def main() -> None:
    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, fp16")
    eager, ours = ({name: CONTENDERS[name]} for name in ("eager", "snakefuse"))
    conv_peers = eager | {"eager, channels-last": peers.eager_channels_last, CUDNN: peers.cudnn_and_compiled_snake}
    variants: dict[str, Contender] = {"plain tensors": on_plain_tensors, "triton": on_triton}
    matmul_peers = eager | {CUBLAS: peers.cublas_and_compiled_snake, "cuBLAS alone": peers.cublas_alone}

    convs = table("conv1d + bias + Snake", workloads.HEADLINE, conv_peers | ours | variants)
    ups = table("conv_transpose1d + bias + Snake", workloads.UPSAMPLERS, conv_peers | ours | variants)
    square = Workload("matmul", 4096, 4096, 4096)
    *matmuls, large = table("matmul + Snake", [*workloads.MATMULS, square], matmul_peers | ours | {"triton": on_triton})

    triton = statistics.median(row.speedup(ours="triton") for row in convs)
    results = [
        ("conv1d over eager, median", "at least 4.5×", f"{report.median_speedup(convs):.2f}×"),
        (f"conv1d over {CUDNN}, worst", "above 1×", f"{min(row.speedup(CUDNN) for row in convs):.2f}×"),
        (f"conv_transpose1d over {CUDNN}, worst", "above 1×", f"{min(row.speedup(CUDNN) for row in ups):.2f}×"),
        (f"matmul over {CUBLAS}, worst", "above 1×", f"{min(row.speedup(CUBLAS) for row in matmuls):.2f}×"),
        ("matmul + Snake at 4096³, of cuBLAS alone", "at least 85%", f"{large.speedup('cuBLAS alone'):.0%}"),
        ("conv1d on `triton` over eager, median", "at least 3×", f"{triton:.2f}×"),
        ("Workspace at 3 taps and at 31", "no growth", f"{workspace_bytes(3)} and {workspace_bytes(31)} bytes"),
        *(
            (f"First call on `{name}`", "under 2 s", f"{first_call_seconds(name):.2f} s")
            for name in ("hopper", "triton")
        ),
        ("Python in a warm `hopper` call", "at most 50 µs", f"{python_microseconds():.0f} µs"),
    ]
    print("\n| | Target | Measured |\n|---|---|---|")
    print("\n".join(f"| {' | '.join(result)} |" for result in results))

    if len(sys.argv) > 1:
        shown = [
            replace(row, figures={name: row.figures[name] for name in ("eager", CUDNN, "snakefuse")}) for row in convs
        ]
        Path(sys.argv[1]).write_bytes(report.as_chart(shown, f"conv1d k=7 + bias + Snake, fp16, on {gpu}", "png"))


if __name__ == "__main__":
    main()
