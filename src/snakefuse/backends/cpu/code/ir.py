"""LLVM IR as text, written with Python's operators, `for` and `with`. Only numbers and fixed words get into it."""

import ctypes
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from snakefuse.backends.cpu.machine import Machine

ENTRY = "snakefuse_entry"
UNOPTIMISED = "noinline optnone"

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

_FLOATS = {"half": "f16", "float": "f32", "double": "f64"}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def suffix(self) -> str:
        """In an intrinsic's name."""
        return ("" if self.lanes == 1 else f"v{self.lanes}") + _FLOATS.get(self.element, self.element)


INDEX, FLOAT, POINTER, VOID = Type("i64"), Type("float"), Type("ptr"), Type("void")


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector. Integers are signed, and `//` and `%` truncate. A comparison with NaN is false."""

    function: "Function"
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use Function.when or Value.select")

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.function.constant(other, self.type)

    def _binary(self, on_integers: str, on_floats: str, other: Operand, element: str | None = None) -> "Value":
        op = on_floats if self.type.element in _FLOATS else on_integers
        result = Type(element or self.type.element, self.type.lanes)
        return self.function.assign(result, f"{op} {self}, {self.like(other).name}")

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("sdiv", "fdiv", other)

    def __mod__(self, other: Operand) -> "Value":
        return self._binary("srem", "frem", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and", "", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or", "", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary("xor", "", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("ashr", "", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._binary("icmp slt", "fcmp olt", other, "i1")

    def __le__(self, other: Operand) -> "Value":
        return self._binary("icmp sle", "fcmp ole", other, "i1")

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Value":
        return self.like(other) <= self

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.function.assign(self.type, f"fneg {self}") if self.type.element in _FLOATS else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.type.element in _FLOATS else self.at_least(-self)

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def equals(self, other: Operand) -> "Value":
        return self._binary("icmp eq", "fcmp oeq", other, "i1")

    def differs(self, other: Operand) -> "Value":
        """True for NaN."""
        return self._binary("icmp ne", "fcmp une", other, "i1")

    def select(self, chosen: Operand, other: Operand) -> "Value":
        """Two plain numbers are taken as fp32."""
        given = [each.type for each in (chosen, other) if isinstance(each, Value)]
        type = given[0] if given else Type("float", self.type.lanes)
        arms = (each if isinstance(each, Value) else self.function.constant(each, type) for each in (chosen, other))
        return self.function.assign(type, f"select {self}, {', '.join(map(str, arms))}")

    def at_most(self, limit: Operand) -> "Value":
        """It keeps its own NaN, as `at_least` does."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> "Value":
        return (self < limit).select(limit, self)

    def ceil_div(self, divisor: Index) -> "Value":
        return (self + divisor - 1) // divisor

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        """self × factor + addend, with one rounding where the machine can."""
        return self.intrinsic("fmuladd", factor, addend)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        return self.function.intrinsic(self.type, f"{name}.{self.type.suffix}", self, *map(self.like, others))

    def cast(self, op: str, element: str) -> "Value":
        type = Type(element, self.type.lanes)
        return self.function.assign(type, f"{op} {self} to {type}")

    def shuffle(self, other: "Value", picks: Sequence[int]) -> "Value":
        """Lanes of this vector and then `other`, by their number."""
        order = self.function.vector(picks, "i32")
        return self.function.assign(Type(self.type.element, len(picks)), f"shufflevector {self}, {other}, {order}")

    def splat(self) -> "Value":
        type = Type(self.type.element, self.function.lanes)
        first = self.function.assign(type, f"insertelement {type} poison, {self}, i32 0")
        return first.shuffle(first, [0] * type.lanes)

    def reduce(self, op: str) -> "Value":
        """Of integer lanes."""
        return self.function.intrinsic(Type(self.type.element), f"vector.reduce.{op}.{self.type.suffix}", self)

    def total(self) -> "Value":
        """Of the lanes, in pairs."""
        vector = self
        while (half := vector.type.lanes // 2) > 1:
            vector = vector.shuffle(vector, range(half)) + vector.shuffle(vector, range(half, 2 * half))
        first, second = (self.function.assign(FLOAT, f"extractelement {vector}, i32 {lane}") for lane in (0, 1))
        return first + second


class Function:
    """A module's one function. Its parameters are 64-bit integers, addresses among them, and it returns nothing."""

    def __init__(self, machine: Machine, parameter_count: int, is_optimised: bool = True) -> None:
        self.machine, self.lanes = machine, machine.lanes
        # No builtins, or LLVM would turn loops into calls of memset, which nothing here links to.
        self._attributes = 'nounwind "no-builtins"' + ("" if is_optimised else f" {UNOPTIMISED}")
        self.parameters = [Value(self, INDEX, f"%p{index}") for index in range(parameter_count)]
        self._lines: list[str] = []
        self._slots: list[str] = []
        self._declarations: dict[str, None] = {}

    def __str__(self) -> str:
        header = f"define void @{ENTRY}({', '.join(map(str, self.parameters))}) {self._attributes} {{"
        return "\n".join([*self._declarations, header, *self._slots, *self._lines, "ret void", "}"])

    def write(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, type: Type, instruction: str) -> Value:
        value = Value(self, type, f"%v{len(self._lines)}")
        self.write(instruction if type == VOID else f"{value.name} = {instruction}")
        return value

    def constant(self, number: float, type: Type = INDEX) -> Value:
        if type.element in _FLOATS:
            word = "0x" + struct.pack(">d", ctypes.c_float(number).value).hex()
        else:
            word = str(int(number))
        return Value(self, type, word if type.lanes == 1 else f"<{', '.join([f'{type.element} {word}'] * type.lanes)}>")

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number)

    def vector(self, numbers: Sequence[int], element: str) -> Value:
        return Value(self, Type(element, len(numbers)), f"<{', '.join(f'{element} {each:d}' for each in numbers)}>")

    def filled(self, number: float) -> Value:
        return self.constant(number, Type("float", self.lanes))

    def first_lanes(self, count: Value) -> Value:
        """A mask."""
        return self.vector(range(self.lanes), "i32") < count.at_most(self.lanes).cast("trunc", "i32").splat()

    def intrinsic(self, result: Type, name: str, *arguments: Value) -> Value:
        self._declarations[f"declare {result} @llvm.{name}({', '.join(str(each.type) for each in arguments)})"] = None
        return self.assign(result, f"call {result} @llvm.{name}({', '.join(map(str, arguments))})")

    def call(self, address: Value, arguments: Iterable[Index]) -> None:
        """Another function of this kind."""
        listed = ", ".join(str(self.index(each)) for each in arguments)
        self.write(f"call void {address.cast('inttoptr', 'ptr').name}({listed})")

    def variable(self, initial: Value) -> "Variable":
        slot = Value(self, POINTER, f"%s{len(self._slots)}")
        self._slots.append(f"{slot.name} = alloca {initial.type}")
        return Variable(slot, initial)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"if{len(self._lines)}"
        self.write(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.write(f"br label %{label}.end\n{label}.end:")

    def return_if(self, condition: Value) -> None:
        label = f"return{len(self._lines)}"
        self.write(f"br {condition}, label %{label}, label %{label}.end\n{label}:\nret void\n{label}.end:")

    @contextmanager
    def repeat(self, counter: "Variable", stop: Index) -> Iterator[Value]:
        """While the counter is below `stop`. The block gets its value, and must change it."""
        label = f"loop{len(self._lines)}"
        self.write(f"br label %{label}\n{label}:")
        current = counter.get()
        self.write(f"br {current < stop}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield current
        self.write(f"br label %{label}\n{label}.end:")

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """A loop in the kernel: Python runs its body once."""
        counter = self.variable(self.index(start))
        with self.repeat(counter, stop) as current:
            yield current
            counter.set(current + step)


class Variable:
    """A value that loops and branches change. LLVM keeps it in a register."""

    def __init__(self, slot: Value, initial: Value) -> None:
        self._slot, self._type = slot, initial.type
        self.set(initial)

    def get(self) -> Value:
        return self._slot.function.assign(self._type, f"load {self._type}, {self._slot}")

    def set(self, value: Value) -> None:
        self._slot.function.write(f"store {value}, {self._slot}")
