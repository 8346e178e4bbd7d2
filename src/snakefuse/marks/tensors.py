"""A mark that moves when torch counts a write to a tensor, or when the tensor gets other memory or another layout.

It reads the words that hold these in torch's C++ objects. Which words they are is found by trying each change.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.marks.words import WORD, Mark, read_words, words_at

# As many words as each of these objects has at least. The first two are its class and its counts of references.
_PYTHON_WORDS, _TENSOR_WORDS, _STORAGE_WORDS, _COUNTER_WORDS = 4, 22, 6, 3


class _Places(NamedTuple):
    """Of words in their objects."""

    tensor: int  # in the Python object: the pointer to the TensorImpl, which `swap_tensors` replaces
    layout: list[int]  # in that: the storage, the offset, the sizes, the strides and the dtype
    counter: int  # in that: the pointer to the version counter
    version: int  # in the counter
    memory: int  # in the StorageImpl: the pointer that `share_memory_` replaces


def tensors_mark(tensors: Sequence[Tensor]) -> Mark:
    """The caller keeps them alive, and a detached alias of each, which holds its storage and its counter."""
    places = _places()
    return object if places is None else _untried_mark(tensors, places)


def _untried_mark(tensors: Sequence[Tensor], places: _Places) -> Mark:
    def addresses(tensor: Tensor) -> Iterator[int]:
        yield from (tensor._cdata + WORD * each for each in (*places.layout, places.counter))
        yield tensor.untyped_storage()._cdata + WORD * places.memory
        if not tensor.is_inference():
            yield _words_of(tensor)[places.counter] + WORD * places.version

    pointers = words_at([id(each) + WORD * places.tensor for each in tensors])
    insides, first = words_at([address for each in tensors for address in addresses(each)]), pointers()
    return lambda: insides() if pointers() == first else object()


@cache
def _places() -> _Places | None:
    with suppress(ValueError), torch.inference_mode(False):  # a word is not where it was looked for
        places = _find_places()
        for change in (Tensor.neg_, _move_storage, *map(_as_data, _VIEWS)):
            tensor = _trial()
            alias, mark = tensor.detach(), _untried_mark([tensor], places)
            before = mark()
            change(tensor)
            if mark() == before:
                return None
            del alias
        return places
    return None


def _find_places() -> _Places:
    tensor = _trial()
    kin = [tensor, tensor.detach(), tensor.data, tensor.data]  # the first two share a counter
    ours, *others = map(_words_of, kin)
    pairs = enumerate(zip(ours, *others, strict=True))
    (counter,) = (
        place for place, words in pairs if place > 1 and words[0] == words[1] and len(set(words)) == 3 and all(words)
    )
    before = read_words(ours[counter], _COUNTER_WORDS)
    tensor.neg_()
    (version,) = _differing(before, read_words(ours[counter], _COUNTER_WORDS))

    layout: set[int] = set()
    for view in _VIEWS:
        before = _words_of(other := _trial())
        _as_data(view)(other)
        layout.update(_differing(before, _words_of(other)))
    return _Places(
        read_words(id(tensor), _PYTHON_WORDS).index(tensor._cdata),
        sorted(layout),
        counter,
        version,
        read_words(tensor.untyped_storage()._cdata, _STORAGE_WORDS).index(tensor.data_ptr()),
    )


_VIEWS: tuple[Callable[[Tensor], Tensor], ...] = (
    Tensor.clone,
    Tensor.flatten,
    lambda tensor: tensor[1:, 1:, 1:, 1:, 1:],
    lambda tensor: tensor.permute(1, 2, 3, 4, 0),
    lambda tensor: tensor.view(torch.int32),
)


def _as_data(view: Callable[[Tensor], Tensor]) -> Callable[[Tensor], None]:
    return lambda tensor: setattr(tensor, "data", view(tensor.data))


def _move_storage(tensor: Tensor) -> None:
    tensor.untyped_storage().resize_(2 * tensor.nbytes)


def _trial() -> Tensor:
    """With as many axes as a TensorImpl holds within itself."""
    return torch.ones(2, 2, 2, 2, 2, dtype=torch.float32, device="cpu")


def _words_of(tensor: Tensor) -> list[int]:
    return read_words(tensor._cdata, _TENSOR_WORDS)


def _differing(before: list[int], after: list[int]) -> list[int]:
    return [place for place in range(2, len(before)) if before[place] != after[place]]
