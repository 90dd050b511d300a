"""Every ```python block of the manual is a program that works, and every relative link leads somewhere.

A block runs under `aiocomm run -n 2`, in an empty folder and with loopback only. Comments on its first
lines change that: `# Run with: COMMAND` (python, pytest or aiocomm run ...) and `# Needs a GPU.`
"""

import contextlib
import itertools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.cuda.simulation import simulated_processes
from tests.offline import offline

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def samples():
    for page in PAGES:
        for token in tokens(page):
            if token.type == "fence" and token.info.strip() == "python":
                notes = list(
                    itertools.takewhile(lambda line: line.startswith("#"), token.content.splitlines())
                )
                commands = [note.partition(":")[2] for note in notes if note.startswith("# Run with:")]
                needs_gpu = any(note.startswith("# Needs a GPU") for note in notes)
                for gpus in ("simulated", "real") if needs_gpu else (None,):
                    yield pytest.param(
                        token.content,
                        shlex.split(commands[0] if commands else "aiocomm run -n 2"),
                        gpus,
                        id=f"{page.name}:{token.map[0] + 1}{f'-{gpus}' if gpus else ''}",
                        marks=[pytest.mark.gpu] * (gpus == "real"),
                    )


@pytest.mark.parametrize(("source", "command", "gpus"), list(samples()))
def test_sample_runs(source, command, gpus, tmp_path):
    (tmp_path / "sample.py").write_text(source)
    program = command[1:] if command[0] == "python" else ["-m", *command]
    with simulated_processes() if gpus == "simulated" else contextlib.nullcontext({}) as variables:
        done = subprocess.run(
            offline([sys.executable, *program, "sample.py"]),
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search("never awaited|never retrieved", done.stderr), done.stderr


def anchors(page):
    """The names that GitHub gives the page's headings."""
    titles = [title for opening, title in itertools.pairwise(tokens(page)) if opening.type == "heading_open"]
    texts = ["".join(part.content for part in title.children) for title in titles]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def broken_links(page):
    for part in itertools.chain.from_iterable(token.children or () for token in tokens(page)):
        target = part.attrGet("href") or part.attrGet("src")
        if target and not (link := urlsplit(target)).scheme:
            path = page.parent / unquote(link.path) if link.path else page
            has_anchor = link.fragment and path.suffix == ".md"
            if not path.exists() or (has_anchor and link.fragment not in anchors(path)):
                yield target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`, here\n[a](#a-title-here) [b](page.md#other) ![c](gone.png) `[d](code)`")
    assert list(broken_links(page)) == ["page.md#other", "gone.png"]
