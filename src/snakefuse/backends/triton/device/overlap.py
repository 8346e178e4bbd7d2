"""What every entry point begins with: one of these, as it is launched with programmatic dependent launch or without."""

import triton
import triton.language as tl


@triton.jit
def follow_previous_kernel() -> None:
    """This block may have started while the kernel before it drains. The next kernel may do so in its turn."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def start_at_once() -> None:
    pass
