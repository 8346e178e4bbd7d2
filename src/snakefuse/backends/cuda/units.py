"""The residual unit, which NVIDIA's back ends claim: a convolution whose result goes only to a second of its width.

With the pair as one kernel, that result is never stored. At a narrow stage that is a third of the traffic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Node
from snakefuse.ir.ops.conv import Conv
from snakefuse.passes.claims import Claim

_ONE_TAP = ConvSpec()
FEWEST_ROWS = 16384  # a tile spans every channel, so with fewer rows most processors would be idle


@dataclass(frozen=True)
class ResidualUnit(Conv):
    """The first convolution, then `prologue`, then the second, its bias and `epilogue`. Both weights follow x."""

    second: ConvSpec = _ONE_TAP  # it keeps the length
    weight_count = 2

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        (wide, narrow, *rest), split = operands, self.prologue.operand_count
        (between,) = Conv(self.name, self.spec, epilogue=self.prologue).compose(x, [wide, *rest[:split]])
        return Conv(self.name, self.second, epilogue=self.epilogue, has_bias=self.has_bias).compose(
            between, [narrow, *rest[split:]]
        )


def claim_unit(second: Node) -> Claim | None:
    if type(narrow := second.op) is not Conv or type(wide := second.inputs[0].op) is not Conv:
        return None
    between, square, *after = second.inputs
    x, weight, *before = between.inputs
    is_unit = (
        len(between.node.types) == 1
        and not wide.spec.transposed
        and narrow.spec._replace(left=0, right=0, dilation=1) == _ONE_TAP
        and square.type.shape[:2] == (between.channels, between.channels)
        and 0 <= narrow.spec.left < (span := narrow.spec.span(square.type.shape[2]))
        and x.type.dtype == between.type.dtype
        and between.type.is_timed
        and second.length == between.length
    )
    if not is_unit:
        return None
    activation = wide.epilogue.after_bias() if wide.has_bias else wide.epilogue
    unit = ResidualUnit(
        wide.name,
        wide.spec,
        activation,
        narrow.epilogue,
        narrow.has_bias,
        extra_rows=wide.extra_rows,
        second=narrow.spec._replace(right=span - 1 - narrow.spec.left),
    )
    return Claim([between.node, second], unit, [x, weight, square, *before, *after], FEWEST_ROWS)
