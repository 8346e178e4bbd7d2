"""Times the audio operators beside a plain copy and eager torch, and prints Markdown tables.

python benchmarks/audio.py [DEVICE [SECONDS]]
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import snakefuse as sf
from snakefuse.cli.bench.timing import microseconds, wall_microseconds
from snakefuse.cli.bench.workloads import eager_snake
from snakefuse.ir.ops.antialias import kaiser_sinc

RATE = 24000
# BigVGAN v2's stages: their channels, and how many audio samples each of their samples stands for.
STAGES = [(768, 64), (384, 16), (192, 8), (96, 4), (48, 2), (24, 1)]
LAYOUTS = {"channels-last": sf.channels_last, "channels-first": Tensor.contiguous}

Operator = Callable[[Tensor], Tensor]


def eager_antialias(x: Tensor, alpha: Tensor, taps: Tensor) -> Tensor:
    channels = x.shape[1]
    weight = taps.expand(channels, 1, -1)
    upsampled = 2 * F.conv_transpose1d(F.pad(x, (5, 5), "replicate"), weight, stride=2, groups=channels)
    activated = eager_snake(upsampled[..., 15:-15], alpha[:, None])
    return F.conv1d(F.pad(activated, (5, 6), "replicate"), weight, stride=2, groups=channels)


def operators(alpha: Tensor, taps: Tensor) -> dict[str, tuple[Operator, Operator]]:
    """Ours, and eager torch's."""
    snake = sf.FusedActivation.snake(alpha)
    return {
        "snake": (snake, lambda x: eager_snake(x, alpha[:, None])),
        "clamp": (lambda x: sf.clamp(x, -1, 1), lambda x: x.clamp(-1, 1)),
        "pad1d": (lambda x: sf.pad1d(x, (3, 3), "reflect"), lambda x: F.pad(x, (3, 3), "reflect")),
        "antialias": (lambda x: sf.antialias(x, snake), lambda x: eager_antialias(x, alpha, taps)),
        "antialias, filters as tensors": (
            lambda x: sf.antialias(x, snake, up_filter=taps, down_filter=taps),
            lambda x: eager_antialias(x, alpha, taps),
        ),
    }


def beside_a_copy(device: torch.device, samples: int) -> None:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    print("\n| Operator | Shape | Layout | Back end | copy, µs | eager, µs | snakefuse, µs | Of a copy | Max error |")
    print("|---|---|---|---" + "|--:" * 5 + "|")
    # The last length is odd, so its channels-first rows are not aligned.
    for channels, length in [*((channels, samples // hop) for channels, hop in STAGES), (96, samples // 4 + 1)]:
        alpha, taps = (torch.rand(channels, device=device) + 0.5).to(dtype), kaiser_sinc(12, 2, dtype, device)
        exact = operators(alpha.double(), taps.double())
        inputs = [torch.randn(1, channels, length, device=device, dtype=dtype) for _ in range(8)]
        copy = microseconds([x.clone for x in inputs], device)
        for name, (ours, theirs) in operators(alpha, taps).items():
            eager = microseconds([partial(theirs, x) for x in inputs], device)
            for layout, lay_out in LAYOUTS.items():
                calls = [partial(ours, lay_out(x)) for x in inputs]
                with sf.record() as launches:
                    error = (calls[0]() - exact[name][1](inputs[0].double())).abs().max().item()
                time = microseconds(calls, device)
                row = f"{name} | {length}×{channels} | {layout} | {launches[0].backend}"
                print(
                    f"| {row} | {copy:.1f} | {eager:.1f} | {time:.1f} | {time / copy:.2f}× | {error:.1e} |", flush=True
                )


def transforms(device: torch.device, samples: int) -> None:
    """By the wall clock, Python included: torch.istft waits for the device, so no CUDA graph can hold it."""
    print(
        "\n| Operator | n_fft, hop | Back end | torch, µs | snakefuse, µs | Speed-up | From a graph, µs | Max error |"
    )
    print("|---|---|---" + "|--:" * 5 + "|")
    for n_fft, hop in [(20, 5), (1024, 256)]:
        window = torch.hann_window(n_fft, device=device)
        signals = [torch.randn(1, samples, device=device) for _ in range(8)]
        spectra = [torch.stft(x, n_fft, hop, window=window, return_complex=True) for x in signals]
        for name, inputs, options in [("stft", signals, {"return_complex": True}), ("istft", spectra, {})]:
            ours, theirs = (
                partial(getattr(each, name), n_fft=n_fft, hop_length=hop, **options) for each in (sf, torch)
            )
            precise = inputs[0].to(torch.promote_types(inputs[0].dtype, torch.float64))
            with sf.record() as launches:
                error = (ours(inputs[0], window=window) - theirs(precise, window=window.double())).abs().max().item()
            theirs(inputs[0], window=window)
            peer, time = (wall_microseconds(partial(f, inputs[0], window=window), device, 201) for f in (theirs, ours))
            replayed = microseconds([partial(ours, x, window=window) for x in inputs], device)
            row = f"{name} | {n_fft}, {hop} | {launches[0].backend}"
            print(
                f"| {row} | {peer:.0f} | {time:.0f} | {peer / time:.2f}× | {replayed:.1f} | {error:.1e} |", flush=True
            )


@torch.inference_mode()
def main(device_name: str = "cuda", seconds: str = "10") -> None:
    device = torch.device(device_name)
    samples = -(-round(float(seconds) * RATE) // 256) * 256  # whole frames
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, torch {torch.__version__}")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # the peers' best setting
    beside_a_copy(device, samples)
    transforms(device, samples)


if __name__ == "__main__":
    main(*sys.argv[1:])
