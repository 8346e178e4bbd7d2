"""Each voice's vocoder as one of `snakefuse.models`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snakefuse.demo import eager
from snakefuse.models import HiFiGAN, ISTFTNet
from snakefuse.models.generator import Generator

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Vocoder:
    untrained: Callable[[], Generator]
    input_shapes: Callable[[int], Shapes]  # for a number of frames
    fused: Callable[[Generator, Mapping[str, Tensor]], partial[Tensor]]  # a model's call on these inputs
    eager: Callable[..., Tensor]  # of the weights, and of the inputs by name
    sample_rate: int
    hop: int
    onnx_gain: float = 1.0

    def weight_shapes(self) -> Shapes:
        return {name: tuple(each.shape) for name, each in self.untrained().remove_weight_norm().state_dict().items()}

    def model(self, weights: Mapping[str, Tensor]) -> Generator:
        """Frozen, with these weights' dtype and device."""
        model = self.untrained().remove_weight_norm()
        model.load_state_dict(weights, assign=True)
        return model.freeze()


class _RecordedSource(torch.nn.Module):
    """Stands in for ISTFTNet's source, whose phases are partly rounding noise that no two programs share."""

    def __init__(self, spectrum: Tensor) -> None:
        super().__init__()
        self._spectrum = spectrum

    def forward(self, f0: Tensor) -> Tensor:
        return self._spectrum


def _fused_kokoro(model: Generator, inputs: Mapping[str, Tensor]) -> partial[Tensor]:
    model.m_source = _RecordedSource(inputs["source"])
    return partial(model, inputs["latents"], inputs["style"], inputs["f0"])


VOCODERS = {
    "piper": Vocoder(
        untrained=partial(HiFiGAN, eager.PIPER),
        input_shapes=lambda frames: {"latents": (1, 192, frames)},
        fused=lambda model, inputs: partial(model, inputs["latents"]),
        eager=eager.piper,
        sample_rate=22050,
        hop=256,
    ),
    "kokoro": Vocoder(
        untrained=partial(ISTFTNet, eager.KOKORO),
        input_shapes=lambda frames: {
            "latents": (1, 512, frames),
            "style": (1, 128),
            "f0": (1, frames),
            "source": (1, 22, 60 * frames + 1),
        },
        fused=_fused_kokoro,
        eager=eager.kokoro,
        sample_rate=24000,
        hop=300,
        onnx_gain=1.5,  # the ONNX model's inverse transform does not divide by the window's envelope
    ),
}
