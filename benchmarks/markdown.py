"""Markdown tables of measurements."""

from collections.abc import Iterable, Sequence


def format_row(fields: Iterable[object]) -> str:
    """Formats ``fields`` as one row of a Markdown table."""
    return "| " + " | ".join(map(str, fields)) + " |"


def format_table(headers: Sequence[object], rows: Iterable[str] = ()) -> str:
    """Formats a Markdown table from ``headers`` and already formatted ``rows``."""
    return "\n".join([format_row(headers), "|---" * len(headers) + "|", *rows, ""])


def format_number(x: float) -> str:
    """Formats ``x`` with two significant digits, or as an integer if it rounds to 10 or more."""
    return f"{x:,.0f}" if x >= 9.95 else f"{x:#.2g}"
