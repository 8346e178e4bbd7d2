"""Which of kernels/conv.cu's forms a layer needs. With a tile, this is all that is compiled in: no length is."""

from functools import lru_cache
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import HALVES, Contraction
from snakefuse.backends.cuda.gpu import Chip
from snakefuse.backends.cuda.programs import Access, FusedProgram, Reader, full_access, fuse, fuse_epilogue
from snakefuse.backends.cuda.runs import MAX_RUNS
from snakefuse.backends.cuda.source import Source, constants, conv_programs, counts, source_of
from snakefuse.backends.cuda.tiles import Part, Tile

_REGISTER_LIMITS = (128, 168, 256)  # of a thread, with which 16 warps fit on a processor, 12 or 8
_SPARE = 8  # registers that loading ahead leaves, since the estimate is rough
_FEWEST_AHEAD = 2


class Variant(NamedTuple):
    x: Access
    gathers_input: bool  # with ordinary loads, and not as bytes
    is_blackwell: bool  # where an epilogue with operands takes more registers
    has_async_copies: bool
    uses_tensor_cores: bool
    padding_mode: str
    prologue: FusedProgram
    epilogue: FusedProgram
    sums_over_rows: bool
    is_ragged: bool
    is_unit: bool  # the prologue runs between two products

    def registers(self, part: Part) -> int | None:
        """A thread's limit, or None if the part would spill. The smallest is never refused."""
        if not self.uses_tensor_cores and part.columns > 32:
            return None
        needed = self._needed(part, min(_FEWEST_AHEAD, self.epilogue.rows_in_flight))
        return next(
            (each for each in _REGISTER_LIMITS if needed <= each), _REGISTER_LIMITS[-1] if part.octets == 2 else None
        )

    def octets_ahead(self, part: Part) -> int:
        """How many octets of the epilogue's operands a thread loads ahead of their use: as many as it can hold."""
        fewest, limit = min(_FEWEST_AHEAD, self.epilogue.rows_in_flight), self.registers(part) or 0
        options = range(part.octets, fewest, -1) if self.epilogue.is_unrolled else ()
        return next((each for each in options if self._needed(part, each) + _SPARE <= limit), fewest)

    def _needed(self, part: Part, ahead: int) -> int:
        """Estimated from ptxas's reports."""
        main_loop = 44 + (9 * part.blocks + part.columns // 2 if self.uses_tensor_cores else 20 * part.blocks)
        main_loop += 0 if self.has_async_copies else 16
        main_loop += 20 if self.is_blackwell and self.epilogue.operand_registers else 0
        if self.gathers_input:
            main_loop += self.x.registers + self.prologue.operand_registers + self.prologue.registers - 16
        strided = sum(each.reader is Reader.STRIDED for each in self.epilogue.operands)
        operands = ahead * (self.epilogue.operand_registers + 8 * strided)  # each of whose elements has an address
        others = [self.epilogue.registers + 16 + operands, self.is_unit * (self.prologue.registers + 24)]
        return part.accumulators + max(main_loop + operands * part.is_small, *others)


def variant_of(work: Contraction, allows_tf32: bool, chip: Chip) -> Variant:
    split, x = work.prologue.operand_count, work.x
    # Only cp.async can cut a vector short.
    has_whole_vectors = work.channels % 8 == 0 or (work.spec.groups == 1 and chip.has_async_copies)
    is_copied = x.has_aligned_rows and has_whole_vectors and (work.prologue.is_identity or work.is_unit)
    # In a model in 16 bits, TF32 is as fine as a result that is rounded to those.
    allows_tf32 |= work.is_ragged and all(view and view.dtype in HALVES for view in work.outputs)
    return Variant(
        x=Access(Reader.ALIGNED, x.dtype) if is_copied else full_access(x, work.channels),
        gathers_input=not is_copied,
        is_blackwell=chip.architecture >= 100,
        has_async_copies=chip.has_async_copies,
        uses_tensor_cores=chip.multiplies(x.dtype)
        or (x.dtype == torch.float32 and allows_tf32 and chip.has_async_copies),
        padding_mode=work.spec.padding_mode,
        prologue=fuse(work.prologue, work.operands[:split], work.channels, ()),
        epilogue=fuse_epilogue(work),
        sums_over_rows=work.is_convolution and None in work.outputs,
        is_ragged=work.is_ragged,
        is_unit=work.is_unit,
    )


@lru_cache(maxsize=1024)
def conv_source(variant: Variant, tile: Tile) -> Source:
    part = tile.part
    config = constants(
        kColumns=part.columns,
        kBlocks=part.blocks,
        kDown=tile.down,
        kAcross=tile.across,
        kDeep=tile.deep,
        kStages=tile.stages,
        kHoistedColumns=tile.columns,
        kBlocksPerProcessor=2**16 // (32 * tile.warps * (variant.registers(part) or 0)),
        kLoadsOperandsFirst=part.is_small,
        kUsesTensorCores=variant.uses_tensor_cores,
        kGathersInput=variant.gathers_input,
        kSumsOverRows=variant.sums_over_rows,
        kIsRagged=variant.is_ragged,
        kIsUnit=variant.is_unit,
        kMaxRuns=MAX_RUNS,
    )
    prologue, epilogue, ahead = variant.prologue, variant.epilogue, variant.octets_ahead(part)
    programs = conv_programs(variant.x, variant.padding_mode, prologue, epilogue, ahead, variant.sums_over_rows)
    return source_of("conv", [*config, *counts(prologue, epilogue)], programs)
