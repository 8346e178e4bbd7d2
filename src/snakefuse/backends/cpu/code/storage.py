"""Memory: pointers, and each dtype's way to and from fp32."""

from dataclasses import dataclass

import torch

from snakefuse.backends.cpu.code.ir import INDEX, POINTER, VOID, Index, Type, Value

ELEMENTS = {
    **dict.fromkeys([torch.bool, torch.uint8, torch.int8], "i8"),
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.int16], "i16"),
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
}


@dataclass(frozen=True)
class Pointer:
    """It counts in elements. Lanes that a mask leaves out touch no memory, and read as zero."""

    value: Value
    element: str

    @staticmethod
    def to(address: Value, element: str = "float") -> "Pointer":
        return Pointer(address.cast("inttoptr", "ptr"), element)

    @property
    def address(self) -> Value:
        return self.value.cast("ptrtoint", "i64")

    def __add__(self, offset: Index) -> "Pointer":
        """A vector of offsets gives a vector of pointers."""
        f = self.value.function
        index = f.index(offset)
        moved = f.assign(Type("ptr", index.type.lanes), f"getelementptr {self.element}, {self.value}, {index}")
        return Pointer(moved, self.element)

    def opaque(self) -> "Pointer":
        """The same, but LLVM cannot tell how a loop moves it. Otherwise it gives each address at a run-time distance
        from this one a counter of its own, which is slow to compile and overflows the registers."""
        return Pointer(self.value.function.assign(POINTER, f"freeze {self.value}"), self.element)

    def __getitem__(self, offset: Index) -> Value:
        return self.value.function.assign(Type(self.element), f"load {self.element}, {(self + offset).value}, align 1")

    def load(self, mask: Value | None = None) -> Value:
        """A vector."""
        f = self.value.function
        type = Type(self.element, f.lanes)
        if mask is None and self.value.type == POINTER:
            return f.assign(type, f"load {type}, {self.value}, align 1")
        name, *arguments = self._masked("load", "gather", mask)
        return f.intrinsic(type, name, *arguments, f.constant(0, type))

    def store(self, value: Value, mask: Value | None = None) -> None:
        f = self.value.function
        if mask is None and self.value.type == POINTER:
            f.write(f"store {value}, {self.value}, align 1")
        else:
            name, *arguments = self._masked("store", "scatter", mask)
            f.intrinsic(VOID, name, value, *arguments)

    def _masked(self, adjacent: str, scattered: str, mask: Value | None) -> tuple[str, Value, Value, Value]:
        """In the form of LLVM 20, which later versions upgrade as they parse it."""
        f = self.value.function
        data = Type(self.element, f.lanes).suffix
        name = f"{adjacent}.{data}.p0" if self.value.type == POINTER else f"{scattered}.{data}.v{f.lanes}p0"
        alignment = f.constant({"float": 4, "double": 8}.get(self.element) or int(self.element[1:]) // 8, Type("i32"))
        return f"masked.{name}", self.value, alignment, f.constant(1, Type("i1", f.lanes)) if mask is None else mask

    def prefetch(self) -> None:
        """Into the second-level cache. Any address will do: a prefetch never faults."""
        f = self.value.function
        f.intrinsic(VOID, "prefetch.p0", self.value, *(f.constant(each, Type("i32")) for each in (0, 2, 1)))

    def fetch_add(self, amount: Index) -> Value:
        f = self.value.function
        return f.assign(INDEX, f"atomicrmw add {self.value}, {f.index(amount)} monotonic")


def widen(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return stored
    if dtype == torch.float64:
        return stored.cast("fptrunc", "float")
    if dtype == torch.bfloat16:
        return (stored.cast("zext", "i32") << 16).cast("bitcast", "float")
    if dtype == torch.float16:
        is_native = stored.function.machine.is_modern
        return stored.cast("bitcast", "half").cast("fpext", "float") if is_native else _from_half(stored)
    return stored.cast("sitofp" if dtype.is_signed else "uitofp", "float")


def narrow(value: Value, dtype: torch.dtype) -> Value:
    """To the nearest float, ties to even; towards zero for an integer."""
    if dtype == torch.float32:
        return value
    if dtype == torch.bfloat16:
        bits = value.cast("bitcast", "i32")
        return value.differs(value).select(0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).cast("trunc", "i16")
    if dtype == torch.float16:
        is_native = value.function.machine.is_modern
        return value.cast("fptrunc", "half").cast("bitcast", "i16") if is_native else _to_half(value)
    if dtype == torch.float64:
        return value.cast("fpext", "double")
    if dtype == torch.bool:
        return value.differs(0).cast("zext", "i8")
    whole = value.cast("fptosi", "i64")
    whole = value.function.assign(whole.type, f"freeze {whole}")  # out of range it is some number, and not undefined
    return whole if dtype == torch.int64 else whole.cast("trunc", ELEMENTS[dtype])


def rounded(value: Value, dtype: torch.dtype) -> Value:
    return widen(narrow(value, dtype), dtype)


def _from_half(stored: Value) -> Value:
    """Without the instruction, LLVM would call a library that may not be there."""
    bits = stored.cast("zext", "i32")
    size = bits & 0x7FFF
    subnormal = (size.cast("sitofp", "float") * 2.0**-24).cast("bitcast", "i32")
    normal = (size << 13) + (size >= 0x7C00).select(size.like(224 << 23), 112 << 23)
    return ((size < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).cast("bitcast", "float")


def _to_half(value: Value) -> Value:
    size = abs(value).at_most(65536.0)  # which becomes infinity
    bits = size.cast("bitcast", "i32")
    subnormal = (size + 0.5).cast("bitcast", "i32") - (126 << 23)  # beside 0.5, fp32 counts in steps of 2⁻²⁴
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    magnitude = value.differs(value).select(0x7E00, (size < 2.0**-14).select(subnormal, normal))
    return (magnitude | value.cast("bitcast", "i32") >> 16 & 0x8000).cast("trunc", "i16")
