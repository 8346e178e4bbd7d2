"""Defines torch.library ops. `torch.export` saves calls to them, so a schema can only gain optional arguments."""

from typing import Any

import torch

_library = torch.library.Library("snakefuse", "FRAGMENT")


def define(name: str, parameters: str, run: Any, fake: Any, save_inputs: Any, backward: Any) -> Any:
    """The op `torch.ops.snakefuse.name`, which returns a list of tensors."""
    _library.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"snakefuse::{name}", fake, lib=_library)
    torch.library.register_autograd(f"snakefuse::{name}", backward, setup_context=save_inputs, lib=_library)
    return getattr(torch.ops.snakefuse, name).default
