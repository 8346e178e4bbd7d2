"""A module that passes for another, so that it can take that one's place in a parent."""

from typing import Any

import torch
from torch import nn
from typing_extensions import Self

_SHARED: tuple[str, ...] = ("training", "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_SHARED += ("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_COMPILED = ("torch.jit", "torch._dynamo", "torch.fx", "torch.export")  # torch looks inside these packages' modules


class StandIn(nn.Module):
    """Its attributes, children, parameters and state dict are the model's. Only its `forward` and hooks are its own."""

    _module: nn.Module | None  # the model. With None, as for a method, it is a plain module.

    def __init__(self, module: nn.Module | None) -> None:
        vars(self)["_module"] = None
        super().__init__()
        vars(self)["_module"] = module  # as no child, which would put its name into the state dict's keys
        if module is not None:
            vars(self).update({name: getattr(module, name) for name in _SHARED})  # torch.compile looks here

    def train(self, mode: bool = True) -> Self:
        if self._module is not None:
            self._module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return (super().state_dict if self._module is None else self._module.state_dict)(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._module is not None:
            self._module._load_from_state_dict(*args, **kwargs)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """Global hooks are for the model, and would otherwise see it twice."""
        if torch.compiler.is_compiling() or self._forward_hooks or self._forward_pre_hooks:
            return nn.Module._call_impl(self, *args, **kwargs)
        return self.forward(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A codec finds the layers to switch to streaming by `isinstance`, and has to find this one too."""
        kind = type(self._module)
        is_traced = torch._guards.CompileContext.try_get() is not None  # torch.compile finds methods by this
        return type(self) if self._module is None or is_traced or kind.__module__.startswith(_COMPILED) else kind

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._module)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return self._module[key]  # type: ignore[index]

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_module")
        if module is None or name.startswith("__") or hasattr(type(self), name):
            return super().__getattr__(name)
        return getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_ours(name):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_ours(name):
            super().__delattr__(name)
        else:
            delattr(self._module, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _is_ours(self, name: str) -> bool:
        """A new `forward` may well call the one that it replaces, which is this one's."""
        return self._module is None or name in vars(self) or (hasattr(nn.Module, name) and name != "__class__")


def _shared(name: str) -> property:
    def get(stand_in: StandIn) -> Any:
        return vars(stand_in)[name] if stand_in._module is None else getattr(stand_in._module, name)

    def put(stand_in: StandIn, value: Any) -> None:
        vars(stand_in)[name] = value
        if stand_in._module is not None:
            setattr(stand_in._module, name, value)

    return property(get, put)


for _name in _SHARED:
    setattr(StandIn, _name, _shared(_name))
