"""A saved voice of format 1: a vocoder's trained weights, its inputs, and what onnxruntime made of those."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from snakefuse.models import HiFiGAN, ISTFTNet

PIPER: dict[str, Any] = {
    "num_mels": 192,
    "upsample_initial_channel": 256,
    "upsample_rates": [8, 8, 4],
    "upsample_kernel_sizes": [16, 16, 8],
    "resblock": "2",
    "resblock_kernel_sizes": [3, 5, 7],
    "resblock_dilation_sizes": [[1, 2], [2, 6], [3, 12]],
    "use_bias_at_final": False,
}
KOKORO: dict[str, Any] = {
    "style_dim": 128,
    "upsample_initial_channel": 512,
    "upsample_rates": [10, 6],
    "upsample_kernel_sizes": [20, 12],
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "gen_istft_n_fft": 20,
    "gen_istft_hop_size": 5,
}


@dataclass(frozen=True)
class Vocoder:
    name: str
    text: str
    generator: HiFiGAN | ISTFTNet
    inputs: list[Tensor]
    audio: Tensor
    gain: float = 1.0  # of onnxruntime's audio over the generator's

    @property
    def decode(self) -> Callable[..., Tensor]:
        """Kokoro's is given onnxruntime's source spectrum, whose phases are partly rounding noise."""
        return self.generator._from_source if isinstance(self.generator, ISTFTNet) else self.generator


def read_vocoder(name: str, text: str, frames: int, tensor: Callable[[str, tuple[int, ...]], Tensor]) -> Vocoder:
    """`tensor` reads the one of this name and shape."""
    generator = (HiFiGAN(PIPER) if name == "piper" else ISTFTNet(KOKORO)).remove_weight_norm().eval()
    generator.load_state_dict({key: tensor(f"weights/{key}", it.shape) for key, it in generator.state_dict().items()})
    if name == "piper":
        return Vocoder(name, text, generator, [tensor("latents", (1, 192, frames))], tensor("audio", (256 * frames,)))
    shapes = {"latents": (1, 512, frames), "style": (1, 128), "source": (1, 22, 60 * frames + 1)}
    inputs, audio = [tensor(*each) for each in shapes.items()], tensor("audio", (300 * frames,))
    # The export does not divide by the window's envelope.
    return Vocoder(name, text, generator, inputs, audio, gain=1.5)
