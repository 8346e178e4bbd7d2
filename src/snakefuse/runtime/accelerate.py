"""`accelerate`, from its arguments to a recipe."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar, overload

from torch import Tensor, nn

from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Example, OtherLengthsError
from snakefuse.frontends.torch.trace import autocast_now, mapped
from snakefuse.ops.context import check_backend_name, with_options
from snakefuse.runtime.accelerated import Accelerated
from snakefuse.runtime.building import Recipe
from snakefuse.runtime.calling import from_keywords
from snakefuse.runtime.inside.choosing import swap_inside
from snakefuse.runtime.nesting import Nesting
from snakefuse.runtime.plan import check_precision
from snakefuse.runtime.time_axes import inferred_time_dim

Model = TypeVar("Model", bound=Callable[..., Any])
Given: TypeAlias = Tensor | tuple[Any, ...] | dict[str, Any]
TimeDim: TypeAlias = int | tuple[int | None, ...] | None


@overload
def accelerate(
    model: Callable[..., Any],
    example: Given,
    *,
    precision: str | None = None,
    backend: str | None = None,
    time_dim: TimeDim = None,
    strict: bool = False,
    inside: Literal[False] = False,
) -> Accelerated: ...


@overload
def accelerate(
    model: Model,
    example: Given,
    *,
    precision: str | None = None,
    backend: str | None = None,
    strict: bool = False,
    inside: Literal[True],
) -> Model: ...


def accelerate(
    model: Callable[..., Any],
    example: Given,
    *,
    precision: str | None = None,
    backend: str | None = None,
    time_dim: TimeDim = None,
    strict: bool = False,
    inside: bool = False,
) -> Any:
    """Rebuild a module or a bound method from fused kernels, for any length and batch size. The model is not changed.

    example    an input, a tuple of arguments or a dict of keywords, on the model's device. Axis 0 is the batch.
               Tensors may lie inside lists, tuples and dicts.
    precision  "fp16" (a GPU's default), "bf16", "tf32" or "fp32" (a CPU's). Inputs and outputs keep the model's dtypes.
    backend    the back end to use, and not the fastest for each layer
    time_dim   the time axis, or one for each argument, with None for an argument that has none. By default it is the
               last, or else whichever the model lets change.
    strict     raise RuntimeError if any call but a random draw would stay in torch
    inside     the model is a whole pipeline: swap the parts that pay in place, and return it. `restore` undoes that.

    The result is checked against the model. If it disagrees, this warns and moves to a safer precision, or raises.
    Later calls follow whatever is changed in the model.
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a module or a bound method, got {model!r:.60}")
    if not isinstance(example, (Tensor, tuple, list, Mapping)):
        raise TypeError(
            f"example must be a tensor, a tuple of arguments or a dict of keywords, got {type(example).__name__}"
        )
    check_precision(precision)
    if backend is not None:
        check_backend_name(backend)
    example = (example,) if isinstance(example, Tensor) else example
    recipe = partial(Recipe, precision=precision, backend=with_options(backend), is_strict=strict)
    if inside:
        if time_dim is not None:
            raise ValueError("with inside=True each part's time axes are worked out, so leave time_dim out")
        run = partial(model, **example) if isinstance(example, Mapping) else partial(model, *example)
        swap_inside(model, run, partial(_built, recipe=partial(recipe, is_part=True), time_dim=None))
        return model
    original = model._unaccelerated if isinstance(model, Accelerated) else model
    if isinstance(example, Mapping):
        example = from_keywords(original.forward if isinstance(original, nn.Module) else original, dict(example))
    return _built(original, example, recipe, time_dim)


def _built(model: Callable[..., Any], args: Any, recipe: Callable[[Example], Recipe], time_dim: TimeDim) -> Accelerated:
    copies = mapped(lambda each: each.detach().clone() if isinstance(each, Tensor) else each, list(args))
    nesting = Nesting.of(copies)
    example = Example(nesting.taking_items(model), nesting.flatten(copies), -1, autocast_now())

    def with_axes(axes: Any) -> Accelerated:
        fast = Accelerated(model, nesting, recipe(example._replace(time_dim=axes)))
        fast.refresh()
        return fast

    try:
        return with_axes(-1 if time_dim is None else nesting.time_dims(time_dim))
    except OtherLengthsError:
        inferred = inferred_time_dim(example) if time_dim is None else None
        if inferred is None or inferred == tuple(each.time_axis for each in Arguments(example.args, -1).each):
            raise
    return with_axes(inferred)
