"""Times the webgpu back end beside eager torch in fp32 with TF32 off: on CUDA if there is a GPU, or else on the CPU.

python benchmarks/webgpu.py [layers] [models] [half] [tiles] [--adapter NAME] [--small]
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

import snakefuse as sf
from snakefuse.backends import FORCEABLE, key_for
from snakefuse.backends.webgpu import product, tiles
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.layer import Layer
from snakefuse.backends.webgpu.memory import Scratch, Span, host_bytes, upload
from snakefuse.backends.webgpu.product import Product
from snakefuse.cli.bench import workloads
from snakefuse.cli.bench.timing import microseconds, wall_microseconds
from snakefuse.cli.bench.workloads import Workload
from snakefuse.cli.placement import device_name

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from harness import problem_of
from zoo import ZOO

CPU = torch.device("cpu")
EAGER = torch.device("cuda") if torch.cuda.is_available() else CPU
MODELS = ["dac", "bigvgan"]
INPUT_SETS, ROUNDS = 8, 3
CANDIDATES = [
    tiles.Tile(*each) for each in [(128, 8, 16, 1), (64, 8, 16, 1), (64, 8, 8, 2), (64, 8, 8, 1), (128, 8, 12, 1)]
]


def time_layer(gpu: Gpu, layer: Workload) -> tuple[float, float]:
    """Microseconds on the adapter, and the largest error.

    Launches over rotating inputs share one submit, and the time of a submit with none is taken off.
    """
    inputs = layer.inputs(CPU, torch.float32)
    kernel = Product(gpu, problem_of(layer.fused(inputs)))
    commands, idle, shape = Commands(Scratch(gpu)), Commands(Scratch(gpu)), (1, layer.length, layer.columns)
    records = []
    for index in range(INPUT_SETS):
        x, *operands = upload(gpu, [inputs.x.mT, inputs.alpha.view(1, 1, -1), inputs.bias.view(1, 1, -1)])
        output = commands.scratch.array(index, shape)
        records.append(partial(kernel.record, commands, x, [kernel.pack([inputs.weight]), *operands], [output]))
    for record in records * ROUNDS:
        record()
    commands.submit(data := host_bytes(output.memory.size), [(Span(output.memory, 0, output.memory.size), 0)])
    got = output.within(data).mT
    error = (got - layer.exact(type(inputs)(*(each.to(EAGER) for each in inputs))).cpu()).abs().max().item()
    busy, bare = (
        wall_microseconds(partial(each.submit, data[:4], [(Span(output.memory, 0, 4), 0)]), CPU, 5)
        for each in (commands, idle)
    )
    return (busy - bare) / INPUT_SETS / ROUNDS, error


def layers(gpu: Gpu, shapes: Sequence[Workload]) -> None:
    print("\n| Shape | Eager, µs | webgpu, µs | TFLOP/s | Max error |\n|---|--:|--:|--:|--:|")
    rates = []
    for layer in shapes:
        eager = microseconds(
            [partial(layer.eager, layer.inputs(EAGER, torch.float32)) for _ in range(INPUT_SETS)], EAGER
        )
        ours, error = time_layer(gpu, layer)
        rates.append(layer.flops / ours / 1e6)
        print(f"| {layer.name} | {eager:.0f} | {ours:.0f} | {rates[-1]:.3g} | {error:.1e} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(rates):.3g} TFLOP/s")


def sweep(gpu: Gpu, shapes: Sequence[Workload]) -> None:
    shapes = [layer for layer in shapes if layer.dilation == 3]
    print(f"\n| TFLOP/s | {' | '.join(layer.name for layer in shapes)} |\n|---{'|--:' * len(shapes)}|")
    for tile in [*tiles.TILES[:4], *CANDIDATES]:
        with mock.patch.object(tiles, "TILES", [tile]), mock.patch.object(product, "shared_layer", Layer):
            rates = [layer.flops / time_layer(gpu, layer)[0] / 1e6 for layer in shapes]
        print(f"| {tuple(tile)} | {' | '.join(f'{rate:.3g}' for rate in rates)} |", flush=True)


def decibels(got: Tensor, expected: Tensor) -> float:
    return 20 * (expected.double().norm() / (got.double() - expected).norm()).log10().item()


def models(is_full: bool) -> None:
    print("\n| Model | Eager, ms | webgpu, ms | First at 7.5 s | First at 12.5 s | SNR, dB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in MODELS:
        entry = ZOO[name]
        model, frames = entry.build(is_full), round(10 * entry.frames_per_second) if is_full else 20
        (x,) = entry.inputs(1, frames, is_full)
        fast = sf.accelerate(model, x[..., :20], precision="fp32")
        got = fast(x)
        others = (entry.inputs(1, frames * quarters // 4, is_full)[0] for quarters in (3, 5))
        ours = wall_microseconds(partial(fast, x), CPU, 7) / 1e3
        firsts = " | ".join(f"{wall_microseconds(partial(fast, each), CPU, 1) / 1e3:.1f}" for each in others)
        eager = partial(model.to(EAGER), x.to(EAGER))
        snr, theirs = decibels(got, eager().cpu()), wall_microseconds(eager, EAGER, 3) / 1e3
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {firsts} | {snr:.1f} |", flush=True)


def half(is_full: bool) -> None:
    model, (x,) = ZOO["bigvgan"].build(is_full), ZOO["bigvgan"].inputs(1, 200 if is_full else 20, is_full)
    fast = sf.accelerate(model, x[..., :8], precision="fp16")
    errors = (fast(x) - model(x)).abs()
    print(f"\nBigVGAN in {fast.report().precision} over {x.shape[-1]} frames, against fp32 on the CPU:")
    print(f"  mean error {errors.mean():.1e}, max error {errors.max():.1e}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["layers", "models", "half"])
    parser.add_argument("--adapter")
    parser.add_argument(
        "--small", action="store_true", help="tiny shapes, to try this script; its figures mean nothing"
    )
    arguments = parser.parse_args()
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    gpu = FORCEABLE[key_for("webgpu", {"adapter": arguments.adapter})].gpu
    shapes = workloads.HEADLINE
    if arguments.small:
        shapes = [replace(each, length=100, channels=16, columns=16) for each in shapes[:2]]
    parts = {"layers": partial(layers, gpu, shapes), "tiles": partial(sweep, gpu, shapes)}
    parts |= {"models": partial(models, not arguments.small), "half": partial(half, not arguments.small)}
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"the parts are {', '.join(parts)}, got {', '.join(unknown)}")
    print(f"webgpu on {gpu.adapter}; eager torch on {device_name(EAGER)}")
    with sf.use_backend("webgpu", adapter=arguments.adapter):
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
