"""Lossless compression of a block of numbers.

The top byte of a float holds its sign and exponent, and shrinks to a third. The other bytes are noise, so they are
only moved out of its way. That compresses better than zstd on the whole, and several times as fast.
"""

from typing import Final

import numpy as np
from backports import zstd
from numpy.typing import NDArray

from trainers.checkpoint.index import Encoding

Bytes = NDArray[np.uint8]

_MIN_BYTES = 1024  # Below this, a frame's header eats the gain.
_MIN_SAVING = 0.03
_SPARSE = 0.2  # With this share of zeros, as in the moments of unused embeddings, the low bytes shrink too.
# Exponents have no repeats worth finding: all the gain is in the entropy coder. So the search takes one step per
# zstd block, which would turn that coder off unless it is forced on. `zstandard` has no way to force it.
_LITERAL_COMPRESSION_MODE = 1002  # ZSTD_c_literalCompressionMode in zstd.h; 1 is "always".
_ENTROPY_ONLY: dict[int, int] = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.target_length: 1 << 17,
    _LITERAL_COMPRESSION_MODE: 1,
}
_WHOLE_FRAME: Final = zstd.ZstdCompressor.FLUSH_FRAME


class Compressor:
    """For one thread."""

    def __init__(self) -> None:
        self._entropy = zstd.ZstdCompressor(options=_ENTROPY_ONLY)
        self._general = zstd.ZstdCompressor(level=1)

    def encode(self, raw: Bytes, width: int, out: Bytes, compress: bool = True) -> tuple[Encoding, int]:
        """Write elements of `width` bytes to the start of `out`, in no more room than they had."""
        if compress and len(raw) >= _MIN_BYTES:
            encoding, start, frame = self._compress(raw, width, out)
            if (size := start + len(frame)) <= len(raw) * (1 - _MIN_SAVING):
                out[start:size] = np.frombuffer(frame, np.uint8)
                return encoding, size
        out[: len(raw)] = raw
        return "raw", len(raw)

    def _compress(self, raw: Bytes, width: int, out: Bytes) -> tuple[Encoding, int, bytes]:
        """The frame, and where in `out` it goes."""
        if width not in (2, 4):
            return "zstd", 0, self._general.compress(raw.data, _WHOLE_FRAME)
        low_bytes = len(raw) // width * (width - 1)
        low, top = out[:low_bytes], out[low_bytes : len(raw)]
        if width == 2:
            np.copyto(low, raw.view("<u2"), casting="unsafe")
        else:
            for byte in range(3):  # Quicker than fewer passes of wider, unaligned stores.
                low[byte::3] = raw[byte::4]
        np.copyto(top, raw.view(f"<u{width}") >> 8 * (width - 1), casting="unsafe")
        sample = low[:: 251 if len(low) > 1 << 17 else 7]  # Strides that visit every byte of an element.
        if np.count_nonzero(sample) < len(sample) * (1 - _SPARSE):
            return "planes", 0, self._general.compress(out[: len(raw)].data, _WHOLE_FRAME)
        return "top", low_bytes, self._entropy.compress(top.data, _WHOLE_FRAME)


def decode(encoding: Encoding, stored: Bytes, width: int, out: Bytes) -> None:
    """Fill `out`. Raises ValueError for bytes that are not a block of its size."""
    count = len(out) // width
    low_bytes = len(out) - count
    if encoding == "raw":
        out[:] = stored.reshape(len(out))
        return
    if encoding == "zstd":
        out[:] = _inflate(stored, len(out))
        return
    if encoding == "planes":
        stored = _inflate(stored, len(out))
        top = stored[low_bytes:]
    else:
        top = _inflate(stored[low_bytes:], count)
    if width == 2:
        out.view("<u2")[:] = stored[:low_bytes]
    else:  # Four bytes from every third: one pass, whose stray fourth byte the top plane then replaces.
        out.view("<u4")[:] = np.ndarray(count, "<u4", stored, strides=3)
    out[width - 1 :: width] = top


def _inflate(frame: Bytes, size: int) -> Bytes:
    try:
        decompressor = zstd.ZstdDecompressor()
        data = decompressor.decompress(frame.data, max_length=size)  # Or the frame would decide what we allocate.
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error
    if len(data) != size or not decompressor.eof:
        raise ValueError("a block has the wrong length")
    return np.frombuffer(data, np.uint8)
