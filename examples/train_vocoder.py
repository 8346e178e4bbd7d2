"""Train a small Snake vocoder to turn spectrograms back into sound. It makes its own data: gliding harmonic tones.

    python examples/train_vocoder.py --out trained
    torchrun --nproc-per-node 2 examples/train_vocoder.py

The loss compares spectra, which is enough to learn pitch and loudness. A vocoder for real use adds discriminators.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import snakefuse as sf

SAMPLE_RATE, N_FFT, HOP = 8000, 64, 16
CONFIG = {
    "num_mels": N_FFT // 2 + 1,  # plain frequency bins stand in for mel bands
    "upsample_initial_channel": 64,
    "upsample_rates": [4, 4],
    "upsample_kernel_sizes": [8, 8],
    "resblock": "2",
    "resblock_kernel_sizes": [3, 7],
    "resblock_dilation_sizes": [[1, 3], [1, 3]],
    "activation": "snakebeta",
    "snake_logscale": True,
}


def tones(count: int, seed: int, samples: int = 32 * HOP) -> Tensor:
    """(count, samples): each has three harmonics, a gliding pitch and a loudness of its own."""
    start, glide, loudness = torch.rand(3, count, 1, generator=torch.Generator().manual_seed(seed))
    pitch = (300 + 700 * start) * (1 + 0.2 * (glide - 0.5) * torch.linspace(0, 1, samples))
    phase = 2 * torch.pi * pitch.cumsum(-1) / SAMPLE_RATE
    return (0.05 + 0.35 * loudness) * sum(torch.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3))


def spectrogram(audio: Tensor, n_fft: int = N_FFT) -> Tensor:
    """Compressed magnitudes, with a frame for each n_fft / 4 samples."""
    window = torch.hann_window(n_fft, device=audio.device)
    return sf.stft(audio, n_fft, n_fft // 4, window=window, return_complex=True)[..., :-1].abs().log1p()


def loss_of(model: torch.nn.Module, audio: Tensor) -> Tensor:
    features = spectrogram(audio)
    with torch.autocast("cuda", torch.bfloat16, enabled=audio.is_cuda):
        made = model(features)[:, 0]  # fp32, as the features are
    return sum((spectrogram(made, n_fft) - spectrogram(audio, n_fft)).square().mean() for n_fft in (32, 64, 128))


def train(steps: int, batch: int, device: torch.device) -> sf.models.BigVGAN:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    vocoder = sf.models.BigVGAN(CONFIG).to(device)
    model = DistributedDataParallel(vocoder) if ranks > 1 else vocoder
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.8, 0.99))
    held_out = tones(16, seed=0).to(device)
    for step in range(steps + 1):
        if step > 0:
            optimizer.zero_grad()
            loss_of(model, tones(batch, seed=step * ranks + rank).to(device)).backward()
            optimizer.step()
        if rank == 0 and (step % 50 == 0 or step == steps):
            with torch.no_grad():
                print(f"step {step}: held-out loss {loss_of(vocoder, held_out):.4f}", flush=True)
    return vocoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=8, help="for each process")
    parser.add_argument("--out", type=Path, help="a folder to save the model in, for BigVGAN.from_pretrained")
    arguments = parser.parse_args()
    if arguments.steps < 0 or arguments.batch < 1:
        parser.error(f"--steps must be at least 0 and --batch at least 1, got {arguments.steps} and {arguments.batch}")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:  # under torchrun
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    vocoder = train(arguments.steps, arguments.batch, device)
    if arguments.out and os.environ.get("RANK", "0") == "0":
        vocoder.save_pretrained(arguments.out)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
