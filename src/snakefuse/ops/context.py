"""Forcing a back end, and watching which one runs. Both hold for the calling thread or asyncio task only."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

from snakefuse.backends import BACKENDS, FORCEABLE, key_for, with_helpers
from snakefuse.backends.bound import Launch


class Recording:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.is_open = True


forced_backend: ContextVar[str | None] = ContextVar("forced_backend", default=None)
_recordings: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())


def check_backend_name(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"there is no back end named {name!r}; the back ends are {', '.join(BACKENDS)}")


@contextmanager
def use_backend(name: str, **options: object) -> Iterator[None]:
    """Run every operator in the block on one back end: "hopper", "cuda", "triton", "cpu", "webgpu" or "reference".

    An operator that this back end cannot run raises RuntimeError, with the reason. "cpu" takes `winograd=False`, which
    makes every convolution direct: about half as fast, with a rounding error as small as torch's own.
    "webgpu" takes `adapter=`: a number that `snakefuse info` lists, or part of a name. "cuda" takes `architecture=`,
    such as 86, to imitate an older GPU's instructions and shared memory.
    """
    check_backend_name(name)
    token = forced_backend.set(key_for(name, options))
    try:
        yield
    finally:
        forced_backend.reset(token)


@contextmanager
def record() -> Iterator[list[Launch]]:
    """Yield a list of the block's compute launches, each with `.op` and `.backend`. Packing is not listed."""
    recording = Recording()
    token = _recordings.set((*_recordings.get(), recording))
    try:
        yield recording.launches
    finally:
        recording.is_open = False
        _recordings.reset(token)


class Context(NamedTuple):
    forced: str | None
    recordings: tuple[Recording, ...]


def current_context() -> Context:
    return Context(forced_backend.get(), _recordings.get())


def resumed(context: Context) -> AbstractContextManager[None]:
    """A backward pass runs as its forward pass did, though autograd has a thread of its own for each GPU."""
    if not (context.forced or context.recordings or forced_backend.get()):
        return nullcontext()
    return switched_to(Context(with_helpers(context.forced), tuple({*context.recordings, *_recordings.get()})))


def with_options(name: str | None) -> str | None:
    """The key of the back end `name`, with the options of a block that forces it. For None, the forced one's."""
    forced = forced_backend.get()
    return forced if forced and name in (None, FORCEABLE[forced].name) else name


@contextmanager
def switched_to(context: Context) -> Iterator[None]:
    forced, recordings = forced_backend.set(context.forced), _recordings.set(context.recordings)
    try:
        yield
    finally:
        _recordings.reset(recordings)
        forced_backend.reset(forced)


def note_launch(launch: Launch) -> None:
    for recording in _recordings.get():
        if recording.is_open:
            recording.launches.append(launch)


def note_composition(op: str, why: str) -> None:
    """Account for work that only the torch composition can do."""
    forced = forced_backend.get()
    if forced and forced != "reference":
        raise RuntimeError(f"the {FORCEABLE[forced].name} back end cannot run this {op}: {why}")
    note_launch(Launch(op, "reference"))
