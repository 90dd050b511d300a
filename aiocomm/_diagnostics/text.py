"""The small phrases that reports are made of."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_RANGES = 6


def printable(text: str, limit: int = 1000) -> str:
    """`text` on one line of about `limit` characters at most, with nothing a terminal would obey."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.0995 else f"{seconds:.1f} s"


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0-1, 3". It stays short however scattered they are."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    if len(parts) > _MOST_RANGES:
        parts[3:] = [f"... {parts[-1]} ({len(ordered)} in all)"]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"
