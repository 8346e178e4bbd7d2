"""Plays many streams of random codes at once on serve.py's server, and checks each against its full decode."""

import argparse
import asyncio
import random
import sys

import torch
from torch import Tensor
from transformers import MimiModel
from websockets.asyncio.client import connect

BOOKS, LEAST_SNR = 8, 45  # dB, which fp16 reaches


async def play(url: str, codes: Tensor) -> Tensor:
    """(books, frames), in messages of one to four frames."""
    audio, left = bytearray(), codes.T.numpy().astype("<i2")
    async with connect(url, proxy=None) as socket:
        while True:
            count = random.randint(1, 4)
            sent, left = left[:count], left[count:]
            await socket.send(sent.tobytes())
            audio += await socket.recv(decode=False)
            if not len(sent):
                return torch.frombuffer(audio, dtype=torch.float32)


async def snrs(url: str, mimi: MimiModel, streams: int) -> list[float]:
    inputs = [torch.randint(mimi.config.codebook_size, (BOOKS, random.randint(5, 25))) for _ in range(streams)]
    heard = await asyncio.gather(*(play(url, codes) for codes in inputs))
    with torch.no_grad():
        expected = [mimi.decode(codes[None]).audio_values.flatten() for codes in inputs]
    return [20 * (full.norm() / (got - full).norm()).log10().item() for got, full in zip(heard, expected, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the server's")
    parser.add_argument("--url", default="ws://127.0.0.1:8000")
    parser.add_argument("--streams", type=int, default=50)
    options = parser.parse_args()
    figures = asyncio.run(snrs(options.url, MimiModel.from_pretrained(options.model), options.streams))
    print(f"{len(figures)} streams, the worst {min(figures):.1f} dB from its full decode")
    sys.exit(not all(each >= LEAST_SNR for each in figures))
