"""An MP3 need not state its length. libsndfile then guesses it from the first frame's size, and stops there."""

import os
from typing import IO

_MPEG1_RATES = (44100, 48000, 32000)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by the header's version: MPEG 1, 2 and 2.5


def silence_for_ample_length(file: IO[bytes]) -> tuple[bytes, int]:
    """Where no length is stated, the smallest silent frame and its samples. Put first, it makes the guess long enough.

    The file is left at the frames that should follow it. Any other file needs nothing.
    """
    file.seek(0)
    start = _after_tags(file, 48)
    if not _starts_a_frame(start) or b"Xing" in start or b"Info" in start:
        return b"", 0
    _, form, rates, mode = start[:4]
    divisor = _RATE_DIVISORS[form >> 3 & 3]
    samples, lowest_bit_rate = (1152, 32_000) if divisor == 1 else (576, 8_000)
    size = samples // 8 * lowest_bit_rate * divisor // _MPEG1_RATES[rates >> 2 & 3]
    header = bytes([0xFF, form | 1, 0x10 | rates & 0x0C, mode])  # no checksum, the lowest bit rate and no padding
    return header.ljust(size, b"\0"), samples


def continues(file: IO[bytes]) -> bool:
    """Whether the bytes from here on hold another recording, and not just padding or tags."""
    rest = _after_tags(file, 4097)
    return len(rest) > 4096 and _starts_a_frame(rest)


def _starts_a_frame(header: bytes) -> bool:
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:  # the sync word, and layer III
        return False
    return header[1] >> 3 & 3 in _RATE_DIVISORS and header[2] >> 2 & 3 < len(_MPEG1_RATES)


def _after_tags(file: IO[bytes], count: int) -> bytes:
    """Move past any tags, and peek at this many bytes."""
    while (start := file.read(count)).startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:10])))  # seven bits in each byte
        file.seek(10 + size - len(start), os.SEEK_CUR)
    file.seek(-len(start), os.SEEK_CUR)
    return start
