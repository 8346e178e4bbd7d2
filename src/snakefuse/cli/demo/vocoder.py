"""Each voice's vocoder: the shapes of its tensors, and how it is called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from snakefuse.cli.demo import eager
from snakefuse.models import HiFiGAN, ISTFTNet
from snakefuse.models.generator import Generator

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Vocoder:
    untrained: Callable[[], Generator]  # it names the weights
    input_shapes: Callable[[int], Shapes]  # for a number of frames
    network: Callable[..., Tensor]  # of the weights and the arguments
    arguments: Callable[[Mapping[str, Tensor]], tuple[Tensor, ...]]  # of the inputs
    time_dim: tuple[int | None, ...]  # of each argument
    sample_rate: int
    hop: int
    onnx_gain: float = 1.0

    def weight_shapes(self) -> Shapes:
        return {name: tuple(each.shape) for name, each in self.untrained().remove_weight_norm().state_dict().items()}


VOCODERS = {
    "piper": Vocoder(
        untrained=partial(HiFiGAN, eager.PIPER),
        input_shapes=lambda frames: {"latents": (1, 192, frames)},
        network=eager.piper,
        arguments=lambda inputs: (inputs["latents"],),
        time_dim=(-1,),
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
        network=eager.kokoro,
        arguments=lambda inputs: (inputs["latents"], inputs["style"], inputs["source"]),
        time_dim=(-1, None, -1),
        sample_rate=24000,
        hop=300,
        onnx_gain=1.5,  # the ONNX model's inverse transform does not divide by the window's envelope
    ),
}
