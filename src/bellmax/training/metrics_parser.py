"""Parses metrics.csv, as written by Bellmax or saved again by a spreadsheet or a text editor."""

import csv
import io
import re
from collections.abc import Iterable

from bellmax.errors import SettingError

_COUNT_NAMES = "steps", "episodes", "updates"
# Other columns may have been added by the user, and may contain text.
_METRIC_NAME = re.compile(
    r"steps|updates|seconds|loss|epsilon|learning_rate|ent_coef|q_(mean|predicted|realized)|eval_capped"
    r"|(actor|entropy|value)_loss|explained_variance|approx_kl|clip_(fraction|range)|std|is_line_search_success"
    r"|(eval_)?(episodes|return_mean|return_std|length_mean|reward_per_step|human_normalized)"
)
_MISSING_VALUES = "", "na", "n/a", "#n/a"
_GROUPED_DIGITS = {  # by decimal mark
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d+)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.'\s]\d{3})+(,\d+)?"),
}
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_NUMBER = re.compile(r"[+-]?[\d.,]*([.,])\d+([eE][+-]?\d+)?")

NumberedRow = tuple[int, list[str]]  # a line number, counted from 1, and the cells that start on that line


class MissingHeaderError(SettingError):
    """No line of the file names a `steps` column."""


def parse_metrics(text: str, file_name: str) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows in order of steps. `steps` is the first column, and `float` reads each metric.

    Blank lines and a last row truncated by a killed process are skipped. Any other line that is not a row of metrics
    raises a SettingError that names `file_name` and the line.
    """
    lines = _split_cells(text, file_name)
    if not lines:
        return [], []
    header = _parse_header(lines, file_name)
    rows = lines[1:]
    # Columns after `seconds` were added by the user, and a text editor does not pad the rows.
    min_length = header.index("seconds") + 1 if "seconds" in header else len(header)
    if rows and _is_truncated(rows[-1][1], header, min_length, has_newline=text.endswith(("\n", "\r"))):
        rows.pop()
    for line_number, cells in rows:
        if len(cells) < min_length or any(cell.strip() for cell in cells[len(header) :]):
            raise SettingError(
                f"{file_name}, line {line_number}: the row has {len(cells)} cells, but the header has {len(header)}. "
                "Correct or delete the line."
            )
        cells[:] = (cells + [""] * len(header))[: len(header)]
    _normalize_numbers(header, rows, file_name)
    steps_index = header.index("steps")
    used = (index for index, name in enumerate(header) if name or any(cells[index] for _, cells in rows))
    order = sorted(used, key=lambda index: index != steps_index)
    rows.sort(key=lambda row: int(row[1][steps_index]))
    return [header[index] for index in order], [[cells[index] for index in order] for _, cells in rows]


def _split_cells(text: str, file_name: str) -> list[NumberedRow]:
    """Return the non-blank rows. The delimiter is the character adjacent to `steps` in the header."""
    text = re.sub(r"\Asep=.", "", text)
    match = re.search(r'(?i)\bsteps"? *([,;\t])|([,;\t]) *"?steps\b', text)
    delimiter = match[1] or match[2] if match else ","
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=bool(match))
    rows, line_number = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise SettingError(f"{file_name}, line {line_number}: invalid CSV ({error}). Check its quotes.") from error
    return rows


def _normalize_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return name if _METRIC_NAME.fullmatch(name) else cell.strip()


def _parse_header(lines: list[NumberedRow], file_name: str) -> list[str]:
    line_number, cells = lines[0]
    header = [_normalize_name(cell) for cell in cells]
    location = f"{file_name}, line {line_number}"
    if "steps" not in header:
        for later_number, later_cells in lines:
            if "steps" in map(_normalize_name, later_cells):
                raise SettingError(f"{location}: expected the header, which is on line {later_number}. Move it up.")
        raise MissingHeaderError(f"{location}: expected a comma-separated header in UTF-8 with a column named steps.")
    if repeated := [name for name in header if _METRIC_NAME.fullmatch(name) and header.count(name) > 1]:
        raise SettingError(f"{location}: more than one column is named {repeated[0]}. Rename the copies.")
    return header


def _is_truncated(cells: list[str], header: list[str], min_length: int, *, has_newline: bool) -> bool:
    """Return whether `cells`, the last row, is the prefix of a row whose write was interrupted."""
    if header[0] == "steps" and not cells[0].isdecimal():
        return False
    lacks_seconds = len(cells) == min_length and header[min_length - 1] == "seconds" and not cells[-1]
    return len(cells) < min_length or (lacks_seconds and not has_newline)


def _find_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the unambiguous numbers in `cells`, or None if there are none or they differ."""
    matches = filter(None, (_DECIMAL_NUMBER.fullmatch(cell.strip()) for cell in cells))
    unambiguous = (match for match in matches if not _AMBIGUOUS_NUMBER.fullmatch(match[0]))
    marks = {match[1] for match in unambiguous if match[0].count(match[1]) == 1}
    return marks.pop() if len(marks) == 1 else None


def _normalize_numbers(header: list[str], rows: list[NumberedRow], file_name: str) -> None:
    """Rewrite the cells of `rows` in place, in Python's notation for numbers."""
    metric_indices = [index for index, name in enumerate(header) if _METRIC_NAME.fullmatch(name)]
    file_mark = _find_decimal_mark(cells[index] for _, cells in rows for index in metric_indices)
    marks = {index: file_mark or _find_decimal_mark(cells[index] for _, cells in rows) for index in metric_indices}
    for line_number, cells in rows:
        for index, (name, cell) in enumerate(zip(header, cells, strict=True)):
            if index in marks:
                try:
                    cells[index] = _normalize_number(cell, name, marks[index])
                except ValueError as error:
                    raise SettingError(
                        f"{file_name}, line {line_number}: {name} is {cell!r}, which is ambiguous or not a number. "
                        "Write it like 1000 or -0.5, or delete the line."
                    ) from error
            elif file_mark == "," and re.fullmatch(r"-?\d+,\d+([eE][+-]?\d+)?", cell):
                cells[index] = cell.replace(",", ".")


def _normalize_number(cell: str, name: str, decimal_mark: str | None) -> str:
    """Return `cell` of the column `name` in Python's notation, or raise ValueError."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if text.lower() in _MISSING_VALUES and name != "steps":
        return ""
    if decimal_mark and (match := _GROUPED_DIGITS[decimal_mark].fullmatch(text)):
        text = text.replace(match[1][0], "")
    elif name in _COUNT_NAMES and _AMBIGUOUS_NUMBER.fullmatch(text):  # 1.000 is 1 or 1000
        raise ValueError(text)
    if decimal_mark == ",":
        text = text.replace(",", ".")
    value = float(text)
    if name not in _COUNT_NAMES:
        return text
    if not value.is_integer():
        raise ValueError(text)
    return str(int(value))
