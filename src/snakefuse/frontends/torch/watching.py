"""Runs the original on a real call, and tells whether that had an effect which a capture would lose."""

from collections.abc import Callable, Sequence
from typing import Any

from snakefuse.frontends.torch.interception import intercepting
from snakefuse.frontends.torch.reads import Reads
from snakefuse.frontends.torch.recording import lasting
from snakefuse.frontends.torch.sandbox import Interceptor
from snakefuse.frontends.torch.storages import storage_of, written_by


def watch(model: Callable[..., Any], args: Sequence[Any], run: Callable[[], Any]) -> tuple[Any, str]:
    """What `run` returns as it calls the model, and the effect if there was one."""
    reads, written = Reads(), list[str]()

    def note_writes(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """To the tensors that the run has read from the model, by whatever view and in whatever mode."""
        for tensor in () if written else written_by(operator, args, kwargs):
            written.extend(reads.labels_by_storage.get(id(storage_of(tensor)), ()))
        return operator(*args, **kwargs)

    reads.note_call(model, args)
    with intercepting(reads), Interceptor(note_writes):
        result = run()
    names = [each.name for each in lasting(reads.changes())] + written
    return result, f"it changes `{names[0]}` as it runs" if names else reads.output
