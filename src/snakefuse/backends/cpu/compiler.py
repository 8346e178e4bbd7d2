"""From IR to the address of machine code, through llvmlite and the cache on disk. Code is never unloaded."""

import hashlib
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

from snakefuse import cache as disk
from snakefuse import debug, forks
from snakefuse.backends.cpu import machine as machines
from snakefuse.backends.cpu.code.ir import ENTRY, UNOPTIMISED, Function
from snakefuse.backends.cpu.machine import Machine

_OLDEST_LLVM = 20
_addresses: dict[Hashable, int] = {}
_lock = forks.postponed  # LLVM takes one thread at a time, and a child must not inherit it in the middle of its work


@cache
def fault() -> str | None:
    try:
        with _lock:
            llvm = _llvm()
            if llvm.llvm_version_info[0] < _OLDEST_LLVM:
                return f"it needs llvmlite 0.45 or newer, and this one has LLVM {llvm.llvm_version_info[0]}"
            llvm.check_jit_execution()
            machines.host()
            _engine()
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return f"llvmlite is missing or does not work: {error}".splitlines()[0]
    return None


def address_of(write: Callable[..., Function], machine: Machine, *arguments: Hashable) -> int:
    """Of the function `write(machine, *arguments)`."""
    key = (write, machine, *arguments)
    if key not in _addresses:
        with _lock:
            _addresses[key] = _load(str(write(machine, *arguments)), machine)
    return _addresses[key]


def compile_object(text: str, machine: Machine, triple: str) -> bytes:
    module, target = optimised(text, machine, triple)
    return bytes(target.emit_object(module))


def optimised(text: str, machine: Machine, triple: str) -> tuple[Any, Any]:
    """LLVM's module, and the target that emits it."""
    is_left_alone = UNOPTIMISED in text
    llvm, target = _llvm(), _target(triple, machine.processor, 0 if is_left_alone else 2)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    if is_left_alone:
        return module, target
    # The code comes vectorised, unrolled and hoisted. LLVM's standard pipelines take longer and gain nothing on it.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module, target


@cache
def _load(text: str, machine: Machine) -> int:
    debug.show_source("cpu", ".ll", text)
    llvm = _llvm()
    triple = llvm.get_process_triple()
    key = str(llvm.llvm_version_info), triple, machine.processor, text
    name = f"{ENTRY}_{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
    code = disk.fetch("cpu", key, partial(compile_object, text.replace(ENTRY, name), machine, triple))
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(name)
    if not address:
        raise RuntimeError("llvmlite compiled a kernel, but cannot find it")
    return address


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def _target(triple: str, processor: str, level: int) -> Any:
    return _llvm().Target.from_triple(triple).create_target_machine(cpu=processor, opt=level, jit=True)


@cache
def _engine() -> Any:
    """It only links and loads."""
    llvm = _llvm()
    target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), target)
