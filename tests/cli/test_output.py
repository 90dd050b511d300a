import random
import re

import pytest

from aiocomm._cli.launch.output import Page


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        (["0a\n\nb\n"], "[0] a\n[0] \n[0] b\n"),
        (["0a", "0b\n"], "[0] ab\n"),
        (["0a", "1b\n", "0c\n"], "[0] a\n[1] b\n[0] c\n"),
        (["0a\r\nb\r", "0\n"], "[0] a\r\n[0] b\r\n"),
        (["0\r1%", "0\r2%", "0\n"], "\r[0] 1%\r[0] 2%\n"),
        (["01%\r", "02%\r", "1x\n"], "[0] 1%\r[0] 2%\r\n[1] x\n"),
    ],
)
def test_layout(pieces, shown):
    page, writers = Page(), {"0": object(), "1": object()}
    laid_out = (
        page.lay_out(writers[each[0]], f"[{each[0]}] ".encode(), each[1:].encode()) for each in pieces
    )
    assert b"".join(laid_out).decode() == shown


@pytest.mark.parametrize("seed", range(20))
def test_all_text_appears_in_order_behind_its_own_prefix(seed):
    rng, page, shown = random.Random(seed), Page(), b""
    written = {0: b"", 1: b"", 2: b""}
    for _ in range(200):
        writer, text = rng.randrange(3), bytes(rng.choices(b"abc\xff\n\r", k=rng.randint(1, 6)))
        written[writer] += text
        shown += page.lay_out(writer, b"[%d] " % writer, text)
    read = dict.fromkeys(written, b"")
    for line in filter(None, re.split(rb"[\r\n]", shown)):
        writer, text = re.fullmatch(rb"\[(\d)\] (.*)", line).groups()
        read[int(writer)] += text
    assert read == {writer: re.sub(rb"[\r\n]", b"", text) for writer, text in written.items()}
