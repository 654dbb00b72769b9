"""The default search domains of `bellmax tune`, around a setting's value."""

from typing import Any


def make_search_range(rate: float) -> tuple[float, float]:
    """Return the search range from `rate` / 5 to `rate` * 5, capped at 1."""
    return rate / 5, min(rate * 5, 1.0)


def list_search_choices(count: Any) -> list[Any]:
    """Return [`count` // 2, `count`, 2 * `count`], or [`count`] if it is not a positive integer."""
    return [max(count // 2, 1), count, 2 * count] if isinstance(count, int) and count > 0 else [count]
