"""A spectral plan bound to its generated module, and to torch's FFT where it needs one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.triton.audio.plan import AudioPlan
from snakefuse.backends.triton.audio.spectral import is_direct
from snakefuse.backends.triton.launcher import Launcher
from snakefuse.ir.ops.spectral import Istft, Stft

# The direct kernels see a complex number as one integer.
AS_INTEGER = {torch.complex32: torch.int32, torch.complex64: torch.int64}


class SpectralKernel(Kernel):
    def __init__(self, operation: Stft | Istft, plan: AudioPlan, device: torch.device) -> None:
        self._operation, self._is_direct, self._device = operation, is_direct(operation), device
        self._plan, self._written, self._scalars = plan, plan.buffers[0].info, plan.scalars
        self._launch = Launcher(plan.text, plan.grid, plan.warps, 1, device)

    @property
    def tiling(self) -> str:
        return self._plan.tiling

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        operation, written = self._operation, self._written.allocate(self._device)
        if isinstance(operation, Istft):
            x = x.view(AS_INTEGER[x.dtype]) if self._is_direct else operation.transform(x, torch.float32).contiguous()
            self._launch(x, *operands, written, *self._scalars)
        elif self._is_direct:
            self._launch(x, *operands, written.view(torch.int64), *self._scalars)
        else:
            self._launch(x, *operands, written, *self._scalars)
            written = operation.transform(written)
        return [written]
