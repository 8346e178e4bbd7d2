"""Takes from Triton's interpreter the work that changes no result, which is most of its time."""

from dataclasses import replace


def hasten():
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
