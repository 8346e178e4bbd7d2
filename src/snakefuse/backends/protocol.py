"""What a back end is asked, and what it answers. A problem is metadata only, so it can be planned with no device."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from snakefuse.reference import AudioOperation
from snakefuse.reference.contraction import Operation


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_aligned: bool = True  # starts on a 16-byte boundary

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        """0 along an axis that is missing or has one entry."""
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (rank - len(strides)) + strides

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Problem(NamedTuple):
    """One checked call. A convolution's `x` is (B, C, T); a product's tensors have two or three axes."""

    operation: Operation
    device: torch.device
    x: TensorInfo
    weight: TensorInfo
    bias: TensorInfo | None
    operands: tuple[TensorInfo, ...]
    shape: tuple[int, ...]  # of the result that the epilogue is applied to
    outputs: tuple[TensorInfo, ...]
    weight_is_snapshot: bool
    allows_tf32: bool
    is_ragged: bool = False  # see Ragged
    is_unit: bool = False  # see FusesUnits


class Ragged(NamedTuple):
    """What a ragged problem's call takes beside its inputs. Its tensors are (B, C, T), and T is only a capacity.

    The lengths stay in device memory, so one CUDA graph serves them all. Each is an int32 vector: first the extent,
    then every item's length. A kernel writes zeros from an item's end up to the extent, and need not write past it.
    Those zeros are the next convolution's padding, so the extent lies as far past the longest item as that reads.
    Other operators read nothing past an item's end, and sums leave it out.

    A convolution's output of 8 or more channels may lie where an operand does that it is computed from.
    """

    outputs: Sequence[Tensor]
    lengths: Tensor  # of the outputs
    input_lengths: Tensor


class Kernel(Protocol):
    """A problem's compiled code, bound to all but the addresses. It may be called from several threads."""

    # Kernels of equal format share a packed weight. None: the kernel reads the weight as it is.
    weight_format: Hashable | None

    def pack(self, weight: Any) -> Any:
        """The weight in `weight_format`: a tensor, or an object of the back end's own, which may refer to `weight`."""

    def run(
        self, x: Tensor, weight: Any, bias: Tensor | None, operands: Sequence[Tensor], ragged: Ragged | None = None
    ) -> list[Tensor]:
        """Launch on the current stream, and return tensors laid out as the problem's outputs: fresh, or `ragged`'s.

        Of an operand only the address counts: its shape and strides are the problem's.
        """


@runtime_checkable
class Reversible(Protocol):
    """A kernel that can work from the last row to the first. What the kernel before it wrote last is still in cache."""

    def reversed(self) -> Kernel:
        """With the same results and the same weight format."""


class AudioProblem(NamedTuple):
    """One checked call of an operator that has no weight."""

    operation: AudioOperation
    device: torch.device
    x: TensorInfo
    operands: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    is_ragged: bool = False  # only Pointwise, Pad and Antialias can be, and Moments always is
    allows_partial_sums: bool = False  # a sum may come with one more, last axis, which the caller sums over


class AudioKernel(Protocol):
    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        """As `Kernel.run`."""


class Backend(Protocol):
    """Each question is answered with a reason for the user, or None if nothing stands in the way."""

    name: str

    def rejects_device(self, device: torch.device) -> str | None: ...

    def toolchain_fault(self) -> str | None: ...

    def declines(self, problem: Problem | AudioProblem) -> str | None: ...

    def is_default_on(self, device: torch.device) -> bool:
        """Whether it may be picked for this device without being named."""

    def bind(self, problem: Problem) -> Kernel: ...

    def bind_audio(self, problem: AudioProblem) -> AudioKernel: ...


@runtime_checkable
class CompilesAhead(Protocol):
    """A back end that can compile many kernels side by side."""

    def compile_ahead(self, problems: Sequence[Problem | AudioProblem]) -> None:
        """Start on these, which will soon be bound, and return at once."""


@runtime_checkable
class FusesUnits(Protocol):
    """A back end that can run a residual unit as one kernel, and is the only kind to be given such a problem.

    A unit is the problem's convolution, then its prologue, then a second convolution of one tap that keeps the width,
    then its bias and its epilogue. The kernel's `pack` takes the two weights as a pair.
    """

    def takes_unit(self, problem: Problem) -> bool:
        """Whether one kernel beats two. The answer holds at every length and batch size."""


@runtime_checkable
class WeighsItsUse(Protocol):
    """A back end that is not always faster than those after it."""

    def is_worthwhile(self, problem: Problem | AudioProblem) -> bool:
        """Whether to pick it for this problem when it is not named."""


@runtime_checkable
class RaisesAlarms(Protocol):
    """A back end that can check values in one launch. It sets `bit` in `flag`, an int32 that may be pinned memory."""

    def alarm_unless_finite(self, values: Tensor, flag: Tensor, bit: int) -> None:
        """`values` are dense, in any order of axes."""

    def alarm_unless_equal(self, memory: Tensor, places: Tensor, expected: Tensor, flag: Tensor, bit: int) -> None:
        """Unless `memory[places]` is `expected`."""
