"""What `accelerate` made of a model."""

from collections import Counter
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
        lines.append("In torch:" if self.in_torch else "In torch: nothing")
        lines += [
            f"  {each}" + (f" ({count} times)" if count > 1 else "") for each, count in Counter(self.in_torch).items()
        ]
        lines.append(f"Launches:  {len(self.launches)}" + (f" ({backends})" if backends else ""))
        lines.append(f"Precision: {self.precision}")
        lines.append(f"SNR:       {self.snr:.1f} dB against the original")
        lines.append(f"Memory:    {self.activation_bytes / 1e6:.1f} MB of activations")
        # Any console can print ASCII, whatever the modules are called.
        return "\n".join(lines).encode("ascii", "backslashreplace").decode()
