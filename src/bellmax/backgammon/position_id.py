"""GNU Backgammon's position IDs.

For each side, the one on roll last, and each point from 1 to the bar, the key has a 1 bit per checker and then a 0.
The 80 bits are packed little-endian and encoded as Base64 without padding.
"""

import base64
import re

import numpy as np

from bellmax.backgammon.board import BAR, CHECKERS, MOVER, OFF, OPPONENT, SHAPE
from bellmax.errors import SettingError
from bellmax.validation import make_setting_error

_BYTE_COUNT = 10


def encode_position(board: np.ndarray) -> str:
    bits = "".join("1" * count + "0" for count in board[::-1, 1:].ravel().tolist())
    return base64.b64encode(int(bits[::-1], 2).to_bytes(_BYTE_COUNT, "little")).decode().rstrip("=")


def decode_position(position_id: str) -> np.ndarray:
    if not isinstance(position_id, str) or not re.fullmatch(r"[A-Za-z0-9+/]{14}", position_id):
        raise make_setting_error("position_id", "14 Base64 characters, such as '4HPwATDgc/ABMA'", position_id)
    number = int.from_bytes(base64.b64decode(position_id + "=="), "little")
    counts = [len(run) for run in f"{number:0{8 * _BYTE_COUNT}b}"[::-1].split("0")]
    opponent, mover, excess = counts[:BAR], counts[BAR : 2 * BAR], counts[2 * BAR :]
    if max(sum(opponent), sum(mover)) > CHECKERS:
        raise SettingError(f"Invalid position_id {position_id}: one side has more than {CHECKERS} checkers.")
    if any(excess):
        raise SettingError(f"Invalid position_id {position_id}: it has checkers beyond the last point.")
    for point in range(1, BAR):
        if mover[point - 1] and opponent[BAR - point - 1]:
            raise SettingError(f"Invalid position_id {position_id}: both sides have checkers on the {point} point.")
    if not any(counts):
        raise SettingError(f"Invalid position_id {position_id}: the board is empty.")
    board = np.empty(SHAPE, np.int8)
    board[MOVER, 1:], board[OPPONENT, 1:] = mover, opponent
    board[:, OFF] = CHECKERS - sum(mover), CHECKERS - sum(opponent)
    return board
