"""Background threads, for work that the caller does itself if none of them gets to it.

`ThreadPoolExecutor` refuses work once the main thread has returned, and in a forked child it counts on threads that
are gone. These threads end when they have been idle for a moment, so the process needs no hook to stop them.
"""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache

_IDLE_SECONDS = 0.1


def submit(job: Callable[[], object]) -> Future[None]:
    """The job may never start, so cancel the future before waiting for it."""
    return _shared().submit(job)


class _Pool:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[None]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._most_threads, self._threads, self._unfinished = os.cpu_count() or 1, 0, 0

    def submit(self, job: Callable[[], object]) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if self._threads <= self._unfinished and self._threads < self._most_threads:
                # The system may have no thread to give, and Python 3.12.0 to 3.12.2 give none after the main thread.
                with suppress(RuntimeError):
                    threading.Thread(target=self._work, name="snakefuse", daemon=False).start()
                    self._threads += 1
            if self._threads:
                self._unfinished += 1
                self._jobs.put((job, future))
        return future

    def _work(self) -> None:
        while True:
            try:
                _run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


def _run(job: Callable[[], object], future: Future[None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)


_shared = cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.cache_clear)
