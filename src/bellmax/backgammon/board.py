"""The board: an int8 array of shape (2, 26), with one row per side and the player on roll first.

A row holds checker counts by that side's point numbers, with borne-off checkers at index 0 and the bar at 25.
One side's point p is the other side's point 25 - p.
"""

import numpy as np

from bellmax.backgammon.numba_jit import compile_native

MOVER, OPPONENT = 0, 1
OFF, HOME, BAR = 0, 6, 25
CHECKERS = 15
SHAPE = (2, BAR + 1)


def make_starting_board() -> np.ndarray:
    board = np.zeros(SHAPE, np.int8)
    board[:, [6, 8, 13, 24]] = 5, 3, 5, 2
    return board


def swap_sides(board: np.ndarray) -> np.ndarray:
    """Return a copy of `board` with the other side on roll."""
    return board[::-1].copy()


def count_pips(board: np.ndarray) -> list[int]:
    return (board @ np.arange(BAR + 1)).tolist()


@compile_native
def count_points_won(board: np.ndarray, side: int) -> int:
    """Return 1 for a win, 2 for a gammon, 3 for a backgammon, or 0 if `side` has not borne off every checker."""
    if board[side, OFF] < CHECKERS:
        return 0
    if board[1 - side, OFF] > 0:
        return 1
    for point in range(BAR - HOME, BAR + 1):
        if board[1 - side, point] > 0:
            return 3
    return 2
