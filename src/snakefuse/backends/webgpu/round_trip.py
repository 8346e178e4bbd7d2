"""A single operator on CPU tensors: they go up to the adapter, and its outputs come back."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.memory import Array, Scratch, Span, host_bytes, stored_dtype, triple, upload

Record = Callable[[Commands, Array, Sequence[Array], Sequence[Array]], None]  # on x, the operands and the outputs


def round_trip(
    gpu: Gpu, record: Record, inputs: Sequence[Tensor], outputs: Sequence[Tensor], weights: Sequence[Array] = ()
) -> None:
    """All are (items, rows, columns), and the first input is x. `weights` go before the other operands."""
    commands = Commands(Scratch(gpu))
    x, *operands = upload(gpu, inputs)
    arrays = [
        commands.scratch.array(("output", index), triple(each.shape), stored_dtype(each.dtype))
        for index, each in enumerate(outputs)
    ]
    record(commands, x, [*weights, *operands], arrays)

    *starts, size = accumulate((each.memory.size for each in arrays), initial=0)
    data, placed = host_bytes(size), list(zip(arrays, starts, strict=True))
    commands.submit(data, [(Span(array.memory, 0, array.memory.size), start) for array, start in placed])
    for output, (array, start) in zip(outputs, placed, strict=True):
        output.copy_(array.within(data[start:]))
