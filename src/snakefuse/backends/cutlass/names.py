"""The user names the struct and its tensors. Those names are the only text of theirs that is printed."""

import re

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename union unsigned using virtual void volatile wchar_t while xor
    xor_eq
"""
_IDENTIFIER = re.compile(r"(?!.*__)[A-Za-z][A-Za-z0-9_]*")
_TAKEN = re.compile(
    r"(output|Output|Formula)\d+|u?int\d+_t|ElementD|Tensors|TileShape|Tree|arguments|cute|cutlass|snakefuse|std"
)


def check_name(name: object, argument: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a str, got {type(name).__name__}")
    if not _IDENTIFIER.fullmatch(name):
        raise ValueError(
            f"{argument} must be a C++ identifier (an ASCII letter, then letters, digits and single underscores), "
            f"got {name!r}"
        )
    if name in _KEYWORDS.split() or _TAKEN.fullmatch(name):
        raise ValueError(f"{argument} cannot be {name!r}, which C++ or the header itself uses: choose another")
