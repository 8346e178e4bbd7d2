"""A plan's kernels and buffers for one batch size and one capacity. It serves every length up to that."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from snakefuse import backends
from snakefuse.backends.protocol import AudioProblem, Backend, CompilesAhead, Problem, Reversible, TensorInfo
from snakefuse.forks import cached_property
from snakefuse.frontends.torch.arguments import Size
from snakefuse.frontends.torch.steps import Buffer, Step, Window
from snakefuse.ops.context import Launch, with_helpers
from snakefuse.runtime import memory
from snakefuse.runtime.lanes import LANES, Turn, in_lanes
from snakefuse.runtime.plan import Plan, Stage
from snakefuse.runtime.problems import Problems
from snakefuse.runtime.units import with_units

# By device type, the largest buffer of a step in a lane. A longer step gains too little for the memory.
_SHORT_STEP_BYTES = {"cuda": 12 * 2**20}


class Bound(NamedTuple):
    step: Step
    problem: Problem | AudioProblem
    kernel: Any  # a Kernel or an AudioKernel, as the problem is
    weight: Any  # packed for it
    launch: Launch


class Schedule(NamedTuple):
    turns: list[list[Turn]]  # by stage
    lives: memory.Lives


class Binder:
    """Makes a plan's bindings. They share their packed weights, also with those of a plan that it is derived from."""

    def __init__(self, plan: Plan, backend: str | None, parent: "Binder | None" = None) -> None:
        self._backend, example = with_helpers(backend), Problems(plan, plan.arguments.size)
        self.plan = with_units(plan, lambda unit: self._unit_backend(example.of(unit)) is not None)
        self.buffers = list(dict.fromkeys(window.buffer for stage in self.plan.stages for window in stage.windows))
        self._schedules: dict[tuple[tuple[bool, ...], ...], Schedule] = {}
        self._packed: dict[tuple[int, Hashable], Any] = parent._packed if parent else {}

    def backend_for(self, problem: Problem | AudioProblem) -> Backend:
        if not (isinstance(problem, Problem) and problem.is_unit):
            return backends.choose(problem, self._backend)
        if backend := self._unit_backend(problem):
            return backend
        raise ValueError(f"the input is too long: a residual unit cannot take {problem.x.shape[2]} samples at once")

    def schedule(self, sizes: dict[Buffer, int]) -> Schedule:
        """For buffers of so many bytes."""
        stages, most = self.plan.stages, _SHORT_STEP_BYTES.get(self.plan.arguments.device.type, 0)
        are_short = tuple(
            tuple(max(sizes[each.buffer] for each in step.windows) <= most for step in stage.steps) for stage in stages
        )
        if are_short not in self._schedules:
            turns = [in_lanes(stage.steps, each) for stage, each in zip(stages, are_short, strict=True)]
            self._schedules[are_short] = Schedule(turns, memory.lifetimes(stages, turns))
        return self._schedules[are_short]

    def packed(self, step: Step, kernel: Any) -> Any:
        if step.weight is None or kernel.weight_format is None:
            return step.weight
        key = id(step.weight), kernel.weight_format
        if key not in self._packed:
            is_unit = step.second_weight is not None
            self._packed[key] = kernel.pack((step.weight, step.second_weight) if is_unit else step.weight)
        return self._packed[key]

    def _unit_backend(self, problem: Problem | AudioProblem) -> Backend | None:
        assert isinstance(problem, Problem)
        return backends.choose_for_unit(problem, self._backend)


class Binding:
    def __init__(self, binder: Binder, size: Size) -> None:
        self._binder, self.plan, self.size = binder, binder.plan, size
        self._shapes = Problems(self.plan, size)
        self.rows, self.infos = self._shapes.rows, {each: self._shapes.layout(each) for each in binder.buffers}
        sizes = {buffer: memory.bytes_of(info) for buffer, info in self.infos.items()}
        self.turns, lives = binder.schedule(sizes)
        self._offsets, self.bytes = memory.place(sizes, lives)
        self._places: dict[Window, tuple[TensorInfo, int]] = {}
        self._problems = [[self._shapes.of(step) for step in stage.steps] for stage in self.plan.stages]
        self._backends = {problem: binder.backend_for(problem) for stage in self._problems for problem in stage}

    def compile_ahead(self) -> None:
        for backend in set(self._backends.values()):
            if isinstance(backend, CompilesAhead):
                backend.compile_ahead([each for each, chosen in self._backends.items() if chosen is backend])

    @cached_property
    def stages(self) -> list[list[Bound]]:
        kernels = {
            problem: backend.bind(problem) if isinstance(problem, Problem) else backend.bind_audio(problem)
            for problem, backend in self._backends.items()
        }
        reversed_kernels = {
            problem: each.reversed() for problem, each in kernels.items() if isinstance(each, Reversible)
        }

        def bound(stage: Stage, problems: Sequence[Problem | AudioProblem], turns: list[Turn]) -> Iterator[Bound]:
            was_reversed = [False] * LANES
            for step, problem, turn in zip(stage.steps, problems, sorted(turns), strict=True):
                lane = turn.lane or 0
                is_reversed = was_reversed[lane] = not was_reversed[lane] and problem in reversed_kernels
                kernel = (reversed_kernels if is_reversed else kernels)[problem]
                launch = Launch(problem.operation.name, self._backends[problem].name)
                yield Bound(step, problem, kernel, self._binder.packed(step, kernel), launch)

        return [[*bound(*each)] for each in zip(self.plan.stages, self._problems, self.turns, strict=True)]

    def locate(self, window: Window) -> tuple[TensorInfo, int]:
        """With its offset in the arena, in elements."""
        if (place := self._places.get(window)) is None:
            info, offset = self._shapes.locate(window)
            place = self._places[window] = info, self._offsets[window.buffer] // info.dtype.itemsize + offset
        return place
