"""Runs jobs in processes of their own, which prepare side by side and take turns to measure.

While one has its turn the others are suspended, with the compilers that they started. So no timing shares the host,
and no result waits for a slow job. It needs POSIX signals.
"""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

OUT_OF_TIME = "out of time"


@dataclass(frozen=True)
class Host:
    """A job's line to the process that runs it."""

    connection: Connection

    def send(self, result: object) -> None:
        self.connection.send(("result", result))

    @contextlib.contextmanager
    def turn(self, *, joint: bool = False) -> Iterator[None]:
        """No other job runs meanwhile. The one joint turn is taken together by the jobs that say they will join it."""
        self.connection.send(("joint" if joint else "alone", None))
        self.connection.recv()
        try:
            yield
        finally:
            self.connection.send(("release", None))


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[Host], None]
    joins: bool = False  # the joint turn waits for it
    last: bool = False  # its turns wait until the other jobs have ended
    longest_turn: float = 90  # seconds. A kernel that never ends should cost its own job, and not the run.


@dataclass(frozen=True)
class Unfinished:
    job: str
    reason: str

    def __str__(self) -> str:
        return f"{self.job} did not finish: {self.reason}"


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.job = job
        self.wants: str | None = None
        self.suspended = False
        self.connection, theirs = context.Pipe()
        # A suspended job could hold the lock of a shared one. With none, cuFFT would compile again for every plan.
        self._driver_cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.process = context.Process(target=_work, args=(job, theirs, self._driver_cache.name))
        self.process.start()
        theirs.close()

    def signal(self, number: signal.Signals) -> None:
        try:
            os.killpg(self.process.pid, number)
        except ProcessLookupError:  # it has yet to make its group, or has ended
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def suspend(self, suspended: bool) -> None:
        if suspended != self.suspended:
            self.signal(signal.SIGSTOP if suspended else signal.SIGCONT)
            self.suspended = suspended

    def grant(self) -> None:
        if self.wants:
            self.wants = None
            with contextlib.suppress(ConnectionError):  # its death shows when it is next read
                self.connection.send("go")

    def receive(self) -> tuple[str, object]:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return "end", "its process died"

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.join()
        self._driver_cache.cleanup()


def _work(job: Job, connection: Connection, driver_cache: str) -> None:
    os.setpgid(0, 0)
    os.environ["CUDA_CACHE_PATH"] = driver_cache
    try:
        job.work(Host(connection))
    except BaseException as error:  # pytest's skip, for a missing package, is no Exception
        traceback.print_exc()
        connection.send(("end", describe(error)))
    else:
        connection.send(("end", None))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process at a time, while the others go on. Never wait for it during a turn: its holder is then suspended."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:100]


def run(jobs: Sequence[Job], seconds: float) -> Iterator[object]:
    """What the jobs send, as it comes, and an `Unfinished` for each that fails or outlasts `seconds`."""
    deadline = time.monotonic() + seconds
    if seconds <= 0:
        yield from (Unfinished(job.name, OUT_OF_TIME) for job in jobs)
        return
    workers = [_Worker(job) for job in jobs]
    in_turn: list[_Worker] = []
    turn_began = time.monotonic()
    try:
        while workers and (left := deadline - time.monotonic()) > 0:
            # Results that are waiting are passed on before the next turn begins.
            if not in_turn and not wait([worker.connection for worker in workers], 0):
                in_turn, turn_began = _next_turn(workers), time.monotonic()
            if in_turn and time.monotonic() - turn_began > in_turn[-1].job.longest_turn:
                stuck = in_turn.pop()
                stuck.end()
                workers.remove(stuck)
                yield Unfinished(stuck.job.name, f"its turn took over {stuck.job.longest_turn} s")
                continue
            for worker in workers:
                worker.suspend(bool(in_turn) and worker not in in_turn)
            for worker in in_turn:
                worker.grant()

            listened_to = {worker.connection: worker for worker in in_turn or workers}
            for connection in wait(list(listened_to), min(left, 1)):
                worker = listened_to[connection]
                kind, content = worker.receive()
                if kind == "result":
                    yield content
                elif kind in ("alone", "joint"):
                    worker.wants = kind
                elif worker in in_turn:
                    in_turn.remove(worker)
                if kind == "end":
                    worker.end()
                    workers.remove(worker)
                    if content is not None:
                        yield Unfinished(worker.job.name, content)
        yield from (Unfinished(worker.job.name, OUT_OF_TIME) for worker in workers)
    finally:
        for worker in workers:  # a process takes a while to give its GPU memory back, so they do that together
            worker.signal(signal.SIGKILL)
        for worker in workers:
            worker.end()


def _next_turn(workers: list[_Worker]) -> list[_Worker]:
    joining = [worker for worker in workers if worker.job.joins]
    if joining and all(worker.wants == "joint" for worker in joining):
        return joining
    eligible = [worker for worker in workers if not worker.job.last] or workers
    return [worker for worker in eligible if worker.wants == "alone"][:1]
