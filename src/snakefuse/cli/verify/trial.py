"""The back end that is on trial, and how its results are judged."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

import snakefuse as sf
from snakefuse.backends import FORCEABLE, with_helpers
from snakefuse.ops.context import Context, switched_to


class Measure(NamedTuple):
    error: float
    allowed: float


Check = tuple[str, Callable[[], Measure]]  # with its name


class Verdict(NamedTuple):
    name: str
    has_passed: bool
    detail: str

    def __str__(self) -> str:
        return f"  {'ok' if self.has_passed else 'WRONG':<6}{self.name:<30}{self.detail}"


@dataclass
class Trial:
    key: str  # in FORCEABLE
    device: torch.device
    _ran: set[str] = field(default_factory=set)

    @property
    def precisions(self) -> list[str]:
        return [each for each in ("fp32", "fp16") if each in FORCEABLE[self.key].precisions]

    @contextmanager
    def running(self) -> Iterator[None]:
        """As in a model, a back end that lacks some operators leaves those to the next."""
        with switched_to(Context(with_helpers(self.key), ())), sf.record() as launches:
            yield
        self._ran |= {each.backend for each in launches}

    def judge(self, name: str, check: Callable[[], Measure]) -> Verdict:
        """It seeds torch's generator."""
        self._ran.clear()
        torch.manual_seed(0)
        try:
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                error, allowed = check()
        except (ArithmeticError, RuntimeError, ValueError) as fault:  # a report should hold every check
            return Verdict(name, False, " ".join(f"{type(fault).__name__}: {fault}".split()))
        detail = f"error {error:.1e}, allowed {allowed:.1e}, on {' and '.join(sorted(self._ran))}"
        return Verdict(name, error <= allowed, detail)


def worst_error(got: Tensor, exact: Tensor, scale: Tensor) -> float:
    """The largest error over `scale`. It is infinite unless every NaN and infinity is in its place."""
    got = got.cpu()
    if got.shape != exact.shape:
        return math.inf
    is_same = (got == exact) | (got.isnan() & exact.isnan())
    errors = ((got.double() - exact) / scale).abs().nan_to_num(math.inf, math.inf)
    return errors.masked_fill(is_same, 0).max().item()
