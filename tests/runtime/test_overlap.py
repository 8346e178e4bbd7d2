"""Independent branches side by side. A CPU stands in for the GPU by letting each CUDA stream race ahead in turn."""

from functools import cache
from itertools import permutations
from unittest import mock

import pytest
import torch
from engines import accelerate, assert_agrees, moved, no_warnings, poison, seeded
from harness import CUDA, HOPPER, REFERENCE, TRITON, slow
from hypothesis import given
from hypothesis import strategies as st
from runtime.networks import C, Layer, networks
from zoo import ZOO

from snakefuse.backends import torch_device
from snakefuse.ir.length import Size
from snakefuse.passes import memory, overlap

pytestmark = no_warnings
BRANCHED = ["hifigan", "bigvgan", "kokoro"]
STREAMS = set(range(overlap.STREAMS))
PRIORITIES = list(permutations(STREAMS))


def short_up_to(size, device=torch_device.HostDevice):
    return mock.patch.object(device, "overlap_bytes", size)


def racing(priority):
    """Launches in an order that only the streams and their waits bound."""

    def launch(segment):
        waiting = list(segment.queue)
        while waiting:
            shared = next((place for place, each in enumerate(waiting) if not each.overlaps), len(waiting))
            heads = {each.assignment.stream: each for each in reversed(waiting[:shared])}
            unfinished = {each.assignment.kernel for each in waiting[:shared]}
            free = (heads[stream] for stream in priority if stream in heads)
            ready = (each for each in free if unfinished.isdisjoint(each.assignment.waits_for))
            chosen = next(ready) if shared else waiting[0]
            waiting.remove(chosen)
            chosen.launch()

    return mock.patch.object(torch_device._Segment, "launch", launch)


def streams_of(fast, frames):
    stages = fast._captured.runner.workspace.binding(Size(1, frames)).assignments
    return {each.stream for stage in stages for each in stage}


def build(on, name):
    entry = ZOO[name]
    model = entry.build()
    return model, accelerate(on, model, entry.inputs(1, 20), time_dim=entry.time_dim)


@cache
def on_reference(name, most_bytes):
    with short_up_to(most_bytes):
        return build(REFERENCE, name)


@pytest.mark.parametrize(
    ("name", "most_bytes"),
    [("hifigan", 2**20), ("hifigan", 2**16), pytest.param("bigvgan", 2**30, marks=slow), ("kokoro", 2**16)],
)
def test_any_stream_may_race_ahead(name, most_bytes):
    model, fast = on_reference(name, most_bytes)
    with short_up_to(most_bytes):
        assert streams_of(fast, 20) >= STREAMS
        for priority in PRIORITIES[::2]:  # each stream leads once
            with racing(priority):
                assert_agrees(fast, model, *ZOO[name].inputs(1, 20))


def test_the_race_finds_memory_that_is_planned_for_one_stream():
    lifetimes = memory.lifetimes

    def for_one_stream(storage, assignments, may_overwrite):
        return lifetimes(storage, [overlap.one_by_one(range(len(each))) for each in assignments], may_overwrite)

    with short_up_to(2**30), mock.patch.object(memory, "lifetimes", for_one_stream):
        (_, fast), (x,) = build(REFERENCE, "hifigan"), ZOO["hifigan"].inputs(1, 20)
        in_order = fast(x)
        with racing((2, 1, 0)):
            assert not torch.allclose(fast(x), in_order, atol=1e-2)


@given(st.lists(networks(), min_size=2, max_size=4), st.sampled_from(PRIORITIES))
def test_random_branches(branches, priority):
    model = Layer(lambda x, *parts: tuple(part(x) for part in parts), *branches).eval()
    x = torch.randn(1, C, 150)
    with short_up_to(2**30):
        fast = accelerate(REFERENCE, model, x)
        in_order = fast(x)
        poison(fast)
        with racing(priority):
            assert all(map(torch.equal, fast(x), in_order))


@pytest.mark.parametrize("priority", PRIORITIES[::2])
def test_a_streams_histories_survive_the_race(priority):
    (x,) = ZOO["hifigan"].inputs(1, 60)
    model, fast = on_reference("hifigan", 2**20)
    with short_up_to(2**20), racing(priority):
        stream = fast.stream()
        pieces = [*map(stream.push, x.split(6, -1)), stream.flush()]
    torch.testing.assert_close(torch.cat(pieces, -1), seeded(model, x), rtol=0, atol=1e-5)


def test_a_chain_and_long_steps_run_alone():
    with short_up_to(2**30):
        assert streams_of(build(REFERENCE, "dac")[1], 20) == {None}
    with short_up_to(2**20):
        _, fast = on_reference("hifigan", 2**20)
        assert streams_of(fast, 20) == {0, 1, 2}
        assert streams_of(fast, 20_000) == {None}


@pytest.mark.gpu
@pytest.mark.parametrize("target", [HOPPER, CUDA, TRITON], ids=lambda target: target.backend)
@pytest.mark.parametrize("name", BRANCHED)
def test_a_graphs_branches_give_the_bits_of_one_stream(target, name):
    on = target.or_skip()
    with short_up_to(0, torch_device.CudaDevice):
        _, alone = build(on, name)
        inputs = {frames: moved(on, ZOO[name].inputs(1, frames, seed=frames)) for frames in (20, 19, 300)}
        expected = {frames: seeded(alone, *args) for frames, args in inputs.items()}
    _, fast = build(on, name)
    for frames, args in inputs.items():
        assert streams_of(fast, frames) >= STREAMS
        for _ in range(30):
            poison(fast)
            assert torch.equal(seeded(fast, *args), expected[frames])
    assert all(each.recording.is_warm for each in fast._captured.runner.workspace._replays.values())
