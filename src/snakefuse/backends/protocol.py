"""What a back end is asked, and what it answers. The memory and the queue that it runs on are in device.py."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from snakefuse.ir.problem import Problem
from snakefuse.passes.claims import Claimer

if TYPE_CHECKING:
    from snakefuse.backends.device import Device
    from snakefuse.backends.steps import Bookkeeping


class Ragged(NamedTuple):
    """What a ragged problem's call takes beside its inputs. Its tensors are (B, C, T), and T is only a capacity.

    The lengths stay in device memory, so one CUDA graph serves them all. Each is an int32 vector: first the extent,
    then every item's length. A kernel writes zeros from an item's end up to the extent, and need not write past it.
    Those zeros are the next convolution's padding, so the extent lies as far past the longest item as that reads.
    Other operators read nothing past an item's end, and sums leave it out.

    An output of 8 or more channels may lie where an operand does, if the operator calls that pair `overwritable`.
    """

    outputs: Sequence[Tensor]
    lengths: Tensor  # of the outputs
    input_lengths: Tensor


class Kernel(ABC):
    """A problem's compiled code, bound to all but the addresses. It may be called from several threads."""

    # Kernels of equal format share a packed weight. None: the kernel reads the weights as they are.
    weight_format: Hashable | None = None

    @abstractmethod
    def run(self, x: Tensor, operands: Sequence[Any], ragged: Ragged | None = None) -> list[Tensor]:
        """Launch on the current stream, and return tensors laid out as the problem's outputs: fresh, or `ragged`'s.

        `operands` are the weights, or in their place what `pack` made of them, and then the problem's operands.
        Of each only the address counts: its shape and strides are the problem's.
        """

    def pack(self, weights: Sequence[Tensor]) -> Any:
        """The weights in `weight_format`: a tensor, or an object of the back end's own, which may refer to them."""
        raise TypeError(f"{type(self).__name__} reads its weights as they are")

    def reversed(self) -> "Kernel | None":
        """A twin that works from the last row to the first, where what the kernel before it wrote is still in cache."""
        return None

    @property
    def tiling(self) -> str:
        """How it divides its work, for SNAKEFUSE_DEBUG."""
        return "no tile"


class Alarms(Protocol):
    """Kernels that check values in one launch. Each sets `bit` in `flag`, an int32 that may be pinned memory."""

    def alarm_unless_finite(self, values: Tensor, flag: Tensor, bit: int) -> None:
        """`values` are dense, in any order of axes."""

    def alarm_unless_equal(self, memory: Tensor, places: Tensor, expected: Tensor, flag: Tensor, bit: int) -> None:
        """Unless `memory[places]` is `expected`."""

    def alarm_unless_within(self, codes: Tensor, least: Tensor, most: Tensor, flag: Tensor, bit: int) -> bool:
        """The bounds are inclusive, of the codes' dtype, and broadcast. False if it has no kernel for these."""


class Backend(ABC):
    """A question that it can say no to is answered with a reason for the user, or None if nothing stands in the way."""

    name: str
    precisions: Sequence[str] = ("fp16", "bf16", "tf32", "fp32")  # of the models that it can be forced on
    # It lacks some operators, so forcing it on a model or a backward pass only makes it the first choice.
    needs_helpers = False
    # Each finds subgraphs that it can run as one kernel, in the graph that the last left. It may still decline them.
    claims: Sequence[Claimer] = ()

    @abstractmethod
    def rejects_device(self, device: torch.device) -> str | None: ...

    @abstractmethod
    def toolchain_fault(self) -> str | None: ...

    @abstractmethod
    def declines(self, problem: Problem) -> str | None:
        """It must decline an operator that it does not know."""

    @abstractmethod
    def bind(self, problem: Problem) -> Kernel: ...

    @abstractmethod
    def open(self, device: torch.device) -> "Device":
        """Memory and a queue for one model, whose inputs and outputs are tensors on this device of torch's."""

    def check_can_run(self, device: torch.device, precision: str) -> None:
        """A whole model that it is forced on."""
        reason = self.rejects_device(device) or self.toolchain_fault()
        if precision not in self.precisions:
            reason = reason or f"it takes {' and '.join(self.precisions)}, got {precision}"
        if reason:
            raise RuntimeError(f"the {self.name} back end cannot run this model: {reason}")

    def is_default_on(self, device: torch.device) -> bool:
        """Whether it may be picked for this device without being named."""
        return self.rejects_device(device) is None

    def is_worthwhile(self, problem: Problem) -> bool:
        """Whether to pick it for this problem when it is not named."""
        return True

    def compile_ahead(self, problems: Sequence[Problem]) -> None:  # noqa: B027 - not every back end can
        """Start to compile these side by side, which will soon be bound, and return at once."""

    @property
    def alarms(self) -> Alarms | None:
        """None if torch is to do the checks."""
        return None

    def bookkeeping(self, device: torch.device) -> "Bookkeeping | None":
        """None if torch is to keep the books of a stream's step."""
        return None
