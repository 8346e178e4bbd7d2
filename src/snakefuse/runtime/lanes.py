"""Deals a stage's steps out to lanes, which a CUDA graph runs side by side.

HiFi-GAN and its descendants have three residual blocks that do not depend on each other. A short kernel leaves much of
the GPU idle as it starts and ends, and another block's kernel can fill that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from snakefuse.frontends.torch.steps import Buffer, Step

LANES = 3


class Turn(NamedTuple):
    step: int  # its place in the stage
    lane: int | None  # None: it runs alone
    waits_for: tuple[int, ...]  # steps in other lanes
    follows: int  # a bit for each step that has ended when it starts


def in_lanes(steps: Sequence[Step], is_short: Sequence[bool]) -> list[Turn]:
    """In an order to launch them in, which keeps the lanes abreast. The steps' own order is one too."""
    turns: list[Turn] = []
    for may_share, group in groupby(range(len(steps)), is_short.__getitem__):
        indices = list(group)
        shared = _dealt(steps, indices) if may_share else []
        turns += shared if any(turn.lane for turn in shared) else one_by_one(indices)
    return turns


def one_by_one(indices: Iterable[int]) -> list[Turn]:
    return [Turn(index, None, (), (1 << index) - 1) for index in indices]


def _dealt(steps: Sequence[Step], indices: list[int]) -> list[Turn]:
    """Each step takes the lane in which it can start soonest, if all steps take equally long."""
    turns: dict[int, Turn] = {}
    depths: dict[int, int] = defaultdict(int)
    tails = [-1] * LANES
    for index, needs in zip(indices, _needs(steps, indices), strict=True):
        ready = max((depths[each] for each in needs), default=0)
        lane = min(range(LANES), key=lambda each: (max(ready, depths[tails[each]]), -tails[each]))
        follows, waits_for = (1 << indices[0]) - 1, []
        for each in [tails[lane], *sorted(needs, reverse=True)]:
            if each in turns and not follows >> each & 1:
                follows |= 1 << each | turns[each].follows
                waits_for += [each] if turns[each].lane != lane else []
        turns[index] = Turn(index, lane, tuple(waits_for), follows)
        depths[index], tails[lane] = 1 + max(ready, depths[tails[lane]]), index
    return sorted(turns.values(), key=lambda turn: depths[turn.step])


def _needs(steps: Sequence[Step], indices: list[int]) -> Iterator[set[int]]:
    """For each step, the earlier ones that write a buffer that it uses, or use one that it writes."""
    writers: dict[Buffer, set[int]] = defaultdict(set)
    users: dict[Buffer, set[int]] = defaultdict(set)
    for index in indices:
        used, written = ({each.buffer for each in windows} for windows in (steps[index].windows, steps[index].outputs))
        yield {each for buffer in used for each in (users if buffer in written else writers)[buffer]}
        for buffer in used:
            users[buffer].add(index)
        for buffer in written:
            writers[buffer].add(index)
