"""A small codec with every kind of state, and a server that drives slots at random."""

import random

import torch
from ir.test_attention import Attending, rotate_halves, windowed
from torch import nn

BOOKS, CODES = 2, 50


class Codec(nn.Module):
    """Codes, attention, an LSTM and an upsampler. It looks two frames ahead, unless it is causal."""

    def __init__(self, is_causal=False):
        super().__init__()
        self.table, self.attention = nn.Embedding(CODES, 16), Attending(windowed, rotate_halves, 2, 1, 8)
        self.first, self.lstm = nn.Conv1d(16, 16, 3), nn.LSTM(16, 8, batch_first=True)
        self.up, self.last, self.is_causal = nn.ConvTranspose1d(8, 8, 6, 3), nn.Conv1d(8, 1, 4), is_causal

    def forward(self, codes):
        x = self.table(codes).sum(1).mT
        x = self.first(nn.functional.pad(x, (2, 0) if self.is_causal else (1, 1))).mT
        x = self.up(3 * self.lstm(x + self.attention(x))[0].mT)[..., :-3].tanh()
        return self.last(nn.functional.pad(x, (3, 0) if self.is_causal else (2, 1)))


def codes(batch, frames):
    return torch.randint(CODES, (batch, BOOKS, frames))


def served(slots, inputs, most_frames, filler, seed=0):
    """The audio of each (channels, frames). They join, wait and leave at random, between rows that are only padding."""
    chance, waiting, playing = random.Random(seed), list(range(len(inputs))), {}
    heard, done = [[] for _ in inputs], [0] * len(inputs)

    def hear(index, audio, samples):
        for slot, row, count in zip(index, audio, samples.tolist(), strict=True):
            assert count >= 0
            assert not row[..., count:].any()
            if slot == -1:
                assert count == 0
            else:
                heard[playing[slot]].append(row[..., :count])

    while waiting or playing:
        free = [slot for slot in range(slots.count) if slot not in playing]
        joining = chance.sample(free, min(len(waiting), len(free), chance.randint(0, 2)))
        playing |= {slot: waiting.pop() for slot in joining}
        index = [slot for slot in playing if slot in joining or chance.random() < 0.8]
        index = [*index, *[-1] * (slots.count + 1 - len(index))]
        chance.shuffle(index)
        chunk, frames = inputs[0].new_full((len(index), len(inputs[0]), most_frames), filler), [0] * len(index)
        for row, number in ((row, playing[slot]) for row, slot in enumerate(index) if slot != -1):
            part = inputs[number][:, done[number] :][:, : chance.randint(0, most_frames)]
            chunk[row, :, : part.shape[1]], frames[row] = part, part.shape[1]
            done[number] += part.shape[1]
        hear(index, *slots.step(chunk, index, start=[slot in joining for slot in index], frames=frames))
        if ended := [slot for slot, number in playing.items() if done[number] == inputs[number].shape[1]]:
            index = [*ended, *[-1] * (slots.count - len(ended))]
            hear(index, *slots.flush(index))
            playing = {slot: number for slot, number in playing.items() if slot not in ended}
    return [torch.cat(each, -1) for each in heard]
