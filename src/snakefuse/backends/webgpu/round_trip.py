"""A single operator on CPU tensors: they go up to the adapter, and its outputs come back."""

from collections.abc import Callable, Sequence

from torch import Tensor

from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.memory import Array, Scratch, Span, stored_dtype, triple, upload

Record = Callable[[Commands, Array, Sequence[Array], Sequence[Array]], None]  # on x, the operands and the outputs


def round_trip(gpu: Gpu, record: Record, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """All are (items, rows, columns), and the first input is x."""
    commands = Commands(Scratch(gpu))
    x, *operands = upload(gpu, inputs)
    arrays = [
        commands.scratch.array(("output", index), triple(each.shape), stored_dtype(each.dtype))
        for index, each in enumerate(outputs)
    ]
    record(commands, x, operands, arrays)

    data = commands.submit([Span(each.memory, 0, each.memory.size) for each in arrays])
    for output, array, part in zip(outputs, arrays, data.split([each.memory.size for each in arrays]), strict=True):
        output.copy_(array.within(part))
