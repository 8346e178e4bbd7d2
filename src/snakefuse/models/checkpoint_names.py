"""Tells from their names which of a model's files is the checkpoint."""

import re
from collections.abc import Sequence

from snakefuse.models.checkpoint import is_index, some

_HUB_NAMES = ("model.safetensors", "pytorch_model.bin")
_VARIANTS = ("", "fp32", "fp16", "bf16")  # the most exact first; "" is the file with no variant
_SUFFIX = r"\.(?:pth|pt|ckpt|bin|safetensors)"
_TRAINING_STEP = re.compile(rf"g_(\d+)({_SUFFIX})?")  # the generator in HiFi-GAN's and BigVGAN's runs
_CHECKPOINT = re.compile(rf"(g_|generator)[^.]*|.+{_SUFFIX}")
# Hidden files, the rest of a training run's state, and single shards.
_NOT_A_MODEL = re.compile(r"\..*|do_.*|.*(discriminator|optimizer|scheduler|training_args).*|.*-\d+-of-\d+\..+")


def choose_checkpoint(names: Sequence[str], usual_names: Sequence[str]) -> str:
    """One of `usual_names` or of the hub's, or else a training run's latest, or else the only checkpoint.

    A LookupError says what the files hold instead.
    """
    usual_names = [*usual_names, *(name for name in _HUB_NAMES if name not in usual_names)]
    for variant in _VARIANTS:
        for usual in usual_names:
            if found := [name for name in names if variant_of(name, usual) == variant]:
                return min(found, key=is_index)  # a whole file before shards, as transformers has it
    if steps := {name: int(match[1]) for name in names if (match := _TRAINING_STEP.fullmatch(name))}:
        return max(steps, key=steps.__getitem__)
    others = [name for name in names if is_checkpoint(name) and not _NOT_A_MODEL.fullmatch(name)]
    if not others:
        raise LookupError(f"no {' or '.join(usual_names)}")
    if len(others) > 1:
        raise LookupError(f"several checkpoints ({some(others)})")
    return others[0]


def is_checkpoint(name: str) -> bool:
    return is_index(name) or bool(_CHECKPOINT.fullmatch(name))


def variant_of(name: str, usual: str) -> str | None:
    """Which variant of the usual file this is, whole or as an index: "" for the plain one, and None for another file.

    The variant fp16 of model.safetensors is model.fp16.safetensors, or model.safetensors.index.fp16.json.
    """
    stem, _, suffix = map(re.escape, usual.rpartition("."))
    variant = r"(?:\.(\w+))?"
    whole, index = rf"{stem}{variant}\.{suffix}", rf"{stem}\.{suffix}\.index{variant}\.json"
    old_index = rf"{stem}\.{suffix}{variant}\.index\.json"  # as early diffusers named it
    match = re.fullmatch(f"{whole}|{index}|{old_index}", name)
    return "".join(match.groups("")) if match else None
