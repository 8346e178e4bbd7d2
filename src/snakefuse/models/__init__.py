"""Trainable vocoders on the fused operators, which load their makers' checkpoints. Only `__all__` is public.

hifigan      one generator each
generator    what they share: from_pretrained, save_pretrained, freeze
layers       convolutions with weight norm or a packed weight, and the epilogues that join them
config       a maker's config, checked
checkpoint   a maker's files, found and read
"""

from snakefuse.models.hifigan import HiFiGAN
from snakefuse.models.istftnet import ISTFTNet

__all__ = ["HiFiGAN", "ISTFTNet"]
