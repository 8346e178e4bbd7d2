"""What every entry point begins with: one of these, as it is launched with programmatic dependent launch or without."""

import triton
import triton.language as tl


@triton.jit
def follow_previous_kernel() -> None:
    """This block may have started while the kernel before it drains. The next kernel may do so in its turn."""
    # Triton 3.4's own gdc_wait does not compile. Inline assembly must have a result, which a comment names.
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def start_at_once() -> None:
    pass
