"""What a norm over time needs of its input. Only an accelerated model runs it, so it is always ragged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from snakefuse.expr.evaluate import evaluate
from snakefuse.expr.program import VERSION, parse

# As two passes. The second one's operands are the first one's sum and the length.
TOTAL = parse(f"{VERSION};input;sum 0")
SCATTER = parse(f"{VERSION};input;load 0;load 1;div 1 2;sub 0 3;mul 4 4;sum 5")


@dataclass(frozen=True)
class Moments:
    """x's sum over time, and that of its squared deviations from its mean. Both are (B, C, 1), dense and fp32.

    Its one operand is each item's length.
    """

    name: ClassVar[str] = "moments"

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        total = evaluate(TOTAL, x, (), x.dtype)[0][..., None]
        return [total, evaluate(SCATTER, x, (total, *operands), x.dtype)[0][..., None]]
