"""Has transformers and diffusers read their own folders, and holds them to an exact fit.

Left alone, they keep random values for a tensor that is missing, and they act on entries of the config that name code.
So they are given only the entries that the model's constructor takes, and what they say of the fit is checked.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snakefuse.models import checkpoint
from snakefuse.models.checkpoint_names import variant_of

# transformers applies each pattern to a key once, and a key may have wrappers at each level of the model. The comment
# (?#...) only makes the patterns distinct.
_UNWRAPPING = {f"{checkpoint.WRAPPERS}(?#{level})": "" for level in range(6)}


def with_transformers(model_type: Any, config: Mapping[str, Any], weights: Path) -> torch.nn.Module:
    from transformers.utils import logging

    logging.set_verbosity_error()  # it would print a table of the faults, and a progress bar
    logging.disable_progress_bar()
    with building(weights.with_name(checkpoint.CONFIG_NAME)):
        settings = model_type.config_class(**arguments_of(model_type.config_class, config))
    return _from_pretrained(
        model_type,
        weights,
        ("model.safetensors", "pytorch_model.bin"),
        config=settings,
        dtype=torch.float32,
        key_mapping=_UNWRAPPING,
        trust_remote_code=False,
        use_kernels=False,  # these are code from the hub too
        weights_only=True,
    )


def with_diffusers(model_type: Any, config: Mapping[str, Any], weights: Path) -> torch.nn.Module:
    from diffusers.utils import logging

    class Model(model_type):
        """diffusers' loader has no arguments for a config or for other keys, so its two hooks stand in."""

        @classmethod
        def _dict_from_json_file(cls, *_: object, **__: object) -> dict[str, Any]:
            return arguments_of(model_type, config)

        def _fix_state_dict_keys_on_load(self, tensors: dict[str, Tensor]) -> None:
            for key in list(tensors):
                tensors[checkpoint.plain_key(key)] = tensors.pop(key)

    Model.__name__ = model_type.__name__  # diffusers takes it for the kind of model
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    names = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
    return _from_pretrained(Model, weights, names, torch_dtype=torch.float32, low_cpu_mem_usage=False)


def _from_pretrained(model_type: Any, weights: Path, usual_names: Sequence[str], **options: object) -> torch.nn.Module:
    """The loader takes a folder. Which file it reads there follows from the format and the variant."""
    variants = {usual: variant for usual in usual_names if (variant := variant_of(weights.name, usual)) is not None}
    if not variants:
        raise ValueError(f"{weights} has a name that its makers' loader does not read: use {' or '.join(usual_names)}")
    usual, variant = variants.popitem()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of the old weight norm
            model, fit = model_type.from_pretrained(
                str(weights.parent),
                variant=variant or None,
                use_safetensors=usual.endswith(".safetensors"),
                local_files_only=True,
                ignore_mismatched_sizes=True,  # so that they are listed below
                output_loading_info=True,
                **options,
            )
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each package fails in its own way
        checkpoint.read_tensors(weights)  # if a file is at fault, this says which, and how
        raise ValueError(f"cannot load {weights} with the config beside it: {error}") from error
    faults = (sorted(fit[kind]) for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"))
    return _checked(model, checkpoint.misfits(*faults), weights)


def arguments_of(constructor: Callable[..., Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a config that a constructor has parameters for."""
    parameters = inspect.signature(constructor).parameters
    return {name: value for name, value in config.items() if name in parameters}


@contextmanager
def building(config_path: Path) -> Iterator[None]:
    """Around a package's constructor, whose failure is then put down to the file that holds the config."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of the old weight norm
            yield
    except Exception as error:  # each package refuses a config in its own way
        raise ValueError(f"{config_path} is not a valid config: {error}") from error


def filled(model: torch.nn.Module, tensors: Mapping[str, Tensor], weights: Path) -> torch.nn.Module:
    """For a checkpoint that no maker's loader reads safely: the model with these tensors, which have plain keys."""
    state = model.state_dict()
    _checked(model, checkpoint.differences(tensors, checkpoint.tensors_in(state)), weights)
    model.load_state_dict({name: tensors[checkpoint.plain_key(name)] for name in state})
    return model


def _checked(model: torch.nn.Module, faults: Sequence[str], weights: Path) -> torch.nn.Module:
    if faults:
        raise ValueError(f"{weights} does not fit the model that its config describes: {'; '.join(faults)}")
    return model.eval().requires_grad_(False)
