"""Audio as a run of blocks, so that no more than a few are in memory."""

import importlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Audio:
    blocks: Iterable[Tensor]  # float32, of the shape (channels, samples). They can be gone through once.
    channels: int
    length: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def whole(self) -> Tensor:
        return torch.cat([*self.blocks], -1)


def resample(audio: Audio, rate: int) -> Audio:
    """The duration is kept to the nearest sample, and at least one is."""
    if rate == audio.rate:
        return audio
    length = max(1, round(audio.seconds * rate))
    stream = package("soxr").ResampleStream(audio.rate, rate, audio.channels)
    silence = torch.zeros(audio.channels, audio.rate // rate + 1)  # soxr may round down, to nothing
    blocks = (
        torch.from_numpy(stream.resample_chunk(block.T.contiguous().numpy(), last=block is silence)).T
        for block in chain(audio.blocks, [silence])
    )
    return replace(audio, blocks=cropped(blocks, length), length=length, rate=rate)


def cropped(blocks: Iterable[Tensor], length: int) -> Iterator[Tensor]:
    for block in blocks:
        yield block[..., : max(0, length)]
        length -= block.shape[-1]


def regrouped(blocks: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """In blocks of this size, but for a shorter last one. None is empty."""
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += block.shape[-1]
        if count >= size:
            joined, count = torch.cat(held, -1), count % size
            full, rest = joined.tensor_split([joined.shape[-1] - count], -1)
            held = [rest]
            yield from full.split(size, -1)
    if count:
        yield torch.cat(held, -1)


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise RuntimeError(f"audio files need {name}: pip install {name}") from None
    except OSError as error:  # soundfile without its library
        raise RuntimeError(f"cannot import {name}: {error}") from None
