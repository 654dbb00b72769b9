"""Renders the board as text."""

import numpy as np

from bellmax.backgammon.board import BAR, MOVER, OFF, OPPONENT, count_pips

_HEIGHT = 5
_SYMBOLS = "XO"


def render_board(board: np.ndarray, names: tuple[str, str]) -> str:
    """Render `board` with the point numbers of the player on roll, who is X, with home at the bottom right."""
    top, bottom = range(13, 25), range(12, 0, -1)
    border = "+" + "-" * 18 + "+---+" + "-" * 18 + "+"
    lines = [
        _format_status(board, OPPONENT, names),
        _format_row([str(point) for point in top], "", " "),
        border,
        *(_format_checkers(board, top, MOVER, level) for level in range(_HEIGHT)),
        _format_row([""] * 12, "BAR", "|"),
        *(_format_checkers(board, bottom, OPPONENT, level) for level in reversed(range(_HEIGHT))),
        border,
        _format_row([str(point) for point in bottom], "", " "),
        _format_status(board, MOVER, names),
    ]
    return "\n".join(line.rstrip() for line in lines)


def _format_status(board: np.ndarray, side: int, names: tuple[str, str]) -> str:
    return f" {_SYMBOLS[side]} {names[side]}: {count_pips(board)[side]} pips, {board[side, OFF]} off"


def _format_checkers(board: np.ndarray, points: range, side_on_bar: int, level: int) -> str:
    cells = [
        _format_cell(board, MOVER, point, level) or _format_cell(board, OPPONENT, BAR - point, level)
        for point in points
    ]
    return _format_row(
        [cell or "." * (level == 0) for cell in cells], _format_cell(board, side_on_bar, BAR, level), "|"
    )


def _format_cell(board: np.ndarray, side: int, point: int, level: int) -> str:
    """Return the text at height `level` of a point. The top cell of a stack above `_HEIGHT` shows its count."""
    count = board[side, point]
    if count > _HEIGHT and level == _HEIGHT - 1:
        return str(count)
    return _SYMBOLS[side] if count > level else ""


def _format_row(cells: list[str], bar: str, separator: str) -> str:
    left, right = ("".join(f"{cell:>2} " for cell in half) for half in (cells[:6], cells[6:]))
    return separator.join(["", left, f"{bar:^3}", right, ""])
