"""Runs a model for a build's own purposes, with no trace on the rest of the process.

torch's generators and TF32 switches belong to all threads. A dispatch mode belongs to one, so this one gives each
random operator a generator of its own, and tells each product not to use TF32.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from typing_extensions import Self

from snakefuse.forks import new_lock
from snakefuse.frontends.torch import uncompiled
from snakefuse.frontends.torch.trace import tensors_in

_aten = torch.ops.aten
_SEED = 0x5EED_CAFE
_PRODUCTS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default)
_SMALL_CONVOLUTION = 2**20  # elements of its input
_borrowing = new_lock()


class Interceptor(TorchDispatchMode):
    """Hands each of this thread's operators to `run`, with its arguments and keyword arguments."""

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handler = run

    def __enter__(self) -> Self:
        uncompiled.begin()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        uncompiled.end()
        super().__exit__(*error)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class Sandbox(Interceptor):
    """Each one draws the same noise."""

    def __init__(self) -> None:
        super().__init__(self._run)
        self._generators: dict[torch.device, torch.Generator] = {}
        self._copies: dict[int, tuple[torch.Generator, torch.Generator]] = {}  # of the model's own, kept with them

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if may_draw(operator, args, kwargs):
            return self._draw(operator, args, kwargs)
        if args and isinstance(args[0], Tensor) and args[0].is_cuda and args[0].dtype == torch.float32:
            return self._without_tf32(operator, args, kwargs)
        return operator(*args, **kwargs)

    def _draw(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = _by_name(operator, args, kwargs)
        device = torch.device(given.get("device") or next((each.device for each in tensors_in(args)), "cpu"))
        if device.type == "meta":
            return operator(*args, **kwargs)
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(_SEED)
        ours, shared = self._generators[device], default_generator(device)

        if (theirs := given.get("generator")) is not None and (key := theirs._cdata) != shared._cdata:  # type: ignore[attr-defined]
            _, ours = self._copies.setdefault(key, (theirs, theirs.clone_state()))
        if overload := _with_generator(operator):
            place = _names(overload).index("generator")  # a few take it by position
            return overload(*args[:place], **kwargs | {"generator": ours})
        if operator is _aten.native_dropout.default:
            mask = torch.empty_like(args[0]).bernoulli_(1 - args[1], generator=ours)
            return args[0] * mask / (1 - args[1] or 1), mask.bool()
        with _borrowing:  # dropout inside attention or an LSTM takes no generator
            state = shared.get_state()
            try:
                shared.set_state(ours.get_state())
                return operator(*args, **kwargs)
            finally:
                ours.set_state(shared.get_state())
                shared.set_state(state)

    def _without_tf32(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """By default cuDNN's convolutions are no more exact than fp16's, and so no judge of it."""
        if operator is _aten.convolution.default:
            cudnn = torch.backends.cudnn
            # Starting cuDNN takes longer than a small convolution does with cuBLAS, whose TF32 no argument turns off.
            is_small = args[0].numel() <= _SMALL_CONVOLUTION and args[8] == 1
            uses_cudnn = cudnn.enabled and (not is_small or torch.backends.cuda.matmul.fp32_precision == "tf32")
            return _aten._convolution.default(*args, cudnn.benchmark, cudnn.deterministic, uses_cudnn, False)
        if operator in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return operator(*tree_map_only(Tensor, Tensor.double, args), **kwargs).float()
        if key := _composition_key(operator):  # so that the operators beneath it come by here
            with self:
                return operator._op_dk(key, *args, **kwargs)
        return operator(*args, **kwargs)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    generator: torch.Generator = (
        torch.mps._get_default_mps_generator() if device.type == "mps" else module.default_generators[device.index]
    )
    return generator


def may_draw(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """torch counts attention and LSTMs as random even with their dropout off."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    given = _by_name(operator, args, kwargs)
    return given.get("train") is not False and [given[name] for name in ("dropout_p", "dropout") if name in given] != [
        0
    ]


@cache
def _composition_key(operator: Any) -> Any:
    """Of an operator that only calls others. Inside one of ours, or in inference mode, torch's arrive whole too."""
    if operator.namespace == "prim":  # which the dispatcher does not know
        return None
    keys = torch._C.DispatchKey
    key = keys.CompositeExplicitAutograd if operator.namespace == "snakefuse" else keys.CompositeImplicitAutograd
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return key if has_kernel(key) and not has_kernel(keys.CUDA) else None


@cache
def _names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


def _by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in operator._schema.arguments if each.has_default_value()}
    return defaults | dict(zip(_names(operator), args, strict=False)) | kwargs


@cache
def _with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments and a generator, if there is one."""

    def signature(overload: Any) -> set[tuple[str, str]]:
        return {(each.name, str(each.type)) for each in overload._schema.arguments if each.name != "generator"}

    packet = operator.overloadpacket
    overloads = (operator, *(getattr(packet, name) for name in packet.overloads()))
    return next(
        (each for each in overloads if "generator" in _names(each) and signature(each) == signature(operator)), None
    )
