"""Keeps a forked child from waiting for threads that only its parent has.

A child gets a copy of every lock and thread pool, but only the thread that called `fork`. So:

    new_lock()       makes every lock of ours; a child finds it free
    postponed        is held around work that a child could neither finish nor redo; a fork waits for it
    cached_property  stands in for functools', which has a lock before Python 3.12

Importing this module also has each fork release torch's OpenMP threads first.
"""

import ctypes
import functools
import os
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

_T = TypeVar("_T")
_SOFT_PAUSE = 1  # omp_pause_soft, which keeps OpenMP's settings
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """A reentrant lock. What it guards must be usable even if its holder vanishes halfway, as it does in a child."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


# For calls into LLVM, and for imports inside functions, since Python leaves a module that is being imported locked.
postponed = new_lock()


class cached_property(functools.cached_property[_T]):
    """Two threads may both compute the value, as from Python 3.12 on."""

    if not TYPE_CHECKING:  # its types are those of the method that it replaces

        def __get__(self, instance: Any, owner: type[Any] | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


@functools.cache
def openmp_function(name: str) -> Any:
    """From the OpenMP runtime that torch is linked to. None if there is none, or if this is not Linux."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    try:
        return getattr(ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")), name)
    except (OSError, AttributeError):
        return None


def _release_openmp_threads() -> None:
    """GNU OpenMP keeps a pool for each thread that uses it, and a child would wait for its parent's for ever.

    Pausing ends the calling thread's pool, and no other. Parent and child each start a new one when they need it.
    """
    if (pause := openmp_function("omp_pause_resource_all")) and not _may_have_a_dead_pool():
        pause(_SOFT_PAUSE)


def _may_have_a_dead_pool() -> bool:
    """Whether this thread may have come through a fork with its parent's pool, which pausing would wait for.

    A process can work like that only if it stays off the pool, as a DataLoader's worker does with its one thread.
    """
    if threading.get_native_id() != _forked_before_import:
        return False
    has_only_python_threads = len(list(Path("/proc/self/task").iterdir())) <= threading.active_count()
    return has_only_python_threads or torch.get_num_threads() == 1


def _is_a_fork() -> bool:
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


def _free_locks() -> None:
    for lock in list(_locks):
        if lock.acquire(blocking=False):  # it was free, or is this thread's own to release
            lock.release()
        else:
            lock._at_fork_reinit()


# The id of this process, and so of its first thread, if no handler of ours saw the fork that made it.
_forked_before_import = os.getpid() if sys.platform == "linux" and _is_a_fork() else None

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=postponed.acquire, after_in_parent=postponed.release, after_in_child=postponed.release)
    os.register_at_fork(before=_release_openmp_threads, after_in_child=_free_locks)
