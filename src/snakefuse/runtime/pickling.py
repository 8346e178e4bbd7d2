"""torch refuses to pickle a module that has its newer weight norm, and to copy one that has its older. This lets it."""

import copyreg
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize


def allow_pickling(model: Any) -> None:
    """Each such module has a class of its own, made on the fly, so no other model is affected."""
    for module in modules_of(model):
        if parametrize.is_parametrized(module):
            copyreg.pickle(type(module), _reduce)


def allow_copying(model: Any, memo: dict[int, Any]) -> None:
    """A tensor that was computed with gradients, as the hook's weight is, is copied without them."""
    for module in modules_of(model):
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo.setdefault(id(value), value.detach().clone())


def modules_of(model: Any) -> Iterable[nn.Module]:
    root = getattr(model, "__self__", model)
    return root.modules() if isinstance(root, nn.Module) else ()


def _reduce(module: nn.Module) -> tuple[Any, ...]:
    # Weight norm's hook for the keys of older checkpoints is a closure, and has to stay behind.
    hooks = module._load_state_dict_pre_hooks.items()
    kept = OrderedDict(
        (key, hook) for key, hook in hooks if getattr(hook, "__name__", "") != "_weight_norm_compat_hook"
    )
    return _restore, (
        parametrize.type_before_parametrizations(module),
        vars(module) | {"_load_state_dict_pre_hooks": kept},
    )


def _restore(kind: type[nn.Module], state: dict[str, Any]) -> nn.Module:
    module = kind.__new__(kind)
    module.__setstate__(state)
    parametrize._inject_new_class(module)
    for name in state["_modules"]["parametrizations"]:
        parametrize._inject_property(module, name)
    return module
