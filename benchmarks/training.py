"""A BigVGAN generator's forward + backward pass beside the `bigvgan` package's, on the same weights, in one run.

    pip install ".[peers]" && pip install --no-deps bigvgan
    python benchmarks/training.py

Both run under autocast with weight norm, and cuDNN picks its kernels by timing, as in NVIDIA's training script. The
time is wall-clock, Python included. Activation memory is the step's peak, less what stays allocated between steps
(weights, gradients and the input).
"""

import argparse
import json
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import snakefuse as sf
from snakefuse.cli.bench.timing import wall_microseconds
from snakefuse.cli.placement import device_name

BIGVGAN_V2_24KHZ = {
    "num_mels": 100,
    "upsample_initial_channel": 1536,
    "upsample_rates": [4, 4, 2, 2, 2, 2],
    "upsample_kernel_sizes": [8, 8, 4, 4, 4, 4],
    "resblock": "1",
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "activation": "snakebeta",
    "snake_logscale": True,
    "use_tanh_at_final": False,
    "use_bias_at_final": False,
}
WARM_UP_STEPS = 3


def makers_model(config: dict[str, object]) -> torch.nn.Module:
    try:
        import bigvgan
    except ImportError as error:
        raise SystemExit(f"this needs {error.name}: pip install '.[peers]' && pip install --no-deps bigvgan") from None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weight_norm.*deprecated")
        return bigvgan.BigVGAN(bigvgan.AttrDict(config))


def step_of(model: torch.nn.Module, mel: Tensor, dtype: torch.dtype) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        with torch.autocast(mel.device.type, dtype, enabled=dtype != torch.float32):
            audio = model(mel)
        # Not a mean, whose gradients would underflow in fp16 without a loss scale.
        audio.float().square().sum().div(1024).backward()

    return step


def gradient_of(model: torch.nn.Module) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def activation_megabytes(step: Callable[[], None], device: torch.device) -> float | None:
    if device.type != "cuda":
        return None  # torch counts no other device's memory
    resting = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return (torch.cuda.max_memory_allocated(device) - resting) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", type=Path, help="a config.json; by default BigVGAN v2 at 24 kHz with 100 bands")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--frames", type=int, default=256)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device; --device cpu with a small --config tries the script out")
    config = json.loads(arguments.config.read_text()) if arguments.config else BIGVGAN_V2_24KHZ

    torch.manual_seed(0)
    theirs, ours = makers_model(config).to(device), sf.models.BigVGAN(config).to(device)
    ours.load_state_dict(theirs.state_dict())
    mel = torch.randn(arguments.batch, config["num_mels"], arguments.frames, device=device)
    step_of(theirs, mel, torch.float32)()
    exact = gradient_of(theirs)
    torch.backends.cudnn.benchmark = True

    models = {"`bigvgan`": theirs, "snakefuse": ours}
    steps = {name: step_of(model, mel, dtype) for name, model in models.items()}
    for step in [*steps.values()] * WARM_UP_STEPS:
        step()
    with sf.record() as launches:
        steps["snakefuse"]()
    # In turns, so that both see the same clocks.
    rounds = [[wall_microseconds(step, device, 1) for step in steps.values()] for _ in range(arguments.repeats)]
    times = [statistics.median(column) / 1e3 for column in zip(*rounds, strict=True)]
    memories = [activation_megabytes(step, device) for step in steps.values()]

    print(f"{device_name(device)}, torch {torch.__version__}, autocast to {arguments.dtype}")
    print(f"Batch {arguments.batch}, {arguments.frames} frames; back ends:", *sorted({x.backend for x in launches}))
    print("\n| | Forward + backward (ms) | Speed | Activation memory (MB) | Share | Gradient error against fp32 |")
    print("|---|--:|--:|--:|--:|--:|")
    for (name, model), time, memory in zip(models.items(), times, memories, strict=True):
        shown = "not measured | " if memory is None else f"{memory:,.0f} | {memory / memories[0]:.2f}"
        error = (gradient_of(model) - exact).norm() / exact.norm()
        print(f"| {name} | {time:.1f} | {times[0] / time:.2f}× | {shown} | {error:.1e} |")


if __name__ == "__main__":
    main()
