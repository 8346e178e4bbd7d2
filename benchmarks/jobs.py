"""What the layers' and the models' jobs share: sending results, surviving errors, and having the GPU to oneself."""

import gc
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import turns
from results import Key, Result

from snakefuse.cli.bench.timing import wall_microseconds


@dataclass(frozen=True)
class Job(turns.Job):
    owes: Sequence[Key] = ()  # those that it has not sent when it dies are shown as failed


@dataclass(frozen=True)
class Bench:
    host: turns.Host
    device: torch.device

    def send(self, key: Key, value: float | str) -> None:
        self.host.send(Result(key, value))

    @contextmanager
    def attempt(self, *keys: Key) -> Iterator[None]:
        """An error takes the place of these figures, and the job goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            for key in keys:
                self.host.send(Result(key, turns.describe(error), failed=True))

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.host.turn():
            _wait_for_idle_gpu(self.device)
            yield


def free_memory() -> None:
    """Dozens of processes share the device."""
    gc.collect()
    torch.cuda.empty_cache()


def _wait_for_idle_gpu(device: torch.device) -> None:
    """A suspended process's queued kernels run on. While they do, a tiny kernel of ours waits out their time slice."""
    if device.type != "cuda":
        return
    probe = torch.zeros(1, device=device)
    start = idle_since = time.perf_counter()
    while (now := time.perf_counter()) < min(idle_since + 0.02, start + 5):
        wall_microseconds(probe.zero_, device, repeats=1)
        if time.perf_counter() - now > 1e-3:
            idle_since = time.perf_counter()
