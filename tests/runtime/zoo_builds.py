"""The zoo's models, accelerated once for all the tests that only call or stream them."""

import itertools
from functools import cache

import torch
from engines import accelerate, assert_close, moved, seeded
from zoo import ZOO

import snakefuse as sf


@cache
def build(on, name):
    """The entry, the original and the accelerated model. None of them may be changed."""
    entry = ZOO[name]
    model = entry.build()
    return entry, model, accelerate(on, model, entry.inputs(1, 20 * entry.hop), time_dim=entry.time_dim)


def chunks_of(x, sizes, axis=-1):
    """In these sizes over and over."""
    start = 0
    for size in itertools.cycle(sizes):
        if start >= x.shape[axis]:
            return
        yield x.narrow(axis, start, min(size, x.shape[axis] - start))
        start += size


def streamed(fast, x, sizes, axis=-1):
    stream = fast.stream()
    with sf.record() as launches:
        pieces = [*map(stream.push, chunks_of(x, sizes, axis)), stream.flush()]
    assert {each.backend for each in launches} == {each.backend for each in fast.report().launches}
    return pieces


def check_streams(on, name):
    entry, model, fast = build(on, name)
    for batch, frames, sizes in [(1, 61, (1, 0, 27, 4) if on.is_spared else (1, 0, 7, 4)), (2, 3, (1,))]:
        (x,) = moved(on, entry.inputs(batch, frames * entry.hop + entry.hop // 3))
        pieces = streamed(fast, x, [size * entry.hop + entry.hop // 7 for size in sizes], entry.time_dim)
        assert_close(torch.cat(pieces, -1), seeded(model, x), fast.report().precision)
