"""What the operators with no weight share: one form of torch.library op, and the way from a call to its kernel.

Each is `name(Tensor x, Tensor[] operands, settings...) -> Tensor[]`. `torch.export` saves calls to them, so their
schemas can only gain optional arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from snakefuse import backends
from snakefuse.backends.protocol import AudioKernel, AudioProblem, TensorInfo
from snakefuse.backends.reference import ReferenceAudioKernel
from snakefuse.ops import dispatch, gradients
from snakefuse.ops.context import Launch, forced_backend, note_composition, note_launch
from snakefuse.ops.gradients import Gradients
from snakefuse.ops.watchers import are_plain, are_tracked, is_transformed, is_watched
from snakefuse.reference import AudioOperation

Operation = TypeVar("Operation", bound=AudioOperation)

_library = torch.library.Library("snakefuse", "FRAGMENT")


class AudioOp(Generic[Operation]):
    """Defines the op, and is called as it is: `op(x, operands, *settings)`.

    operation  makes the operation from the settings, which `schema` declares
    describe   checks a call's tensors, whose sizes may be symbolic, and says what it returns
    backward   from the settings, the inputs, the outputs' gradients and which inputs need one, a gradient for each
               input. If it is missing or returns None, the composition is run again and differentiated.
    adjoint    instead, for an op that is linear in x and has no operands: x's gradient. Nothing is saved.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        operation: Callable[..., Operation],
        describe: Callable[[Operation, Tensor, Sequence[Tensor]], tuple[TensorInfo, ...]],
        *,
        backward: Callable[[Sequence[Any], Sequence[Tensor], Gradients, Sequence[bool]], Gradients | None]
        | None = None,
        adjoint: Callable[[Operation, Tensor], Tensor] | None = None,
    ) -> None:
        self._operation, self._describe, self._backward, self._adjoint = operation, describe, backward, adjoint
        _library.define(
            f"{name}(Tensor x, Tensor[] operands, {schema}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,)
        )
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"snakefuse::{name}", self._fake, lib=_library)
        torch.library.register_autograd(
            f"snakefuse::{name}", self._gradients, setup_context=self._save_inputs, lib=_library
        )
        self._op: Callable[..., list[Tensor]] = getattr(torch.ops.snakefuse, name).default

    def __call__(self, x: Tensor, operands: list[Tensor], *settings: Any) -> list[Tensor]:
        """As route.py explains, a call goes through the op only if something might look at it."""
        if torch.compiler.is_compiling():
            return self._op(x, operands, *settings)
        inputs = x, *operands
        if not is_watched() and are_plain(inputs):
            if not are_tracked(inputs):
                return self._run(x, operands, *settings)
            run = partial(self._run, x, operands, *settings)
            return gradients.track(run, self._differentiate, inputs, settings, saves_inputs=not self._adjoint)
        if not is_transformed():
            return self._op(x, operands, *settings)
        operation = self._operation(*settings)
        self._describe(operation, x, operands)
        note_composition(operation.name, "torch.func and forward-mode gradients need the torch composition")
        return [output.clone() for output in operation.compose(x, operands)]

    def _run(self, x: Tensor, operands: Sequence[Tensor], *settings: Any) -> list[Tensor]:
        key = (self, settings, forced_backend.get(), *map(dispatch.traits, (x, *operands)))
        bound = dispatch.bound_kernels.get(key)
        if bound is None:
            bound = self._bind(self._operation(*settings), x, operands)
            dispatch.remember(key, bound)
        kernel, launch = bound
        outputs: list[Tensor] = kernel.run(x, operands)
        if launch:
            note_launch(launch)
        return outputs

    def _bind(self, operation: Operation, x: Tensor, operands: Sequence[Tensor]) -> tuple[AudioKernel, Launch | None]:
        outputs = self._describe(operation, x, operands)
        problem = AudioProblem(operation, x.device, dispatch.info(x), tuple(map(dispatch.info, operands)), outputs)
        if x.numel() == 0 or all(0 in output.shape for output in outputs):
            return ReferenceAudioKernel(problem), None
        backend = backends.choose(problem, forced_backend.get())
        return backend.bind_audio(problem), Launch(operation.name, backend.name)

    def _fake(self, x: Tensor, operands: Sequence[Tensor], *settings: Any) -> list[Tensor]:
        return [info.allocate(x.device) for info in self._describe(self._operation(*settings), x, operands)]

    def _save_inputs(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        x, operands, *settings = inputs
        gradients.save(ctx, () if self._adjoint else (x, *operands), settings)

    def _gradients(self, ctx: Any, seeds: Gradients) -> tuple[Any, ...]:
        found = self._differentiate(ctx, seeds, [ctx.needs_input_grad[0], *ctx.needs_input_grad[1]])
        return (found[0], list(found[1:]), *[None] * len(ctx.settings))

    def _differentiate(self, ctx: Any, seeds: Gradients, needed: Sequence[bool]) -> Gradients:
        operation = self._operation(*ctx.settings)
        if self._adjoint:
            return [None if seed is None else self._adjoint(operation, seed) for seed in seeds]
        return gradients.backward(
            ctx,
            operation.name,
            seeds,
            needed,
            fused=self._backward or (lambda *_: None),
            composition=lambda x, *operands: operation.compose(x, operands),
        )
