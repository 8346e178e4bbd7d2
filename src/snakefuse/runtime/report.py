"""What `accelerate` made of a model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from snakefuse.backends.bound import Launch


@dataclass(frozen=True)
class Report:
    precision: str
    snr: float  # in dB against the original model: the lowest of the checks
    launches: tuple[Launch, ...]  # of one call
    fused: tuple[str, ...]  # what each launch does
    in_torch: tuple[str, ...]  # each call that stayed in torch, and why
    activation_bytes: int  # kept between calls; it grows to what the largest call needs

    def __str__(self) -> str:
        counts = Counter(launch.backend for launch in self.launches)
        backends = ", ".join(f"{count} on {backend}" for backend, count in counts.most_common())
        lines = ["Fused:"]
        lines += [f"  {each} [{launch.backend}]" for each, launch in zip(self.fused, self.launches, strict=True)]
        where, left = self._left_over()
        lines.append(f"In {where}:" + " nothing" * (not left))
        lines += [f"  {each}" + (f" ({count} times)" if count > 1 else "") for each, count in Counter(left).items()]
        lines.append(f"Launches:  {len(self.launches)}" + (f" ({backends})" if backends else ""))
        lines.append(f"Precision: {self.precision}")
        snr = "not checked until the first call" if math.isnan(self.snr) else f"{self.snr:.1f} dB against the original"
        lines.append(f"SNR:       {snr}")
        lines.append(f"Memory:    {self.activation_bytes / 1e6:.1f} MB of activations")
        return printable(lines)

    def _left_over(self) -> tuple[str, Sequence[str]]:
        return "torch", self.in_torch


def printable(lines: Sequence[str]) -> str:
    """Any console can print ASCII, whatever the modules are called."""
    return "\n".join(lines).encode("ascii", "backslashreplace").decode()
