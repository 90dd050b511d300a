"""Zstandard frames, from the standard library or its backport."""

from __future__ import annotations

import sys

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Bytes = bytes | bytearray | memoryview


class Compressor:
    """For one thread at a time. `parameters` are zstd's own, such as `min_match`."""

    def __init__(self, level: int, **parameters: int) -> None:
        named = {"compression_level": level, **parameters}
        self._context = zstd.ZstdCompressor(
            options={zstd.CompressionParameter[k]: v for k, v in named.items()}
        )

    def compress(self, data: Bytes) -> bytes:
        """One frame, which states its size."""
        return self._context.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)


def decompress(frame: Bytes, limit: int) -> bytes:
    """The contents of one frame. Raises ValueError if it is malformed, or holds over `limit` bytes."""
    try:
        size = zstd.get_frame_info(frame).decompressed_size
        if size is None or size > limit:
            raise ValueError(f"a compressed frame claims {size} bytes, where at most {limit} are expected")
        context = zstd.ZstdDecompressor()
        data = context.decompress(frame, size + 1)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from None
    if len(data) != size or not context.eof or context.unused_data:
        raise ValueError("a compressed frame is cut short, or has more behind it")
    return data
