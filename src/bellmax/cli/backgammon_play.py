"""Implements `bellmax backgammon play`."""

import itertools
import secrets
from pathlib import Path

import numpy as np

from bellmax.backgammon.agent import TDGammon
from bellmax.backgammon.board import OPPONENT, count_points_won, make_starting_board, swap_sides
from bellmax.backgammon.drawing import render_board
from bellmax.backgammon.games import derive_dice_key, roll_dice
from bellmax.backgammon.moves import apply_play
from bellmax.backgammon.notation import parse_play
from bellmax.backgammon.position_id import decode_position, encode_position
from bellmax.backgammon.results import Move
from bellmax.errors import SettingError
from bellmax.prng import Stream

_PLAYER_NAMES = "You", "TD-Gammon"
_HINT_COUNT = 5
_RESULT_LABELS = {1: "1 point", 2: "a gammon, 2 points", 3: "a backgammon, 3 points"}
_HELP = """You are X, and move from 24 down to 1. Each side's moves are in its own numbering: O's 24 is your 1.
Type a move, such as 24/18 13/11, bar/22* or 6/off(2). Or: hint, moves (all the legal ones), help, quit."""


def run_game(run: Path, plies: int, seed: int | None, position: str | None) -> None:
    model = TDGammon.load(run, plies=plies)
    board = make_starting_board() if position is None else decode_position(position)
    key = derive_dice_key(secrets.randbits(31) if seed is None else seed, Stream.EVALUATION)
    print(_HELP)
    is_user = True
    for turn in itertools.count(0 if position is None else 1):
        dice = roll_dice(key, 0, turn)[:2]
        if turn == 0:
            is_user = dice[0] > dice[1]
            print(f"You roll {dice[0]} and TD-Gammon rolls {dice[1]}, so {'you open' if is_user else 'it opens'}.")
        moves = model.ranked_moves(encode_position(board), dice)
        move = _read_user_move(board, dice, moves) if is_user else moves[0]
        if move is None:
            print(f"The game is left unfinished. To resume with new dice: --position {encode_position(board)}")
            return
        print(f"{'You play' if is_user else 'TD-Gammon plays'} {max(dice)}-{min(dice)}: {move.notation}")
        board, is_user = decode_position(move.position_id), not is_user
        if points := count_points_won(board, OPPONENT):
            print(f"\n{render_board(board if is_user else swap_sides(board), _PLAYER_NAMES)}\n")
            print(f"{'TD-Gammon wins' if is_user else 'You win'} {_RESULT_LABELS[points]}.")
            return


def _read_user_move(board: np.ndarray, dice: tuple[int, int], moves: list[Move]) -> Move | None:
    """Prompt until the user enters one of the legal `moves`. Return None if the user quits."""
    print(f"\n{render_board(board, _PLAYER_NAMES)}\n")
    while len(moves) > 1:
        try:
            text = input(f"Your roll is {max(dice)}-{min(dice)}> ").strip().lower()
        except EOFError:
            print()
            return None
        if text in ("quit", "exit", "q"):
            return None
        if text in ("help", "?", ""):
            print(_HELP)
        elif text in ("hint", "h"):
            for rank, move in enumerate(moves[:_HINT_COUNT], 1):
                print(f"{rank}. {move.notation:<28} {move.equity:+.3f} points")
        elif text == "moves":
            print("\n".join(sorted(move.notation for move in moves)))
        else:
            try:
                position_id = encode_position(apply_play(board, parse_play(text, board, dice)))
            except SettingError as error:
                print(error)
            else:
                return next(move for move in moves if move.position_id == position_id)
    return moves[0]
