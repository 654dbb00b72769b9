"""Redacts possible credentials in `env_kwargs` when a run is read for a report."""

import re
from typing import Any

_SENSITIVE_NAME = re.compile(r"key|token|secret|pass|auth|credential|account|(^|_)(pin|otp|id|code)($|_)", re.I)


class Redactor:
    """Replaces values with numbered placeholders. Equal values share a number, which preserves the run groups.

    A hash instead of the number would allow a brute-force search for the value.
    """

    def __init__(self) -> None:
        self._placeholders: dict[str, str] = {}

    def redact_kwargs(self, kwargs: Any) -> Any:
        """Keep the argument names, and numeric values unless the name suggests a credential."""
        if not isinstance(kwargs, dict):
            return self._get_placeholder(kwargs)
        return {name: self._redact_value(str(name), value) for name, value in kwargs.items()}

    def _redact_value(self, name: str, value: Any) -> Any:
        return value if _is_numeric(value) and not _SENSITIVE_NAME.search(name) else self._get_placeholder(value)

    def _get_placeholder(self, value: Any) -> str:
        return self._placeholders.setdefault(repr(value), f"<hidden {len(self._placeholders) + 1}>")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float)
