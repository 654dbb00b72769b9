"""Escapes and unescapes CSV text that a spreadsheet would evaluate as a formula."""

import re
from typing import Any

from bellmax.loggers.logger import is_number

# Text that already starts with apostrophes gets one more, so that `unescape_cell` is the exact inverse.
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


def escape_cell(value: Any) -> Any:
    """Prefix the text of `value` with an apostrophe if it starts like a formula. Numbers are returned unchanged."""
    return f"'{value}" if not is_number(value) and _FORMULA_PREFIX.match(str(value)) else value


def unescape_cell(cell: Any) -> Any:
    """Remove the apostrophe that `escape_cell` added. Any other `cell` is returned unchanged."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _FORMULA_PREFIX.match(cell) else cell
