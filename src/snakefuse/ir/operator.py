"""The questions that passes, back ends and the runtime ask of an operator. Each file in ops/ answers them for one."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from snakefuse.expr.program import Program
from snakefuse.ir.composition import zero_tails
from snakefuse.ir.length import Length
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, UnsupportedError

if TYPE_CHECKING:
    from snakefuse.ir.graph import GraphBuilder, Value
    from snakefuse.ir.step import StepBuilder

OPERATORS: dict[str, type[Operator]] = {}  # by their keyword in a graph's text


class UnstreamableError(RuntimeError):
    """A row of the output may depend on input that is any distance away."""


class Reach(NamedTuple):
    """The rows of one input that an output row depends on. The default is the row of the same number.

    Output row t reads the rows i for which  t * down - past <= i * up <= t * down + future.
    """

    past: int = 0
    future: int = 0
    up: int = 1
    down: int = 1
    start_rows: int = 0  # the input's first rows, which the padding before them copies
    end_rows: int = 0  # the input's last rows, which the padding after them copies


class Operator(ABC):
    """A frozen dataclass of settings, with no tensors. Its first input is called x."""

    name: str  # what `record()`, `report()` and errors call it
    keyword: ClassVar[str]
    weight_count: ClassVar[int] = 0  # the inputs after x that a kernel may pack
    needs_exact_input: ClassVar[bool] = False  # it magnifies small errors, so all that leads to it runs in fp32

    def __init_subclass__(cls) -> None:
        cls.keyword = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        OPERATORS[cls.keyword] = cls

    # Its types

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        """The outputs' types. Raises UnsupportedError if it cannot take these inputs."""
        raise UnsupportedError(f"{self.name} has no type rule, so no graph can hold it")

    def length(self, inputs: Sequence[Type]) -> Length:
        """The rows that it computes, before any sum over them."""
        return self.types(inputs)[0].length

    def describe(self, inputs: Sequence[Type]) -> str:
        """A few words for `report()`."""
        return self.name

    # What it computes

    @abstractmethod
    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        """Its definition in torch, which runs wherever no kernel does. `operands` are all the inputs after x.

        It works in fp32 and rounds each output once. The outputs may have any layout, and may alias the arguments.
        """

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        """The same, where each item of x and of the outputs ends at a row of its own. Past that it comes out zero."""
        return [zero_tails(each, output_ends) for each in self.compose(zero_tails(x, ends), operands)]

    def decompose(self, build: GraphBuilder, inputs: Sequence[Value]) -> Sequence[Value] | None:
        """Its outputs in terms of other operators, if it has such a form. Then it needs no kernel of its own."""
        return None

    # What it costs

    def cost(self, problem: Problem) -> int:
        """Its arithmetic operations, roughly."""
        return math.prod(problem.shape)

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        """Whether our kernel gains enough to be worth the way out of torch and back."""
        return False

    # How it streams

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        """One for each input. A stream keeps as many past rows as these say, and waits for as many future ones."""
        raise UnstreamableError("it does not say how far into the past and the future it reads")

    def unpadded(self, inputs: Sequence[Type], skipped: int) -> Operator | None:
        """Its form in the middle of a stream, where x holds just the rows that it reads. If it upsamples, the reach of
        its first output row starts `skipped` upsampled rows into x.

        None, if it always pads x: then it is run on more rows, and those that the padding spoils are dropped.
        """
        return self if all(each == Reach() for each in self.reach(inputs)) else None

    def reach_in_step(self, inputs: Sequence[Type], has_rings: bool) -> Sequence[Reach]:
        """What `add_to_step` is given of each input, if that is not just its reach."""
        return self.reach(inputs)

    def add_to_step(self, step: StepBuilder, inputs: Sequence[Value]) -> Sequence[Value] | None:
        """Its outputs' new rows, if it has state of its own, or pads otherwise than with zeros."""
        return None

    @property
    def state_rows(self) -> int:
        """The first rows of its output, which a stream carries over from the last rows of the step before."""
        return 0

    # How it lies in memory

    def storing(self, dtype: torch.dtype) -> tuple[Operator, torch.dtype]:
        """Its form whose output has this dtype, and the dtype in which that reads x."""
        return self, dtype

    def zeros_read(self, inputs: Sequence[Type]) -> int:
        """How many rows past the end of x its kernel reads, and counts on being zero."""
        return 0

    def overwritable(self) -> Iterable[tuple[int, int]]:
        """The pairs of an input and an output, by their numbers, that may share their memory."""
        return ()

    def fit(self, problem: Problem) -> Problem:
        """A node's problem at one size, in the form that a call of the operator would have."""
        return problem


class Resizing(Operator):
    """An operator whose padding on the right may differ with the input's length, as when a model pads to a multiple."""

    extra_rows: Length  # of the output, past those that its fixed padding gives

    def ending_at(self: Any, inputs: Sequence[Type], length: Length) -> Any:
        """With as much padding or cropping on the right as makes its output this long."""
        return replace(self, extra_rows=self.extra_rows + length - self.length(inputs))


class Programmed(Operator):
    """An operator that applies a pointwise program, which reads a run of its inputs as operands."""

    takes_epilogue: ClassVar[bool] = False  # pointwise work on its result may become its program
    is_exact = False  # with an epilogue, it works in fp32 at any precision

    if TYPE_CHECKING:

        @property
        def program(self) -> Program: ...

    @property
    def first_operand(self) -> int:
        return 1

    @property
    def operand_inputs(self) -> slice:
        return slice(self.first_operand, self.first_operand + self.program.operand_count)

    def with_program(self: Self, program: Program) -> Self:
        return replace(self, program=program)  # type: ignore[type-var]

    def cost(self, problem: Problem) -> int:
        nodes = (index for index, node in enumerate(self.program.nodes) if node.args)
        return math.prod(problem.shape) * self.program.instructions(nodes)


class View(Operator):
    """A part of its input, which it reads in place. It launches nothing."""

    @property
    @abstractmethod
    def corner(self) -> tuple[int, int]:
        """The input's channel and row at which it starts."""


class Assembly(Operator):
    """Its inputs are written straight into its output, each by the kernel that makes it. It launches nothing."""

    @abstractmethod
    def corners(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        """The output's channel and row at which each input starts."""


class Source(Operator):
    """A value that comes from outside the graph. It has no inputs."""

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        raise TypeError(f"a graph is given its {self.name}, and does not compute it")

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return ()
