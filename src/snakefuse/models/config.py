"""Reads a maker's config, and says which entry is wrong."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_REQUIRED: Any = object()


def _is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _is_list_of(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and all(map(is_item, value))


class Entries:
    """A config's entries, each checked as it is read. Others, such as a learning rate, are ignored."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def count(self, name: str, default: int = _REQUIRED, least: int = 1) -> int:
        return int(self._read(name, lambda value: _is_count(value, least), f"an integer of at least {least}", default))

    def counts(self, name: str) -> tuple[int, ...]:
        return tuple(self._read(name, lambda value: _is_list_of(value, _is_count), "a list of positive integers"))

    def rows_of_counts(self, name: str) -> tuple[tuple[int, ...], ...]:
        def is_valid(value: object) -> bool:
            return _is_list_of(value, lambda row: _is_list_of(row, _is_count))

        return tuple(map(tuple, self._read(name, is_valid, "a list of lists of positive integers")))

    def number(self, name: str, default: float = _REQUIRED) -> float:
        def is_valid(value: object) -> bool:
            return isinstance(value, (int, float)) and math.isfinite(value)

        return float(self._read(name, is_valid, "a finite number", default))

    def flag(self, name: str, default: bool = _REQUIRED) -> bool:
        return bool(self._read(name, lambda value: isinstance(value, bool), "true or false", default))

    def choice(self, name: str, *choices: str) -> str:
        return str(self._read(name, lambda value: str(value) in choices, " or ".join(map(repr, choices))))

    def _read(self, name: str, is_valid: Callable[[Any], bool], wanted: str, default: Any = _REQUIRED) -> Any:
        if name not in self._config:
            if default is _REQUIRED:
                raise ValueError(f"the config has no {name}, which must be {wanted}")
            return default
        if not is_valid(self._config[name]):
            raise ValueError(f"the config's {name} must be {wanted}, got {self._config[name]!r}")
        return self._config[name]


@dataclass(frozen=True)
class Stage:
    """One upsampler, which halves the channels, and the residual branches after it."""

    in_channels: int
    stride: int
    taps: int
    branches: tuple[tuple[int, tuple[int, ...]], ...]  # the kernel size and the dilations of each

    @property
    def channels(self) -> int:
        return self.in_channels // 2


def read_stages(entries: Entries) -> list[Stage]:
    """The entries that HiFi-GAN and its descendants share."""
    width = entries.count("upsample_initial_channel")
    strides, taps = entries.counts("upsample_rates"), entries.counts("upsample_kernel_sizes")
    sizes, dilations = entries.counts("resblock_kernel_sizes"), entries.rows_of_counts("resblock_dilation_sizes")
    if len(taps) != len(strides) or any(size < stride for size, stride in zip(taps, strides, strict=True)):
        raise ValueError(
            f"the config's upsample_kernel_sizes must hold a size no smaller than each of upsample_rates "
            f"{list(strides)}, got {list(taps)}"
        )
    if len(dilations) != len(sizes):
        raise ValueError(
            f"the config's resblock_dilation_sizes must hold a list for each of resblock_kernel_sizes {list(sizes)}, "
            f"got {len(dilations)}"
        )
    if any(size % 2 == 0 for size in sizes):
        raise ValueError(f"the config's resblock_kernel_sizes must be odd, got {list(sizes)}")
    if width < 2 ** len(strides):
        raise ValueError(
            f"the config's upsample_initial_channel is halved {len(strides)} times, so it must be at least "
            f"{2 ** len(strides)}, got {width}"
        )
    branches = tuple(zip(sizes, dilations, strict=True))
    return [Stage(width // 2**index, strides[index], taps[index], branches) for index in range(len(strides))]
