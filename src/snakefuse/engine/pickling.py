"""torch refuses to pickle a module that has a parametrization, as its newer weight norm is. This lets it."""

import copyreg
from collections import OrderedDict
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


def allow_pickling(model: Any) -> None:
    """Each such module has a class of its own, made on the fly, so no other model is affected."""
    root = getattr(model, "__self__", model)
    for module in root.modules() if isinstance(root, nn.Module) else ():
        if parametrize.is_parametrized(module):
            copyreg.pickle(type(module), _reduce)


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
