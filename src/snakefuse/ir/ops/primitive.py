"""One primitive of a pointwise program, such as `add` or `sin`. Fusion gathers these into programs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.expr.evaluate import evaluate
from snakefuse.expr.program import ARITY, VERSION, parse
from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.types import Type, broadcast, require


@dataclass(frozen=True)
class Primitive(Operator):
    name: str  # a key of ARITY

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(ARITY.get(self.name) == len(inputs), f"no primitive {self.name!r} takes {len(inputs)} arguments")
        return [broadcast(inputs, torch.float32)]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        loads = [f"load {slot}" for slot in range(len(operands))]
        call = " ".join([self.name, *map(str, range(1 + len(operands)))])
        program = parse(";".join([VERSION, "input", *loads, call, f"store {1 + len(operands)} same"]))
        return evaluate(program, torch.broadcast_tensors(x, *operands)[0], operands, torch.float32)

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()] * len(inputs)
