import random

import pytest

from aiocomm._runtime.zstd import Compressor, decompress


@pytest.mark.parametrize("size", [0, 1, 300_001])
def test_only_one_whole_frame_within_the_limit_is_opened(size):
    data = bytes(random.Random(size).choices(range(7), k=size))
    frame = Compressor(1, min_match=7).compress(memoryview(data))
    assert decompress(memoryview(frame), size) == data
    for bad, limit in (frame, size - 1), (frame[:-1], size), (frame * 2, 2 * size), (frame[1:], size):
        with pytest.raises(ValueError):
            decompress(bad, limit)
