"""Compresses a block of numbers without loss, by splitting its elements into byte planes.

The top byte of a float holds its sign and exponent, and shrinks to a third. The other bytes are noise, so they are only
moved out of its way. That compresses better than zstd on the unsplit block, and is several times as fast.
"""

from typing import Final

import numpy as np
from backports import zstd
from numpy.typing import NDArray

from trainers.checkpoint.index import Encoding

Bytes = NDArray[np.uint8]

_MIN_BYTES = 1024  # Below this size, a zstd frame's header cancels the gain.
_MIN_SAVING = 0.03
_SPARSE_SHARE = 0.2  # With this share of zeros, as in the moments of unused embeddings, the low bytes shrink too.
# Exponents have no repeats worth finding: all the gain is in the entropy coder. So the match search takes one step per
# zstd block, which would turn that coder off unless it is forced on. The `zstandard` package cannot force it.
# This is ZSTD_c_literalCompressionMode in zstd.h, where the value 1 means "always".
_LITERAL_COMPRESSION_MODE = 1002
_ENTROPY_ONLY: dict[int, int] = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.target_length: 1 << 17,
    _LITERAL_COMPRESSION_MODE: 1,
}
_WHOLE_FRAME: Final = zstd.ZstdCompressor.FLUSH_FRAME


class Compressor:
    """Encodes blocks. Each thread needs its own Compressor."""

    def __init__(self) -> None:
        self._entropy = zstd.ZstdCompressor(options=_ENTROPY_ONLY)
        self._general = zstd.ZstdCompressor(level=1)

    def encode(self, raw: Bytes, width: int, out: Bytes, compress: bool = True) -> tuple[Encoding, int]:
        """Encodes elements of `width` bytes into the start of `out`. Returns the encoding and the size.

        The size is never more than that of `raw`.
        """
        if compress and len(raw) >= _MIN_BYTES:
            encoding, start, frame = self._compress(raw, width, out)
            if (size := start + len(frame)) <= len(raw) * (1 - _MIN_SAVING):
                out[start:size] = np.frombuffer(frame, np.uint8)
                return encoding, size
        out[: len(raw)] = raw
        return "raw", len(raw)

    def _compress(self, raw: Bytes, width: int, out: Bytes) -> tuple[Encoding, int, bytes]:
        """Returns the encoding, the offset in `out` at which the zstd frame belongs, and the frame."""
        if width not in (2, 4):
            return "zstd", 0, self._general.compress(raw.data, _WHOLE_FRAME)
        low_bytes = len(raw) // width * (width - 1)
        low, top = out[:low_bytes], out[low_bytes : len(raw)]
        if width == 2:
            np.copyto(low, raw.view("<u2"), casting="unsafe")
        else:
            for byte in range(3):  # Three passes are quicker than fewer passes of wider, unaligned stores.
                low[byte::3] = raw[byte::4]
        np.copyto(top, raw.view(f"<u{width}") >> 8 * (width - 1), casting="unsafe")
        # These odd strides visit every byte position of an element.
        sample = low[:: 251 if len(low) > 1 << 17 else 7]
        if np.count_nonzero(sample) < len(sample) * (1 - _SPARSE_SHARE):
            return "planes", 0, self._general.compress(out[: len(raw)].data, _WHOLE_FRAME)
        return "top", low_bytes, self._entropy.compress(top.data, _WHOLE_FRAME)


def decode(encoding: Encoding, stored: Bytes, width: int, out: Bytes) -> None:
    """Decodes a block into `out`. Raises ValueError if the stored bytes are not a block of that size."""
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
    # Reading four bytes at a stride of three takes one pass. The top plane then replaces each wrong fourth byte.
    else:
        out.view("<u4")[:] = np.ndarray(count, "<u4", stored, strides=3)
    out[width - 1 :: width] = top


def _inflate(frame: Bytes, size: int) -> Bytes:
    try:
        decompressor = zstd.ZstdDecompressor()
        # Without the limit, a damaged frame could decide how much memory is allocated.
        data = decompressor.decompress(frame.data, max_length=size)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error
    if len(data) != size or not decompressor.eof:
        raise ValueError("a block has the wrong length")
    return np.frombuffer(data, np.uint8)
