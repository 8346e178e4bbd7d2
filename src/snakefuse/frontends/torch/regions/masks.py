"""Works out what an attention mask means from its values."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.ops.attention import UNBOUNDED
from snakefuse.ir.types import require

_MASKED = -1e4  # or less: models also write -1e9, or their dtype's least value
_FEWEST_ROWS, _LARGEST_CONSTANT = 96, 2048


class Mask(NamedTuple):
    past: int
    future: int
    slopes: Tensor | None  # ALiBi's, one for each head
    block: int = 1


def read_mask(bias_at: Callable[[int], Tensor], constants: list[int], heads: int) -> Mask:
    """`bias_at` gives what is added to the scores of at least so many rows. It was made with these constants, so past
    twice the largest of them it has nothing new to show."""
    largest = max(constants, default=0)
    require(largest <= _LARGEST_CONSTANT, f"its mask may change at {largest} rows, which is too far out to check")
    bias = bias_at(max(_FEWEST_ROWS, 2 * largest + 3))
    rows = bias.shape[-1]
    require(bias.shape[-2] == rows, "its mask is not one of queries by keys")
    bias = bias[(None,) * (4 - bias.dim())]
    is_seen = bias > _MASKED
    pattern, queries = is_seen[0, 0], torch.arange(rows, device="cpu")[:, None]
    changes = (pattern[1:] != pattern[:-1]).any(1).nonzero().flatten()  # a block's rows see the same keys
    block = int(changes.diff().min()) if len(changes) > 1 else 1
    last_block = (rows - 1) // block * block
    past, future = last_block - int(pattern[-1].int().argmax()), int(pattern[0].sum()) - block
    ahead = queries.T - queries
    in_block = ahead + queries % block
    is_a_window = min(past, future) >= 0 and bool(
        (is_seen == ((in_block >= -past) & (in_block < block + future))).all()
    )
    require(is_a_window, "its mask is no window around each query, or around each block of them")

    # Softmax takes no notice of what is added to a whole row.
    bias = torch.where(is_seen, bias - bias.diagonal(dim1=2, dim2=3)[..., None], 0)
    slopes = -bias[0, :, -1, -1 - past] / past if past else -bias[0, :, 0, future] / max(future, 1)
    linear = torch.where(is_seen, -slopes[:, None, None] * ahead.abs(), 0)
    require(torch.allclose(bias, linear, rtol=1e-5, atol=1e-4), "its bias does not grow evenly with the distance")
    past, future = UNBOUNDED if past == last_block else past, UNBOUNDED if future == rows - block else future
    return Mask(past, future, slopes.expand(heads).clone() if slopes.any() else None, block)


def as_bias(mask: Tensor | None, is_causal: bool, rows: int) -> Tensor:
    """From the arguments of `scaled_dot_product_attention`."""
    bias = torch.zeros(rows, rows, device="cpu")
    if mask is not None:
        bias = bias + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    return bias + torch.full((rows, rows), -math.inf, device="cpu").triu(1) if is_causal else bias
