"""An MP3 need not state its length. libsndfile then guesses it from the first frame's size, and stops there."""

_MPEG1_RATES = (44100, 48000, 32000)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by the header's version: MPEG 1, 2 and 2.5


def with_ample_length(content: bytes) -> tuple[bytes, int]:
    """Where no length is stated, put the smallest silent frame first, so that the guess is never too short.

    Returns the file to decode, and how many samples were added to its start. Any other file comes back as it is.
    """
    start = _after_tags(content)
    if not _starts_a_frame(content[start : start + 4]):
        return content, 0
    if any(tag in content[start : start + 48] for tag in (b"Xing", b"Info")):
        return content, 0
    _, form, rates, mode = content[start : start + 4]
    divisor = _RATE_DIVISORS[form >> 3 & 3]
    samples, lowest_bit_rate = (1152, 32_000) if divisor == 1 else (576, 8_000)
    size = samples // 8 * lowest_bit_rate * divisor // _MPEG1_RATES[rates >> 2 & 3]
    header = bytes([0xFF, form | 1, 0x10 | rates & 0x0C, mode])  # no checksum, the lowest bit rate and no padding
    return header.ljust(size, b"\0") + content[start:], samples


def continues(rest: bytes) -> bool:
    """Whether the bytes after the stated length hold another recording, and not just padding or tags."""
    start = _after_tags(rest)
    return len(rest) - start > 4096 and _starts_a_frame(rest[start : start + 4])


def _starts_a_frame(header: bytes) -> bool:
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:  # the sync word, and layer III
        return False
    return header[1] >> 3 & 3 in _RATE_DIVISORS and header[2] >> 2 & 3 < len(_MPEG1_RATES)


def _after_tags(content: bytes) -> int:
    position = 0
    while content.startswith(b"ID3", position):
        size = content[position + 6 : position + 10]  # seven bits in each byte
        position += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(size)))
    return position
