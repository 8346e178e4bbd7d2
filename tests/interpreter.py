"""Takes from Triton's interpreter the work that changes no result, which is most of its time."""

from dataclasses import replace
from functools import cache


def hasten():
    import triton.language as tl
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, for an assertion that it then skips.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language again at every call of a device function. Once for each module and launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        module = id(function.__globals__)
        if module not in patched:
            patched[module] = patch(function)
        return patched[module]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh

    # For every value, it works out again all that follows from the value's type.
    describe_block, describe_value, blocks, values = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def describe_block_once(block, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in blocks:
            describe_block(block, element_ty, shape)
            blocks[key] = vars(block).copy()
        vars(block).update(blocks[key])

    def describe_value_once(value, handle, type):
        if type.name not in values:
            describe_value(value, handle, type)
            values[type.name] = vars(value) | {"handle": None}
        vars(value).update(values[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = describe_block_once, describe_value_once
    numpy_type_of = interpreter._get_np_dtype
    of_scalar = cache(numpy_type_of)
    interpreter._get_np_dtype = lambda kind: (of_scalar if type(kind) is tl.dtype else numpy_type_of)(kind)
