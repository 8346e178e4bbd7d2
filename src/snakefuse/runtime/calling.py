"""What every call of an accelerated model or of a stream begins with."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.trace import on_a_copy, tensors_in
from snakefuse.ir.composition import without_autocast
from snakefuse.ir.length import Size
from snakefuse.ops.fusion import autocast_dtype

_AS_IT_IS = nullcontext()


class NeedsGradientsError(RuntimeError):
    pass


class Original:
    """Runs the model itself, where no capture can."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model
        self._warned: set[str] = set()

    def __call__(self, args: Sequence[Any], reason: str) -> Any:
        """It warns once of each reason."""
        with torch.no_grad():
            result = on_a_copy(self._model, *args)
        if reason and reason not in self._warned:
            self._warned.add(reason)
            shape = tuple(tensors_in([*args])[0].shape)
            warnings.warn(
                f"snakefuse: the original model ran this input of shape {shape}, because {reason}", stacklevel=8
            )
        return result


def checked_arguments(arguments: Arguments, args: Sequence[Any]) -> tuple[Sequence[Any], Size]:
    if len(args) != len(arguments.each):
        raise TypeError(f"the model was accelerated for {len(arguments.each)} argument(s), got {len(args)}")
    check_needs_no_gradients(args)
    if size := arguments.size_if_seen(args):
        return args, size
    args = [_without_autocast(value, each.example) for value, each in zip(args, arguments.each, strict=True)]
    return args, arguments.size_of(args)


def check_needs_no_gradients(args: Sequence[Any]) -> None:
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args):
        raise NeedsGradientsError(
            "an accelerated model has no gradients, but its input requires them. "
            "Call it under torch.no_grad(), or train the original model"
        )


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # compiled code has no signature
        return {}


def as_positional(function: Callable[..., Any], count: int, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """As many arguments as the example had. The function's others must be left at their defaults."""
    signature = inspect.signature(function)
    given, known = signature.bind(*args, **kwargs), signature.bind(*range(count)).arguments
    given.apply_defaults()
    for name, value in given.arguments.items():
        default = signature.parameters[name].default
        is_default = value is default or (not isinstance(value, Tensor) and value in (default, (), {}))
        if name not in known and not is_default:
            raise TypeError(f"the argument {name!r} was not in the example, so it cannot be given now")
    return given.args[:count]


def from_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The same call by position, with the defaults of the parameters that it passes over."""
    given = inspect.signature(function).bind(**keywords)
    given.apply_defaults()
    names = [*given.arguments][: len(given.args)]
    if misplaced := keywords.keys() - set(names):
        raise TypeError(
            f"the example can hold only arguments that may be given by position too, got {min(misplaced)!r}"
        )
    return given.args[: max((names.index(name) + 1 for name in keywords), default=0)]


def plain_torch(device: torch.device) -> AbstractContextManager[None]:
    """On this device, with no gradients and no autocast. The GPU waits meanwhile, so what already holds is left."""
    is_elsewhere = device.index is not None and device.index != torch._C._accelerator_getDeviceIndex()
    is_plain = not (is_elsewhere or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
    return _AS_IT_IS if is_plain else _switched(device, is_elsewhere)


@contextmanager
def _switched(device: torch.device, is_elsewhere: bool) -> Iterator[None]:
    on_device = torch.accelerator.device_index(device.index) if is_elsewhere else nullcontext()
    with torch.no_grad(), without_autocast(device), on_device:
        yield


def _without_autocast(value: Any, example: Any) -> Any:
    """Under autocast the layers before this one hand on half types."""
    if isinstance(value, Tensor) and isinstance(example, Tensor) and value.dtype != example.dtype:
        are_floats = value.is_floating_point() and example.is_floating_point()
        return value.to(example.dtype) if are_floats and autocast_dtype(value) else value
    return value
