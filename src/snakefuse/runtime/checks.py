"""What every call checks: that the model is as it was captured, that codes are in range, and that fp16 held out.

On a CUDA GPU the model is checked while the call's kernels run, and the result is dropped if it has changed. Inside a
caller's CUDA graph nothing can be dropped, so there the checks set a flag.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from snakefuse import backends
from snakefuse.backends.alarm import OUT_OF_RANGE, STALE_WEIGHTS, STRAY_CODE, Alarm, DeviceAlarm, HostAlarm
from snakefuse.frontends.torch.snapshot import Snapshot
from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.runtime.codes import code_ranges
from snakefuse.runtime.quiet import Floors, is_too_quiet, peaks
from snakefuse.runtime.runner import Runner

_ADVICE = 'Give accelerate an example as loud as its inputs, or precision="tf32"'
_FAULTS = {
    OUT_OF_RANGE: f"its input left fp16's range. {_ADVICE}",
    STALE_WEIGHTS: "the model's weights had changed. Capture the graph again",
    STRAY_CODE: "a code was out of its codebook's range",
}


class ChangedError(Exception):
    """The model is no longer as it was captured."""


class RangeError(OtherPathError):
    def __init__(self) -> None:
        super().__init__(f"it is too loud or too quiet for fp16. {_ADVICE}")


class Checks:
    def __init__(self, snapshot: Snapshot, runner: Runner, floors: Floors) -> None:
        self.snapshot, self.floors, self._device = snapshot, floors, runner.plan.arguments.device
        self.codes = list(code_ranges(runner.plan))
        candidates = backends.available(self._device, runner.workspace.executable.forced)
        self._kernels = next((each.alarms for each in candidates if each.alarms), None)
        # An opaque module runs the user's code, which may have come to keep state, and then must not run twice.
        is_opaque = any(call.opaque for stage in runner.plan.stages for _, call, _ in stage.calls)
        self.may_wait = self._device.type == "cuda" and not is_opaque  # until the kernels have been launched

    def new_alarm(self) -> HostAlarm:
        return HostAlarm.borrow(self._device, self._kernels)

    def alarm_on(self, flag: Tensor) -> DeviceAlarm:
        return DeviceAlarm(flag, self._kernels)

    def flag_if_changed(self, flag: Tensor) -> None:
        """Sets an int32 on the device to nonzero or zero, and does not wait for it."""
        flag.fill_(is_changed := not self.snapshot.holds_on_the_host())
        if not is_changed:
            self.launch(self.alarm_on(flag), (), checks_weights=True)

    def launch(self, alarm: Alarm, items: Iterable[Sequence[Any]], checks_weights: bool) -> None:
        """`items` are the arguments without their padding. The runner has checked what the kernels made."""
        for sample in self.snapshot.fingerprint.samples if checks_weights else ():
            alarm.unless_unchanged(sample)
        for args in items if self.floors or self.codes else ():
            for codes in self.codes:
                alarm.unless_within(args[codes.argument], codes.least, codes.most)
            for index, floor in self.floors.items():
                alarm.raise_if(is_too_quiet(peaks(args[index]), floor), OUT_OF_RANGE)


def raise_flagged(flag: Tensor) -> None:
    """And clear it."""
    if bits := int(flag):
        flag.zero_()
        causes = ", and ".join(cause for bit, cause in _FAULTS.items() if bits & bit)
        raise RuntimeError(f"a CUDA graph that holds this model has given wrong audio, because {causes}")
