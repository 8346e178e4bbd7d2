"""Runs the original on a real call, and tells whether that had an effect which a capture would lose."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from snakefuse.frontends.torch.interception import intercepting
from snakefuse.frontends.torch.reads import Reads
from snakefuse.frontends.torch.recording import lasting
from snakefuse.frontends.torch.storages import storage_of, written_by


def watch(model: Callable[..., Any], args: Sequence[Any], run: Callable[[], Any]) -> tuple[Any, str]:
    """What `run` returns as it calls the model, and the effect if there was one."""
    reads = Reads()
    reads.note_call(model, args)
    with intercepting(reads), _Writes(reads) as writes:
        result = run()
    names = [each.name for each in lasting(reads.changes())] + writes.labels
    return result, f"it changes `{names[0]}` as it runs" if names else reads.output


class _Writes(TorchDispatchMode):
    """To the tensors that the run has read from the model, by whatever view and in whatever mode."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads
        self.labels: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in () if self.labels else written_by(func, args, kwargs or {}):
            self.labels += self._reads.labels_by_storage.get(id(storage_of(tensor)), ())
        return func(*args, **(kwargs or {}))
