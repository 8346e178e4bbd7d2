"""Audio as a run of blocks, so that no more than a few are in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Audio:
    blocks: Iterable[Tensor]  # float32, of the shape (channels, samples). They can be gone through once.
    channels: int
    length: int
    rate: int
    layout: str | None = None  # FFmpeg's name for the speakers that the channels are for, such as "5.1(side)"

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def whole(self) -> Tensor:
        return torch.cat([*self.blocks], -1)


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
