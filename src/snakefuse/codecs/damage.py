"""Finds the faults that libsndfile passes over. It reads what it can of a cut file, and says nothing."""

import re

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


def in_ogg(content: bytes) -> str | None:
    """Walk the pages. The last must be whole, and marked as the end."""
    position, has_ended = 0, False
    while content.startswith(b"OggS", position) and position + 27 <= len(content):
        flags, segments = content[position + 5], content[position + 26]
        if has_ended and flags & 2:
            return SEVERAL_RECORDINGS
        table = position + 27
        position = table + segments + sum(content[table : table + segments])
        has_ended = bool(flags & 4) and position <= len(content)
    if has_ended:
        return None
    if content.find(b"OggS", position + 1) >= 0:
        return f"is damaged at byte {position:,}"
    return "is truncated: its stream has no last page"
