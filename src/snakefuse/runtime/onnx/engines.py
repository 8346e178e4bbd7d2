"""What a session's options mean for onnxruntime's parts, and for ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnxruntime
import torch

from snakefuse.backends import FORCEABLE

_CPU = torch.device("cpu")
_ON_CUDA = ("CUDAExecutionProvider", "TensorrtExecutionProvider", "ROCMExecutionProvider")
_ON_THE_CPU = ("CPUExecutionProvider", "AzureExecutionProvider")  # the second only adds operators of its own
_STOP_SPINNING = "session.force_spinning_stop"


class Engines:
    def __init__(self, options: Any, providers: Sequence[Any] | None, backend: str | None) -> None:
        self.options, self.backend = options or onnxruntime.SessionOptions(), backend
        try:
            self.options.get_session_config_entry(_STOP_SPINNING)
        except RuntimeError:  # it is not set. Idle threads would go on spinning while the kernels need their cores.
            self.options.add_session_config_entry(_STOP_SPINNING, "1")
        asked = dict((each, {}) if isinstance(each, str) else each for each in providers or _ON_THE_CPU[:1])
        available = onnxruntime.get_available_providers()
        cuda = next((asked[name] for name in asked if name in _ON_CUDA and torch.cuda.is_available()), None)
        # onnxruntime warns of each that it lacks, but torch can serve a CUDA GPU by itself.
        self._providers = [each for each in asked.items() if each[0] in available or cuda is None] or _ON_THE_CPU[:1]
        self.device = _CPU if cuda is None else torch.device("cuda", int(cuda.get("device_id", 0)))
        if backend and FORCEABLE[backend].rejects_device(self.device):
            self.device = torch.device("cuda", 0) if cuda is None and torch.cuda.is_available() else _CPU
        # Such as CoreML or DirectML, which may well be faster than our kernels on the CPU.
        self.rival = next((name for name in asked if name in available and name not in _ON_THE_CPU), None)
        if backend or cuda is not None:
            self.rival = None

    def session(self, model: bytes | str) -> Any:
        return onnxruntime.InferenceSession(model, self.options, self._providers)

    @contextmanager
    def threads(self) -> Iterator[None]:
        """The kernels take their number from torch."""
        before = torch.get_num_threads()
        if (wanted := self.options.intra_op_num_threads or before) != before:
            torch.set_num_threads(wanted)
        try:
            yield
        finally:
            if wanted != before:
                torch.set_num_threads(before)
