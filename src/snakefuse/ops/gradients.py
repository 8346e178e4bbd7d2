"""What the ops' backward passes share. A forward pass saves only its inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snakefuse.backends.bound import Launch
from snakefuse.expr.derivative import Derivative, Request, differentiate
from snakefuse.expr.evaluate import working_dtype
from snakefuse.expr.program import parse
from snakefuse.ir.composition import without_autocast
from snakefuse.ops.context import current_context, note_launch, resumed
from snakefuse.ops.shapes import Shape
from snakefuse.ops.watchers import PLAIN_TYPES, is_transformed

Gradients: TypeAlias = Sequence[Tensor | None]
Mask: TypeAlias = tuple[bool, ...]
# From the saved inputs and the outputs' gradients (the seeds), the inputs' gradients. It holds no tensor.
Backward: TypeAlias = Callable[[Sequence[Any], Gradients], Gradients]
# From an op's settings, its inputs' shapes and dtypes, which outputs have a seed and which inputs need a gradient,
# the backward pass through kernels. None if there is none.
Planner: TypeAlias = Callable[[Sequence[Any], Sequence[Any], Mask, Mask], Backward | None]
# What a planner has answered, by its last two arguments. Calls that share a bound kernel share these.
Plans: TypeAlias = dict[tuple[Mask, Mask], Backward | None]


class Composition(NamedTuple):
    name: str  # the operator's
    function: Callable[..., list[Tensor]]  # of the saved inputs


def save(ctx: Any, inputs: Sequence[Tensor | None], settings: Sequence[Any], plans: Plans) -> None:
    ctx.save_for_backward(*inputs)
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.plans, ctx.context = settings, plans, current_context()


class _Tracked(torch.autograd.Function):
    """A kernel's call as a node of autograd, where nothing else watches it.

    The torch.library op does the same, but its handling of tensor lists doubles the Python of a training step.
    """

    @staticmethod
    def forward(ctx: Any, hooks: tuple[Any, ...], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        run, ctx.differentiate, settings, plans, saves_inputs = hooks
        save(ctx, inputs if saves_inputs else (), settings, plans)
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.differentiate(ctx, seeds, ctx.needs_input_grad[1:])


# Function.apply only adds support for torch.func, under which no call comes this way.
_apply = super(torch.autograd.Function, _Tracked).apply


def track(
    run: Callable[[], list[Tensor]],
    differentiate: Callable[[Any, Gradients, Mask], Gradients],
    inputs: Sequence[Tensor | None],
    settings: Sequence[Any],
    plans: Plans,
    saves_inputs: bool = True,
) -> list[Tensor]:
    """`run()`, with gradients for `inputs`. `differentiate` takes the context, the seeds, and which inputs need one."""
    return list(_apply((run, differentiate, settings, plans, saves_inputs), *inputs))


def backward(
    ctx: Any, seeds: Gradients, needed: Mask, plan: Planner, compose: Callable[[Sequence[Any]], Composition]
) -> Gradients:
    """The saved inputs' gradients, from the outputs' (`seeds`).

    They come from kernels, unless `plan` has none for this call or the gradients will be differentiated in turn.
    Then they come from what `compose` makes of the settings.
    """
    given = [seed for seed in seeds if seed is not None]
    if not given:
        return [None] * len(needed)
    is_batched = is_transformed() or any(map(torch._C._functorch.is_legacy_batchedtensor, given))
    with resumed(ctx.context):
        inputs = ctx.saved_tensors  # under a checkpoint, this runs the forward pass again
        with without_autocast(inputs[0].device):
            if not (torch.is_grad_enabled() or is_batched):
                plans, masks = ctx.plans, (tuple([seed is not None for seed in seeds]), needed)
                if masks not in plans:
                    plans[masks] = plan(ctx.settings, inputs, *masks)
                fused: Backward | None = plans[masks]
                if fused is not None:
                    return fused(inputs, seeds)
            name, composition = compose(ctx.settings)
            if type(inputs[0]) in PLAIN_TYPES:  # and not a compiler's stand-in
                note_launch(Launch(f"{name}_backward", "reference"))
            return _through_composition(composition, inputs, seeds, needed)


def _through_composition(
    composition: Callable[..., list[Tensor]], inputs: Sequence[Any], seeds: Gradients, needed: Sequence[bool]
) -> Gradients:
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [_stand_in(tensor, need, keeps_graph) for tensor, need in zip(inputs, needed, strict=True)]
        outputs = composition(*inputs)
    pairs = [(end, seed) for end, seed in zip(outputs, seeds, strict=True) if end.requires_grad and seed is not None]
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    ends, starts = [end for end, _ in pairs], [seed for _, seed in pairs]
    found = iter(torch.autograd.grad(ends, wanted, starts, create_graph=keeps_graph, allow_unused=True) if ends else ())
    return [next(found, None) if need else None for need in needed]


def _stand_in(tensor: Any, needs_gradient: bool, keeps_graph: bool) -> Any:
    """A tensor of its own for each input, so that one that is passed twice, as x and as a skip, is counted twice."""
    if tensor is None:
        return None
    return tensor.view_as(tensor) if keeps_graph else tensor.detach().requires_grad_(needs_gradient)


class Pullback(NamedTuple):
    """The backward pass of one program, for tensors of given shapes. The caller brings the kernel that runs it."""

    derivative: Derivative
    shape: Shape  # of the program's input
    # For each request: its operand, or None for the input, and the axes along which that is repeated.
    targets: tuple[tuple[int | None, list[int]], ...]

    @staticmethod
    def plan(
        text: str,
        shape: Shape,
        dtype: torch.dtype,
        operands: Sequence[Tensor],
        live: Sequence[bool],
        needed: Sequence[bool],
        may_pass: bool = True,
    ) -> "Pullback | None":
        """`live` says which outputs have a gradient; `needed` which of the input and the operands want one.

        With `may_pass`, a gradient that goes through the program unchanged is not given to the kernel.
        """
        requests = [Request(None, dtype)] if needed[0] else []
        for index, operand in enumerate(operands):
            if needed[1 + index]:
                requests.append(Request(index, _stored_as(operand, shape, dtype)))
        outputs = parse(text).outputs
        has_gradient = [
            is_live and (out.dtype or dtype).is_floating_point for out, is_live in zip(outputs, live, strict=True)
        ]
        derivative = differentiate(text, tuple(has_gradient), tuple(requests), may_pass)
        if derivative is None:
            return None
        targets = [(slot, [] if slot is None else broadcast_axes(operands[slot].shape, shape)) for slot, _ in requests]
        return Pullback(derivative, shape, tuple(targets))

    def run(
        self, seeds: Gradients, operands: Sequence[Tensor], launch: Callable[[str, list[Tensor]], list[Tensor]]
    ) -> Gradients:
        """The gradients of the input and the operands. `launch` applies a program to the input and these tensors.

        An input's gradient that passes through unchanged keeps the dtype that it came in.
        """
        derivative, rank = self.derivative, len(self.shape)
        tensors: list[Any] = [seed.unsqueeze(-1) if seed is not None and seed.dim() < rank else seed for seed in seeds]
        values = [
            (request, tensors[index] if tensors[index] is seeds[index] else tensors[index].expand(self.shape))
            for request, index in derivative.passes
        ]
        if derivative.text:
            tensors += operands
            outputs = launch(derivative.text, [tensors[index] for index in derivative.reads])
            values += zip(derivative.computes, outputs, strict=True)

        found: list[Tensor | None] = [None] * (1 + len(operands))
        for request, value in values:
            slot, axes = self.targets[request]
            if slot is None:
                found[0] = value
            else:
                found[1 + slot] = sum_to(value, [axis for axis in axes if axis < value.dim()], operands[slot])
        return found


def _stored_as(operand: Tensor, shape: Shape, dtype: torch.dtype) -> torch.dtype | None:
    """How a kernel hands over an operand's gradient: summed over time (None), or whole, in fp32 if a sum follows."""
    sizes = (1,) * (len(shape) - operand.dim()) + tuple(operand.shape)
    if sizes and sizes[-1] == 1:
        return None
    is_full = all(size == wanted for size, wanted in zip(sizes, shape, strict=True))
    return operand.dtype if is_full and operand.dtype != torch.float64 else working_dtype(dtype)


def broadcast_axes(sizes: Shape, shape: Shape) -> list[int]:
    """The axes of `shape` along which a tensor of these sizes is repeated."""
    extra = len(shape) - len(sizes)
    return [axis for axis, size in enumerate(shape) if size != 1 and (axis < extra or sizes[axis - extra] == 1)]


def sum_to(gradient: Tensor, axes: list[int], tensor: Tensor) -> Tensor:
    """The gradient of a tensor that was repeated along `axes`."""
    if axes:
        gradient = gradient.sum(axes, dtype=working_dtype(gradient.dtype))
    if gradient.dim() != tensor.dim() or gradient.shape != tensor.shape:
        gradient = gradient.reshape(tensor.shape)
    return cast_to(gradient, tensor.dtype)


def cast_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)` takes a microsecond or two to find that there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
