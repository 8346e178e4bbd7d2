"""Finds the faults that libsndfile passes over. It reads what it can of a cut file, and says nothing."""

import os
import re
from typing import IO

SEVERAL_RECORDINGS = "holds several recordings in a row, of which only the first can be read: convert it to WAV"

# How its log gives a chunk that ends after the file does: in WAV, RF64, W64, AIFF, CAF and AU.
_OVERLONG_CHUNK = re.compile(
    r"^ *(?:RIF[FX]|riff|Riff size|FORM|data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.M
)
_UNKNOWN_SIZE = 0x7F000000  # a program that writes to a pipe claims this many bytes or more
_SLACK_BYTES = 8  # some writers count a chunk's own header


def in_log(log: str) -> str | None:
    """What is wrong, as the end of a sentence about the file."""
    for claimed, found in (map(int, sizes) for sizes in _OVERLONG_CHUNK.findall(log)):
        if found + _SLACK_BYTES < claimed < _UNKNOWN_SIZE:
            return f"is truncated: it ends {claimed - found:,} bytes before its header says"
    return "is damaged: part of its stream is missing" if "reports a hole" in log else None


def in_ogg(file: IO[bytes]) -> str | None:
    """Walk the pages. The last must be whole, and marked as the end. A file of another format has no fault."""
    size, position, has_ended = file.seek(0, os.SEEK_END), file.seek(0), False
    if file.read(4) != b"OggS":
        return None
    file.seek(0)
    while (header := file.read(27)).startswith(b"OggS") and len(header) == 27:
        flags, segments = header[5], header[26]
        if has_ended and flags & 2:
            return SEVERAL_RECORDINGS
        position = file.seek(position + 27 + segments + sum(file.read(segments)))
        has_ended = bool(flags & 4) and position <= size
    if has_ended:
        return None
    file.seek(position + 1)
    if any(b"OggS" in block for block in iter(lambda: file.read(1 << 20), b"")):
        return f"is damaged at byte {position:,}"
    return "is truncated: its stream has no last page"
