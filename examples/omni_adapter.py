"""Slots behind the call signature of vllm-omni's `StreamingCodecDecoder`, for Qwen3-TTS."""

import torch
from torch import Tensor, nn

import snakefuse as sf


class StreamingCodecDecoder(nn.Module):
    def __init__(self, decoder: nn.Module, num_slots: int, dtype: torch.dtype | None = None) -> None:
        """It picks its own precision, whatever the `dtype`."""
        super().__init__()
        config, device = decoder.config, next(decoder.parameters()).device
        example = torch.randint(config.codebook_size, (1, config.num_quantizers, 16), device=device)
        self.slots, self.scratch_slot = sf.accelerate(decoder._forward_exact, example).slots(num_slots), num_slots

    def forward(self, codes: Tensor, slots: Tensor, pos: Tensor) -> Tensor:
        """Codes (rows, frames, books) to audio (rows, samples). A row at position 0 starts a stream."""
        index = slots.masked_fill(slots == self.scratch_slot, -1)
        return self.slots.step(codes.mT.long(), index, start=pos == 0)[0].flatten(1).float()
