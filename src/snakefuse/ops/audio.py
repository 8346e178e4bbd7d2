"""What the operators with no weight share: one form of torch.library op, and the way from a call to its kernel.

Each is `name(Tensor x, Tensor[] operands, settings...) -> Tensor[]`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from snakefuse.ir.operator import Operator
from snakefuse.ir.problem import Problem, TensorInfo
from snakefuse.ops import dispatch, gradients
from snakefuse.ops.context import forced_backend, note_composition
from snakefuse.ops.gradients import Backward, Composition, Gradients, Mask, Planner
from snakefuse.ops.schemas import define
from snakefuse.ops.shapes import Shape
from snakefuse.ops.watchers import are_plain, are_tracked, is_watched, why_composed

Operation = TypeVar("Operation", bound=Operator)


def reshaped(operands: Sequence[Tensor], shapes: Sequence[Shape] | None) -> list[Tensor]:
    """With the axes of one entry that they lack."""
    pairs = zip(operands, shapes or [each.shape for each in operands], strict=True)
    return [each if each.dim() == len(shape) else each.view(shape) for each, shape in pairs]


class AudioOp(Generic[Operation]):
    """Defines the op, and is called as it is: `op(x, operands, *settings)`.

    operation  makes the operation from the settings, which `schema` declares
    describe   checks a call's tensors, whose sizes may be symbolic, and says what it returns
    backward   plans the backward pass. If it is missing or has no plan, the composition is run again and
               differentiated.
    adjoint    instead, for an op that is linear in x and has no operands: x's gradient. Nothing is saved.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        operation: Callable[..., Operation],
        describe: Callable[[Operation, Tensor, Sequence[Tensor]], tuple[TensorInfo, ...]],
        *,
        backward: Planner | None = None,
        adjoint: Callable[[Operation, Tensor], Tensor] | None = None,
    ) -> None:
        self._operation, self._describe, self._backward, self._adjoint = operation, describe, backward, adjoint
        hooks = self._run, self._fake, self._save_inputs, self._gradients
        self._op: Callable[..., list[Tensor]] = define(name, f"Tensor x, Tensor[] operands, {schema}", *hooks)

    def __call__(
        self,
        x: Tensor,
        operands: list[Tensor],
        *settings: Any,
        prepare: Callable[[], tuple[list[Tensor], tuple[Any, ...]]] | None = None,
    ) -> list[Tensor]:
        """As route.py explains, a call goes through the op only if something might look at it.

        With `prepare`, the op's operands and settings are what that returns, and `settings` is all that it depends on
        besides the tensors. If it only adds axes to the operands, the next call like this one goes without it, and so
        without those views and their nodes in autograd. The backward pass then gets the operands as they came.
        """
        inputs = x, *operands
        if torch.compiler.is_compiling() or is_watched() or not are_plain(inputs):
            return self._through_torch(x, *(prepare() if prepare else (operands, settings)))
        key = (self, settings, forced_backend.get(), *map(dispatch.traits, inputs))
        bound = dispatch.bound_calls.get(key)
        if bound is None:
            prepared, settings = prepare() if prepare else (operands, settings)
            if dispatch.addresses(prepared) != dispatch.addresses(operands):
                return self(x, prepared, *settings)
            bound = self._bind(key, x, prepared, settings, [each.shape for each in prepared] if prepare else None)
        if not are_tracked(inputs):
            return bound.run(x, operands)
        run, differentiate = partial(bound.run, x, operands), partial(self._differentiate, bound.shapes)
        return gradients.track(run, differentiate, inputs, bound.settings, bound.plans, not self._adjoint)

    def _through_torch(self, x: Tensor, operands: list[Tensor], settings: tuple[Any, ...]) -> list[Tensor]:
        if not (reason := why_composed()):
            return self._op(x, operands, *settings)
        operation = self._operation(*settings)
        if not torch._C._is_tracing():  # where sizes are tensors
            self._describe(operation, x, operands)
        note_composition(operation.name, reason)
        return [output.clone() for output in operation.compose(x, operands)]

    def _run(self, x: Tensor, operands: Sequence[Tensor], *settings: Any) -> list[Tensor]:
        key = (self, settings, forced_backend.get(), *map(dispatch.traits, (x, *operands)))
        return (dispatch.bound_calls.get(key) or self._bind(key, x, operands, settings, None)).run(x, operands)

    def _bind(
        self, key: Any, x: Tensor, operands: Sequence[Tensor], settings: tuple[Any, ...], shapes: Sequence[Shape] | None
    ) -> dispatch.BoundCall:
        operation = self._operation(*settings)
        outputs = self._describe(operation, x, operands)
        first, *others = map(TensorInfo.of, (x, *operands))
        problem = Problem(operation, x.device, first, tuple(others), outputs, first.shape)
        # A prepared call never reaches the op, and Pullback takes partial sums in the same pass as the batch.
        return dispatch.bind(key, problem._replace(allows_partial_sums=shapes is not None), settings, shapes)

    def _fake(self, x: Tensor, operands: Sequence[Tensor], *settings: Any) -> list[Tensor]:
        return [info.allocate(x.device) for info in self._describe(self._operation(*settings), x, operands)]

    def _save_inputs(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        x, operands, *settings = inputs
        gradients.save(ctx, () if self._adjoint else (x, *operands), settings, plans={})

    def _gradients(self, ctx: Any, seeds: Gradients) -> tuple[Any, ...]:
        found = self._differentiate(None, ctx, seeds, (ctx.needs_input_grad[0], *ctx.needs_input_grad[1]))
        return (found[0], list(found[1:]), *[None] * len(ctx.settings))

    def _differentiate(self, shapes: Sequence[Shape] | None, ctx: Any, seeds: Gradients, needed: Mask) -> Gradients:
        if self._adjoint:
            operation = self._operation(*ctx.settings)
            return [None if seed is None else self._adjoint(operation, seed) for seed in seeds]
        return gradients.backward(ctx, seeds, needed, partial(self._plan, shapes), partial(self._compose, shapes))

    def _plan(
        self, shapes: Sequence[Shape] | None, settings: Sequence[Any], inputs: Sequence[Tensor], *masks: Mask
    ) -> Backward | None:
        x, *operands = inputs
        return self._backward(settings, [x, *reshaped(operands, shapes)], *masks) if self._backward else None

    def _compose(self, shapes: Sequence[Shape] | None, settings: Sequence[Any]) -> Composition:
        operation = self._operation(*settings)
        return Composition(operation.name, lambda x, *operands: operation.compose(x, reshaped(operands, shapes)))
