"""A small codec with the parts of the published ones, whole, in a ragged batch and streamed, judged against torch's."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import snakefuse as sf
from snakefuse.cli.verify.trial import Check, Measure, Trial, worst_error

_CODES, _WIDTH, _HEADS, _WINDOW = 100, 128, 2, 9
_ALLOWED = {"fp32": 1e-5, "fp16": 1e-2}  # the worst sample's error, as a share of the peak


class SmallCodec(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.norm = nn.Embedding(_CODES, _WIDTH), nn.LayerNorm(_WIDTH)
        self.heads, self.lstm = nn.Linear(_WIDTH, 3 * _WIDTH), nn.LSTM(_WIDTH, 64, batch_first=True)
        self.up = nn.Sequential(nn.Conv1d(64, 64, 7, padding=3, groups=64), nn.ConvTranspose1d(64, 32, 8, 4, 2))
        wide = nn.Conv1d(32, 32, 7, padding=9, dilation=3)
        self.unit = nn.Sequential(nn.GELU(), wide, sf.nn.Snake(32), nn.Conv1d(32, 32, 1))
        self.last = nn.Sequential(nn.Conv1d(32, 1, 7, padding=3, bias=False), nn.Tanh())

    def forward(self, codes: Tensor) -> Tensor:
        x = self.table(codes).sum(1)
        queries, keys, values = self.heads(self.norm(x)).unflatten(2, (3 * _HEADS, -1)).transpose(1, 2).chunk(3, 1)
        frames = torch.arange(codes.shape[2], device=codes.device)
        age = frames[:, None] - frames
        attended = F.scaled_dot_product_attention(queries, keys, values, (age >= 0) & (age < _WINDOW))
        x = self.up(8 * self.lstm(x + attended.transpose(1, 2).flatten(2))[0].mT)
        audio: Tensor = self.last(x + self.unit(x))
        return audio


def checks(trial: Trial) -> Iterator[Check]:
    for precision in trial.precisions:
        decoder = _Decoder(trial, precision)
        yield f"codec, {precision}", decoder.whole
        yield f"ragged batch, {precision}", decoder.ragged
        yield f"stream, {precision}", decoder.streamed


class _Decoder:
    def __init__(self, trial: Trial, precision: str) -> None:
        torch.manual_seed(0)
        self._trial, self._precision, self._model = trial, precision, SmallCodec()
        self._codes = torch.randint(_CODES, (2, 3, 50)).to(trial.device)

    @cached_property
    def _fast(self) -> Any:
        model = deepcopy(self._model).to(self._trial.device)
        return sf.accelerate(model, self._codes[:1, :, :20], precision=self._precision, strict=True)

    def whole(self) -> Measure:
        with self._trial.running():
            audio = self._fast(self._codes)
        return self._measure(audio, self._codes)

    def ragged(self) -> Measure:
        with self._trial.running():
            audio, samples = self._fast(self._codes, lengths=[50, 31])
        return self._measure(audio[1:, :, : samples[1]], self._codes[1:, :, :31])

    def streamed(self) -> Measure:
        with self._trial.running():
            stream = self._fast.stream()
            audio = torch.cat([*map(stream.push, self._codes[:1].split(7, -1)), stream.flush()], -1)
        return self._measure(audio, self._codes[:1])

    def _measure(self, got: Tensor, codes: Tensor) -> Measure:
        with sf.use_backend("reference"):
            exact = deepcopy(self._model).double()(codes.cpu())
        return Measure(worst_error(got, exact, exact.abs().max()), _ALLOWED[self._precision])
