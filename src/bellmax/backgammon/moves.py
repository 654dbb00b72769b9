"""Legal move generation. A step moves one checker by one die, and a play is the sequence of steps of one turn."""

from typing import NamedTuple

import numpy as np

from bellmax.backgammon.board import BAR, HOME, MOVER, OFF, OPPONENT
from bellmax.backgammon.numba_jit import compile_inline, compile_native, i64, leading_zeros

MAX_PLAYS = 3060  # multisets of a double's 4 steps over 15 checkers
SOURCE, TARGET, HITS = 0, 1, 2
# Two steps change a point's count by -2 to 2, so a base-5 number identifies their effect uniquely.
_POWERS_OF_FIVE = 5 ** np.arange(BAR + 1, dtype=np.int64)


class PlayBuffers(NamedTuple):
    """Preallocated arrays for the plays of one roll."""

    steps: np.ndarray  # [play, step, SOURCE or TARGET or HITS]; the last row is the current search path
    effects: np.ndarray  # [play, 2]: the base-5 code of the moved checkers, and the bit mask of the hit blots


def allocate_play_buffers() -> PlayBuffers:
    return PlayBuffers(np.empty((MAX_PLAYS + 1, 4, 3), np.int8), np.empty((MAX_PLAYS, 2), np.int64))


@compile_inline
def apply_step(board: np.ndarray, step: np.ndarray, sign: int) -> None:
    """Apply `step` to `board` in place if `sign` is 1, or undo it if `sign` is -1."""
    source, target, hits = step[SOURCE], step[TARGET], step[HITS]
    board[MOVER, source] -= sign
    board[MOVER, target] += sign
    board[OPPONENT, BAR - target] -= sign * hits
    board[OPPONENT, BAR] += sign * hits


@compile_inline
def _get_highest_point(points: int) -> int:
    """Return the highest point in the bit mask `points`, or 0 if it is empty."""
    return 63 - leading_zeros(points | 1)


@compile_inline
def _get_source_points(occupied: int, unblocked: int, die: int) -> int:
    """Return the bit mask of the points from which a checker may move by `die`."""
    sources, rearmost = occupied & (unblocked << die), _get_highest_point(occupied)
    if rearmost == BAR:
        return sources & (1 << BAR)
    if rearmost <= HOME:  # bear off from the point equal to the die, or from the rearmost if it is lower
        return sources | (occupied & (1 << min(die, rearmost)))
    return sources


@compile_inline
def _add_if_new(plays: PlayBuffers, count: int, length: int) -> bool:
    """Return whether the current path, of one or two steps, reaches a position that the first `count` plays do not."""
    moved = hit = 0
    for index in range(length):
        step = plays.steps[MAX_PLAYS, index]
        moved += _POWERS_OF_FIVE[step[TARGET]] - _POWERS_OF_FIVE[step[SOURCE]]
        hit |= i64(step[HITS]) << step[TARGET]
    plays.effects[count, 0], plays.effects[count, 1] = moved, hit
    for other in range(count):  # noqa: SIM110 (Numba has no generator expressions)
        if plays.effects[other, 0] == moved and plays.effects[other, 1] == hit:
            return False
    return True


@compile_native
def find_plays(board: np.ndarray, die1: int, die2: int, plays: PlayBuffers) -> tuple[int, int]:
    """Write one play per reachable position to `plays`. Return the number of plays and their length in steps.

    A play must use the maximum possible pips, which requires both dice, or else the larger. A player with no legal
    step has one play, of length 0.
    """
    occupied = unblocked = i64(0)
    for point in range(1, BAR + 1):
        occupied |= i64(board[MOVER, point] > 0) << point
        unblocked |= i64(point < BAR and board[OPPONENT, BAR - point] < 2) << point
    is_double, path = die1 == die2, plays.steps[MAX_PLAYS]
    count, length, max_pips = 1, 0, 0

    # Depth-first search. A legal play stays legal when sorted from the rear, so only that order is searched.
    for order in range(1 if is_double else 2):
        depth, pips, max_source = 0, 0, BAR
        while True:
            die = die1 if (depth + order) % 2 == 0 else die2
            is_complete = depth == (4 if is_double else 2)
            source = (
                0
                if is_complete
                else _get_highest_point(_get_source_points(occupied, unblocked, die) & ((2 << max_source) - 1))
            )
            if source > 0:
                target = max(source - die, OFF)
                path[depth, SOURCE], path[depth, TARGET] = source, target
                path[depth, HITS] = target != OFF and board[OPPONENT, BAR - target] == 1
                apply_step(board, path[depth], i64(1))
                depth, pips, max_source = depth + 1, pips + die, source
                if pips > max_pips:
                    count, length, max_pips = 0, depth, pips
                if pips == max_pips and (is_double or _add_if_new(plays, count, length)):
                    for index in range(length):
                        for field in range(3):
                            plays.steps[count, index, field] = path[index, field]
                    count += 1
            elif depth > 0:
                depth, pips = depth - 1, pips - (die1 + die2 - die)
                apply_step(board, path[depth], i64(-1))
                source, target = i64(path[depth, SOURCE]), i64(path[depth, TARGET])
                max_source = source - 1
            else:
                break
            occupied &= ~(1 << source | 1 << target)
            occupied |= i64(board[MOVER, source] > 0) << source | i64(board[MOVER, target] > 0) << target
            occupied &= ~(1 << OFF)
    return count, length


@compile_native
def finish_turn(board: np.ndarray, steps: np.ndarray, after: np.ndarray) -> None:
    """Write the board after `steps` to `after`, with the other side on roll."""
    for point in range(BAR + 1):
        after[MOVER, point], after[OPPONENT, point] = board[OPPONENT, point], board[MOVER, point]
    for index in range(len(steps)):
        apply_step(after[::-1], steps[index], i64(1))


def list_legal_plays(board: np.ndarray, dice: tuple[int, int]) -> np.ndarray:
    """Return the steps of every legal play, shape (plays, length, 3), as in `PlayBuffers.steps`."""
    plays = allocate_play_buffers()
    count, length = find_plays(board, *dice, plays)
    return plays.steps[:count, :length].copy()


def apply_play(board: np.ndarray, steps: np.ndarray) -> np.ndarray:
    after = np.empty_like(board)
    finish_turn(board, steps, after)
    return after
