"""Text for a terminal: a table's columns lined up, and control characters made harmless."""

from __future__ import annotations

from collections.abc import Callable, Sequence


def aligned(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(justify, row, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """A control character in a user's source or arguments must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
