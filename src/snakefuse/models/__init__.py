"""Trainable vocoders on the fused operators, which load their makers' checkpoints. Only `__all__` is public.

bigvgan, hifigan, istftnet   one generator each
adain, excitation, fourier   ISTFTNet's residual branch, its harmonic source and its transforms
generator                    what they share: loading, saving, freezing and the checks on inputs
layers                       convolutions with weight norm or a packed weight, and the epilogues that join them
source, checkpoint_names     a model's files in a folder or on the hub, and which of them is the checkpoint
config, checkpoint           those files read and checked, with legacy_format
"""

from snakefuse.models.bigvgan import BigVGAN
from snakefuse.models.hifigan import HiFiGAN
from snakefuse.models.istftnet import ISTFTNet

__all__ = ["BigVGAN", "HiFiGAN", "ISTFTNet"]
