"""Quantities as a person would say them."""

import math
from collections.abc import Sequence

MAX_NAMED_ITEMS = 3


def format_duration(seconds: float) -> str:
    """A length of time in its most natural unit: "45 s", "5.2 min", "3 h"."""
    for unit, size, below in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds < size * below:
            return f"{_format_number(seconds / size)} {unit}"
    return f"{_format_number(seconds / 86400)} days"


def format_bytes(size: float) -> str:
    """A number of bytes in decimal units: "1.4 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{_format_number(size)} {unit}"
        size /= 1000
    return f"{_format_number(size)} TB"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """A count with its noun: "1 host", "1,200 hosts"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(items: Sequence[object], plural: str) -> str:
    """A few items by name, or many by their number."""
    if len(items) > MAX_NAMED_ITEMS:
        return f"{len(items):,} {plural} (such as {items[0]})"
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def format_truncated_list(items: Sequence[object], most: int, total: int | None = None) -> str:
    """A list cut short: "a, b and 1,200 more"."""
    rest = (total or len(items)) - most
    return ", ".join(map(str, items[:most])) + (f" and {rest:,} more" if rest > 0 else "")


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}".removesuffix(".0")


def format_score(value: float) -> str:
    """Rounded down, so that 0.799 is never shown as a medium 0.80."""
    return f"{math.floor(value * 100 + 1e-9) / 100:.2f}"
