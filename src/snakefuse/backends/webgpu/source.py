"""From what a shader depends on to its WGSL. The files in wgsl/ are Jinja templates, whose statements follow `//%`."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

from snakefuse import forks
from snakefuse.expr.program import ARITY, Node, Program
from snakefuse.expr.render import Language, name_of
from snakefuse.geometry import ceil_div

# WebGPU's default limits.
MAX_BINDINGS = 8
WORKGROUP_BYTES = 16384

_BUILT_IN = {
    **{op: f"{op}({{0}})" for op in ("abs", "floor", "round")},
    **{op: f"{{0}} {sign} {{1}}" for op, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()},
    "neg": "-{0}",
    "detach": "{0}",
}
# The rest are numbers.wgsl's, on each lane.
_LANEWISE = {op: f"{op}_of_quad({', '.join(f'{{{index}}}' for index in range(count))})" for op, count in ARITY.items()}
WGSL = Language("let {name} = {value};", _LANEWISE | _BUILT_IN)


class BoundTensor(NamedTuple):
    name: str
    dtype: str
    is_half: bool
    is_vector: bool  # a quad is one aligned access
    is_splat: bool  # its columns are all the same
    is_written: bool
    binding: int


class Binding(NamedTuple):
    is_written: bool
    element: str

    @property
    def access(self) -> str:
        return "read_write" if self.is_written else "read"


class PrintedProgram(NamedTuple):
    """What program.wgsl is filled with."""

    lanewise: tuple[tuple[str, str], ...]  # the primitives that it needs, with their arguments' names
    hoisted: tuple[str, ...]
    handed_on: tuple[str, ...]
    per_row: tuple[str, ...]
    results: tuple[str, ...]
    takes_seed: bool


class Shader(NamedTuple):
    """It holds no size and no constant, so a new length or a new value compiles nothing."""

    template: str
    settings: tuple[tuple[str, Any], ...]
    program: PrintedProgram
    tensors: tuple[BoundTensor, ...]
    bindings: tuple[Binding, ...]
    numbers: tuple[tuple[str, str], ...]  # the names and types of its other parameters
    constant_quads: int
    table_rows: int
    is_ragged: bool


@lru_cache(maxsize=1024)
def print_program(program: Program, varying_slots: frozenset[int], takes_seed: bool) -> PrintedProgram:
    """The operands in `varying_slots` change from row to row. A seed is an operand 0 that the kernel computes."""
    nodes = list(enumerate(program.nodes))
    varying = program.dependents([0, *(at for at, node in nodes if node.op == "load" and node.slot in varying_slots)])
    results = [output.node for output in program.outputs]
    needed = {*results, *(arg for at in varying for arg in program.nodes[at].args)}

    def leaf(node: Node) -> str:
        if node.op == "const":
            return f"vec4f(params.constants[{node.slot // 4}][{node.slot % 4}])"
        if node.op == "load":
            return "seed" if takes_seed and node.slot == 0 else f"load_operand{node.slot}(at)"
        return "input"

    ops = sorted({node.op for _, node in nodes if node.args} - _BUILT_IN.keys())
    return PrintedProgram(
        lanewise=tuple((op, "abc"[: ARITY[op]]) for op in ops),
        hoisted=tuple(WGSL.render(program, leaf, (at for at, _ in nodes if at not in varying))),
        handed_on=tuple(map(name_of, sorted(needed - varying))),
        per_row=tuple(WGSL.render(program, leaf, varying)),
        results=tuple(map(name_of, results)),
        takes_seed=takes_seed,
    )


def constant_quads(program: Program) -> int:
    return max(1, ceil_div(len(program.constants), 4))


def source_of(shader: Shader) -> str:
    source: str = _templates().get_template(f"{shader.template}.wgsl").render(shader._asdict() | dict(shader.settings))
    return source


@cache
def _templates() -> Any:
    with forks.postponed:
        import jinja2

    loader = jinja2.PackageLoader(__package__, "wgsl")
    return jinja2.Environment(
        loader=loader, line_statement_prefix="//%", undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    )
