"""What the recorder learns from, and does to, the bytecode of a model's functions. Where it is not as expected, as in
another version of Python, nothing is learnt or done, and more of the model stays in torch."""

import builtins
import dis
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, repeat, takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor

from snakefuse.frontends.torch.interception import is_recording
from snakefuse.frontends.torch.symbols import Symbol

_GIVE_NOTHING = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "POP_TOP", "PRECALL")  # they put no result on the stack


def guards_a_raise(frame: FrameType, answer: bool) -> bool:
    """Whether the comparison that the frame is making would lead straight to a `raise` with the other answer."""
    return _guards_a_raise(frame.f_code, frame.f_lasti, answer)


@lru_cache(1024)
def _guards_a_raise(code: CodeType, offset: int, answer: bool) -> bool:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    jump = next(each for each in instructions if each.offset > offset)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return False
    start = jump.offset + 1 if jump.opname.endswith("IF_TRUE") == answer else jump.argval
    names = (each.opname for each in instructions if each.offset >= start)
    return next(name for name in names if "JUMP" in name or "RETURN" in name or "RAISE" in name) == "RAISE_VARARGS"


def is_called(steps: Sequence[dis.Instruction], index: int) -> bool:
    """Whether the variable that this instruction loads is called. It follows one path until the value is taken.

    A call's result takes the place of what it called, and from Python 3.11 on also that of a null beside it.
    """
    if sys.version_info >= (3, 13) and steps[index + 1].opname == "PUSH_NULL":  # until then, the null came first
        index += 1
    call, left = ("CALL", -1) if sys.version_info >= (3, 11) else ("CALL_FUNCTION", 0)
    above, resume = 0, 0
    for step in (each for each in steps[index + 1 :] if each.offset >= resume):
        jumps = step.opname in ("JUMP_FORWARD", "JUMP_ABSOLUTE", "FOR_ITER")
        above += dis.stack_effect(step.opcode, step.arg, jump=jumps)
        resume = step.argval if jumps else resume
        if above < 0 or (above == 0 and "JUMP" not in step.opname and step.opname not in _GIVE_NOTHING):
            return above == left and step.opname.startswith(call)
    return False


@contextmanager
def keeping_symbols(functions: Collection[FunctionType]) -> Iterator[None]:
    """Python makes sure that `int(size)`, `len(tensor)` and `range` give plain numbers. Meanwhile these functions call
    stand-ins, which keep a size's symbol. For any other argument, and in any other thread, they are the same."""
    codes = {each: each.__code__ for each in functions}
    try:
        for function, code in codes.items():
            names = (_stand_in(code, name) if name not in function.__globals__ else name for name in code.co_names)
            function.__code__ = code.replace(co_names=tuple(names))
        yield
    finally:
        for function, code in codes.items():
            function.__code__ = code


def _stand_in(code: CodeType, name: str) -> str:
    """The name itself, unless all that the code does with it is to call it."""
    if name not in _STAND_INS:
        return name
    steps = list(dis.get_instructions(code))
    uses = [index for index, each in enumerate(steps) if each.opcode in dis.hasname and each.argval == name]
    if not all(steps[index].opname == "LOAD_GLOBAL" and is_called(steps, index) for index in uses):
        return name
    setattr(builtins, alias := f"<snakefuse {name}>", _STAND_INS[name])  # for good: another thread may be in that code
    return alias


def _int(*args: Any, **kwargs: Any) -> Any:
    return args[0].notebook.compute(int, args[0]) if args and isinstance(args[0], Symbol) else int(*args, **kwargs)


def _len(value: Any) -> Any:
    return value.size(0) if is_recording() and isinstance(value, Tensor) and value.dim() else len(value)


def _range(*args: Any) -> Any:
    """A loop that steps by a size, as over chunks of which there is just one, turns as often at any length."""
    if len(args) != 3 or not isinstance(args[2], Symbol) or args[2].value <= 0:
        return range(*args)
    start, stop, step = args
    return [*takewhile(lambda each: each < stop, accumulate(repeat(step), initial=start))]


_STAND_INS = {"int": _int, "len": _len, "range": _range}
