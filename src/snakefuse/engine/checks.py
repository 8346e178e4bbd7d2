"""What every call checks: that the model is as it was captured, and that fp16 has held the input.

On a CUDA GPU the checks run while the call's kernels do, and its result is dropped if one fails. Inside a caller's
CUDA graph nothing can be dropped, so there they set a flag.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.engine.cuda_graphs import current_stream, private_stream
from snakefuse.engine.plan import Plan
from snakefuse.engine.quiet import Floors, is_too_quiet, peaks
from snakefuse.graph.snapshot import Snapshot
from snakefuse.graph.trace import OtherPathError

OUT_OF_RANGE, STALE_WEIGHTS = 1, 2  # the flag's bits
_ADVICE = 'Give accelerate an example as loud as its inputs, or precision="tf32"'
_FAULTS = {
    OUT_OF_RANGE: f"its input left fp16's range. {_ADVICE}",
    STALE_WEIGHTS: "the model's weights had changed. Capture the graph again",
}


class ChangedError(Exception):
    """The model is no longer as it was captured."""


class RangeError(OtherPathError):
    def __init__(self) -> None:
        super().__init__(f"it is too loud or too quiet for fp16. {_ADVICE}")


class SideStream(NamedTuple):
    """For reading weights and inputs beside the kernels. The event marks when the caller's writes to them are done."""

    stream: torch.cuda.Stream
    event: torch.cuda.Event


_free_side_streams: dict[torch.device, list[SideStream]] = defaultdict(list)


class Checks:
    def __init__(self, snapshot: Snapshot, plan: Plan, floors: Floors) -> None:
        self.snapshot, self.floors, self._device = snapshot, floors, plan.arguments.device
        # An opaque module runs the user's code, which must not run twice for one call.
        is_opaque = any(call.opaque for stage in plan.stages for _, call, _ in stage.calls)
        self._may_overlap = self._device.type == "cuda" and not is_opaque

    def before(self, is_model_checked: bool) -> SideStream | None:
        """What it returns goes to `after`."""
        if is_model_checked:
            return None
        if not self._may_overlap:
            if not self.snapshot.holds():
                raise ChangedError
            return None
        try:
            side = _free_side_streams[self._device].pop()
        except IndexError:
            side = SideStream(private_stream(self._device, is_urgent=True), torch.cuda.Event())
        side.event.record(current_stream(self._device))
        return side

    def after(self, side: SideStream | None, items: Iterable[Sequence[Any]], sums: Sequence[Tensor]) -> None:
        """`items` are the arguments without their padding, and `sums` are of all that the kernels made."""
        total = sums[0] if len(sums) == 1 else torch.stack(list(sums)).sum() if sums else None
        if side is None:
            is_quiet = self._is_quiet(items)
        else:
            if not self.snapshot.holds_on_the_host():
                raise ChangedError
            callers = current_stream(self._device)
            side.event.wait(side.stream)
            try:
                torch.cuda.set_stream(side.stream)
                if not self.snapshot.fingerprint.has_same_values():
                    raise ChangedError
                is_quiet = self._is_quiet(items)
            finally:
                torch.cuda.set_stream(callers)
        if is_quiet or (total is not None and not math.isfinite(total.item())):
            raise RangeError

    def release(self, side: SideStream | None) -> None:
        if side:
            _free_side_streams[self._device].append(side)

    def flag_faults(self, flag: Tensor, items: Iterable[Sequence[Any]], sums: Sequence[Tensor]) -> None:
        """`after`, as work for the caller's CUDA graph."""
        faults = [~each.isfinite() for each in sums]
        for args in items if self.floors else ():
            faults += [is_too_quiet(peaks(args[index]), floor) for index, floor in self.floors.items()]
        for fault in faults:
            flag |= fault  # OUT_OF_RANGE
        for differs in self.snapshot.fingerprint.differences(self._device):
            flag |= differs * STALE_WEIGHTS

    def _is_quiet(self, items: Iterable[Sequence[Any]]) -> bool:
        floors = self.floors.items()
        return bool(floors) and any(is_too_quiet(peaks(args[at]), floor) for args in items for at, floor in floors)


def raise_flagged(flag: Tensor) -> None:
    """And clear it."""
    if bits := int(flag):
        flag.zero_()
        causes = ", and ".join(cause for bit, cause in _FAULTS.items() if bits & bit)
        raise RuntimeError(f"a CUDA graph that holds this model has given wrong audio, because {causes}")
