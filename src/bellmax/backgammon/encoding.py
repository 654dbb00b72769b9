"""Tesauro's encoding of the board as 198 inputs.

Each side has four units per point (n >= 1, n >= 2, n >= 3 and max(n - 3, 0) / 2), bar / 2 and borne off / 15.
Two more units encode the turn. The side on roll is always first here, so they are constant, and the active one
serves as the hidden layer's bias.

The encoding is additive: the n-th checker on a point adds `INCREMENT[point, n]` to input `INPUT_INDEX[side, point, n]`.
A step therefore changes two inputs, or four with a hit.
"""

import numpy as np

from bellmax.backgammon.board import BAR, CHECKERS, OFF
from bellmax.backgammon.numba_jit import compile_native

INPUT_COUNT = 198
MAX_ACTIVE_INPUTS = 2 * CHECKERS + 1
_PER_SIDE, _BAR_UNIT, _OFF_UNIT, _TURN_UNIT = 98, 96, 97, 196


def _encode_checker(point: int, nth: int) -> tuple[int, float]:
    if point == OFF:
        return _OFF_UNIT, 1 / CHECKERS
    if point == BAR:
        return _BAR_UNIT, 1 / 2
    return 4 * (point - 1) + min(nth, 4) - 1, 1 if nth <= 3 else 1 / 2


_TABLE = np.array([[_encode_checker(point, nth) for nth in range(CHECKERS + 1)] for point in range(BAR + 1)])
INPUT_INDEX = np.array([_TABLE[..., 0], _TABLE[..., 0] + _PER_SIDE], np.uint8)
INCREMENT = _TABLE[..., 1].astype(np.float32)
ACTIVE_INPUT = np.dtype([("unit", np.uint32), ("amount", np.float32)])


@compile_native
def encode_board(board: np.ndarray, on_roll: int, active: np.ndarray) -> int:
    """Write the nonzero inputs of `board`, with row `on_roll` on roll, to `active`. Return their count."""
    active[0]["unit"], active[0]["amount"] = _TURN_UNIT, 1
    last = 0
    for side in range(2):
        for point in range(BAR + 1):
            for nth in range(1, board[side ^ on_roll, point] + 1):
                if INPUT_INDEX[side, point, nth] != active[last]["unit"]:
                    last += 1
                    active[last]["unit"], active[last]["amount"] = INPUT_INDEX[side, point, nth], 0
                active[last]["amount"] += INCREMENT[point, nth]
    return last + 1
