"""How an SM's registers are divided, and what a consumer does with those that its accumulators leave."""

from typing import NamedTuple

from snakefuse.backends.hopper.tiles import PARTS, Part
from snakefuse.backends.hopper.variant import Variant


class RegisterSplit(NamedTuple):
    """How setmaxnreg divides an SM's registers: to each thread of up to so many consumers, and of the producers."""

    warpgroups: int
    consumer: int
    producer: int


_TMA_SPLITS = (RegisterSplit(3, 160, 32), RegisterSplit(2, 232, 40))
_GATHER_SPLITS = (RegisterSplit(2, 152, 104),)
_NARROWEST_SLAB = 32


def register_split(variant: Variant, part: Part) -> RegisterSplit | None:
    """None if the part would spill. The smallest is never refused, as it leaves a huge epilogue the most room."""
    splits = _GATHER_SPLITS if variant.gather else _TMA_SPLITS
    needed = _needed(variant, part, _fewest_ahead(variant, part), _NARROWEST_SLAB)
    return next((each for each in splits if needed <= each.consumer), splits[-1] if part == PARTS[0] else None)


def octets_ahead(variant: Variant, part: Part) -> int:
    """How many octets of the epilogue's operands a thread loads before the main loop: as many as it can hold.

    Each load after that stalls it, since a wait for one load is also a wait for later ones.
    """
    fewest = _fewest_ahead(variant, part)
    counts = range(part.octets, fewest, -1) if variant.epilogue.is_unrolled else ()
    return next((each for each in counts if _fits(variant, part, each, _NARROWEST_SLAB)), fewest)


def slab_columns(variant: Variant, part: Part) -> int:
    """How many columns a unit's second product gives at a time: as many as a thread can hold."""
    widths = (each for each in range(part.columns, 0, -_NARROWEST_SLAB) if part.columns % each == 0)
    return next((each for each in widths if _fits(variant, part, part.octets, each)), _NARROWEST_SLAB)


def _fewest_ahead(variant: Variant, part: Part) -> int:
    return part.octets if variant.is_unit else min(part.octets, variant.epilogue.rows_in_flight)


def _fits(variant: Variant, part: Part, ahead: int, slab: int) -> bool:
    split = register_split(variant, part)
    return split is not None and _needed(variant, part, ahead, slab) <= split.consumer


def _needed(variant: Variant, part: Part, ahead: int, slab: int) -> int:
    operands = ahead * variant.epilogue.operand_registers
    if not variant.is_unit:  # with a dozen octets loaded ahead, ptxas takes one more
        return operands + part.registers + variant.epilogue_registers + ahead // 12
    second_product = 4 * part.octets + Part(slab, part.blocks).registers
    return operands + max(part.registers + variant.prologue.registers, second_product + variant.epilogue_registers)
