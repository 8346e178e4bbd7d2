"""`get_include` and `to_cutlass`: epilogues for kernels that users write with CUTLASS."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from snakefuse.backends.cuda_language import INCLUDE
from snakefuse.backends.cutlass.epilogue import TYPES, Access, Epilogue, Field
from snakefuse.backends.cutlass.names import check_name
from snakefuse.backends.cutlass.source import header
from snakefuse.expr.program import parse
from snakefuse.expr.trace import Frame
from snakefuse.ops.activation import trace_function
from snakefuse.ops.fusion import Pointwise
from snakefuse.ops.shapes import Shape, check_broadcasts


def get_include() -> str:
    """The folder that holds `snakefuse/snake.hpp`, for a C++ compiler's include path."""
    return str(INCLUDE)


def to_cutlass(
    epilogue: Pointwise,
    shape: Sequence[int],
    tensors: Mapping[str, Tensor] | None = None,
    *,
    dtype: torch.dtype = torch.float16,
    channel_dim: int = -1,
    name: str = "FusedEpilogue",
) -> str:
    """The text of a C++ header whose struct `name` holds `epilogue` as functors and an SM90 epilogue visitor tree.

    The epilogue is traced on an argument of `shape` and `dtype`. Its channel axis is CUTLASS's N: the last for a
    matmul's ([L,] M, N), and `channel_dim=-2` for a convolution's ([B,] C, T). Sizes only tell how each tensor
    broadcasts, so the header serves any M, N and L.

    `tensors` names each tensor that the epilogue reads. They become the fields of the struct's `Tensors`, in this
    order; their values are not exported. The first output is D, and the others follow as `output1`, `output2`, ...
    """
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function or a FusedActivation, got {type(epilogue).__name__}")
    check_name(name, "name")
    frame = _frame(shape, dtype, channel_dim)
    named = _checked(tensors)
    traced = trace_function(epilogue, frame, "epilogue")
    program = parse(traced.text)

    reads: dict[str, dict[int, Shape]] = {key: {} for key in named}
    for slot in (node.slot for node in program.nodes if node.op == "load"):
        operand = traced.operands[slot]
        check_broadcasts(operand, frame.shape, "epilogue")
        reads[_key_of(operand, named)][slot] = _sizes(operand, frame)
    loads = tuple(_field(key, tensor, reads[key]) for key, tensor in named.items())
    return header(Epilogue(name, program, dtype, loads))


def _frame(shape: Sequence[int], dtype: torch.dtype, channel_dim: int) -> Frame:
    if not isinstance(shape, Sequence) or not all(isinstance(size, int) for size in shape):
        got = repr(shape) if isinstance(shape, (Sequence, int)) else type(shape).__name__
        raise TypeError(f"shape must be a sequence of integers, such as (128, 64) or y.shape, got {got}")
    shape, rank = tuple(shape), len(shape)
    if rank not in (2, 3):
        raise ValueError(f"shape must have two axes, or a batch axis and two more, as CUTLASS's D has; got {shape}")
    if min(shape[-2:]) < 2 or shape[0] < 1:
        raise ValueError(
            f"shape must have at least one item of 2 rows and 2 columns, to tell the broadcasts apart; got {shape}"
        )
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}")
    if not isinstance(channel_dim, int) or channel_dim not in (-1, -2, rank - 1, rank - 2):
        raise ValueError(f"channel_dim must be one of the last two axes, -1 or -2, got {channel_dim!r}")
    return Frame(shape, dtype, torch.device("cpu"), channel_dim % rank)


def _checked(tensors: Mapping[str, Tensor] | None) -> Mapping[str, Tensor]:
    if tensors is None:
        return {}
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, as {{'alpha': alpha}} does, got {type(tensors).__name__}")
    for key, tensor in tensors.items():
        check_name(key, "a key of tensors")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensors[{key!r}] must be a tensor, got {type(tensor).__name__}; numbers need no name")
        if tensor.dtype not in TYPES or tensor.layout != torch.strided:
            raise TypeError(
                f"tensors[{key!r}] must be dense, with one of the dtypes {', '.join(map(str, TYPES))}; "
                f"got {tensor.dtype} and {tensor.layout}"
            )
    return tensors


def _key_of(operand: Tensor, tensors: Mapping[str, Tensor]) -> str:
    """An operand is a named tensor if they differ only by axes of size 1, as `alpha[:, None]` and `alpha` do."""
    for key, tensor in tensors.items():
        if operand.layout == torch.strided and _elements(operand) == _elements(tensor):
            return key
    raise ValueError(
        f"the epilogue reads a {operand.dtype} tensor of shape {tuple(operand.shape)} that is not in tensors, which "
        f"has {list(tensors)}: add it. If the epilogue makes it from other tensors, as alpha.exp(), a * b or a slice "
        "does, make it beforehand and name the result"
    )


def _elements(tensor: Tensor) -> tuple[object, ...]:
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
    return tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), axes


def _sizes(operand: Tensor, frame: Frame) -> Shape:
    """Along M, N and L."""
    *_, items, second_last, last = 1, 1, 1, *operand.shape
    channels_are_last = frame.channel_axis == len(frame.shape) - 1
    return (second_last, last, items) if channels_are_last else (last, second_last, items)


def _field(key: str, tensor: Tensor, reads: Mapping[int, Shape]) -> Field:
    if not reads:
        raise ValueError(f"no output depends on tensors[{key!r}], or it has another name too: leave it out")
    (rows, columns, _), *others = set(reads.values())
    if others:
        raise ValueError(
            f"the epilogue broadcasts tensors[{key!r}] along different axes: give each use its own copy and name"
        )
    return Field(key, tensor.dtype, Access.to_read(rows, columns), tuple(reads))
