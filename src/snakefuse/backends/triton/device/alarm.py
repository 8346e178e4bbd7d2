"""Sets a bit of a flag if a value is not as it should be. Any grid covers any count."""

import triton
import triton.language as tl


@triton.jit
def unless_finite(values: tl.tensor, flag: tl.tensor, count: tl.tensor, bit: tl.tensor, BLOCK: tl.constexpr) -> None:
    is_wrong = tl.zeros([BLOCK], tl.int1)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_wrong |= ~(tl.abs(tl.load(values + at, at < count, 0).to(tl.float32)) < float("inf"))
    _raise_if(is_wrong, flag, bit)


@triton.jit
def unless_equal(
    memory: tl.tensor,
    places: tl.tensor,
    expected: tl.tensor,
    flag: tl.tensor,
    count: tl.tensor,
    bit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    is_wrong = tl.zeros([BLOCK], tl.int1)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        found = tl.load(memory + tl.load(places + at, at < count, 0), at < count, 0)
        is_wrong |= found != tl.load(expected + at, at < count, 0)
    _raise_if(is_wrong, flag, bit)


@triton.jit
def _raise_if(is_wrong: tl.tensor, flag: tl.tensor, bit: tl.tensor) -> None:
    if tl.max(is_wrong.to(tl.int32)) > 0:
        tl.atomic_or(flag, bit)
