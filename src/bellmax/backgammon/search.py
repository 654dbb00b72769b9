"""Selects plays by the network's value of the resulting position (1 ply), or after the best reply (2 plies)."""

from typing import NamedTuple

import numpy as np

from bellmax.backgammon import moves
from bellmax.backgammon.board import BAR, CHECKERS, MOVER, OFF, OPPONENT, SHAPE
from bellmax.backgammon.encoding import ACTIVE_INPUT, INCREMENT, INPUT_INDEX, MAX_ACTIVE_INPUTS
from bellmax.backgammon.moves import HITS, MAX_PLAYS, SOURCE, TARGET
from bellmax.backgammon.network import Network, compute_equity, compute_outputs, sum_inputs
from bellmax.backgammon.numba_jit import compile_inline, compile_native, i64

RANDOM_PLIES = 0  # the value of Player.plies that selects random moves


class Player(NamedTuple):
    network: Network
    plies: int
    width: int  # number of the best 1-ply plays that are searched at 2 plies


class SearchBuffers(NamedTuple):
    """Preallocated arrays for evaluating the plays of one roll."""

    plays: moves.PlayBuffers
    equities: np.ndarray
    is_searched: np.ndarray
    board: np.ndarray
    active: np.ndarray
    sums: np.ndarray  # hidden pre-activations before the play
    hidden: np.ndarray


def allocate_search_buffers(player: Player) -> SearchBuffers:
    sums, hidden = np.empty((2, player.network.input_weights.shape[1]), np.float32)
    equities, is_searched = np.empty(MAX_PLAYS, np.float32), np.empty(MAX_PLAYS, bool)
    board, active = np.empty(SHAPE, np.int8), np.empty(MAX_ACTIVE_INPUTS, ACTIVE_INPUT)
    return SearchBuffers(moves.allocate_play_buffers(), equities, is_searched, board, active, sums, hidden)


@compile_inline
def _update_hidden(
    weights: np.ndarray, board: np.ndarray, side: int, source: int, target: int, hidden: np.ndarray
) -> None:
    """Update the pre-activations `hidden` for a checker that moved from `source` to `target`, opponent on roll."""
    source_count, target_count = board[side, source] + 1, board[side, target]
    source_weights = weights[INPUT_INDEX[1 - side, source, source_count]]
    target_weights = weights[INPUT_INDEX[1 - side, target, target_count]]
    source_amount, target_amount = INCREMENT[source, source_count], INCREMENT[target, target_count]
    for index in range(len(hidden)):
        hidden[index] += target_amount * target_weights[index] - source_amount * source_weights[index]


@compile_native
def _evaluate_plays(network: Network, board: np.ndarray, count: int, length: int, buffers: SearchBuffers) -> int:
    """Write each play's 1-ply equity to `buffers.equities`, from `buffers.sums`. Return the best index."""
    best, winning_play, hidden = 0, -1, buffers.hidden
    for play in range(count):
        for index in range(len(hidden)):
            hidden[index] = buffers.sums[index]
        for index in range(length):
            step = buffers.plays.steps[play, index]
            moves.apply_step(board, step, i64(1))
            _update_hidden(network.input_weights, board, i64(MOVER), i64(step[SOURCE]), i64(step[TARGET]), hidden)
            if step[HITS]:
                _update_hidden(network.input_weights, board, i64(OPPONENT), BAR - step[TARGET], i64(BAR), hidden)
        buffers.equities[play] = -compute_equity(compute_outputs(network, hidden, board, i64(OPPONENT)))
        best = play if buffers.equities[play] > buffers.equities[best] else best
        if board[MOVER, OFF] == CHECKERS:  # a winning play takes precedence over any estimate
            winning_play = play
        for index in range(length):
            moves.apply_step(board, buffers.plays.steps[play, index], i64(-1))
    return best if winning_play < 0 else winning_play


@compile_inline
def _compute_expected_equity(network: Network, buffers: SearchBuffers) -> float:
    """Return the mean, over all 36 rolls, of the best play's equity from `buffers.board`."""
    sum_inputs(network, buffers.board, i64(OPPONENT), buffers.active, buffers.sums)
    total = 0.0
    for high in range(1, 7):
        for low in range(1, high + 1):
            count, length = moves.find_plays(buffers.board, high, low, buffers.plays)
            total += buffers.equities[_evaluate_plays(network, buffers.board, count, length, buffers)] * (
                1 if high == low else 2
            )
    return total / 36


@compile_native
def select_play(
    player: Player, board: np.ndarray, count: int, length: int, buffers: SearchBuffers, reply_buffers: SearchBuffers
) -> int:
    """Write the equities of the `count` plays in `buffers`, and return the best play's index."""
    sum_inputs(player.network, board, i64(OPPONENT), buffers.active, buffers.sums)
    best = candidate = _evaluate_plays(player.network, board, count, length, buffers)
    for play in range(count):
        buffers.is_searched[play] = False
    for _ in range(min(player.width, count) if player.plies == 2 else 0):
        moves.finish_turn(board, buffers.plays.steps[candidate, :length], reply_buffers.board)
        if reply_buffers.board[OPPONENT, OFF] == CHECKERS:
            break
        buffers.equities[candidate], buffers.is_searched[candidate] = (
            -_compute_expected_equity(player.network, reply_buffers),
            True,
        )
        best = candidate if buffers.equities[candidate] > buffers.equities[best] else best
        for play in range(count):
            is_better = buffers.is_searched[candidate] or buffers.equities[play] > buffers.equities[candidate]
            candidate = play if is_better and not buffers.is_searched[play] else candidate
    return best


def rank_plays(player: Player, board: np.ndarray, dice: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and equities of all plays, best first. Plays searched at 2 plies precede the others."""
    buffers = allocate_search_buffers(player)
    count, length = moves.find_plays(board, *dice, buffers.plays)
    best = select_play(player, board, count, length, buffers, allocate_search_buffers(player))
    order = np.lexsort((-buffers.equities[:count], ~buffers.is_searched[:count], np.arange(count) != best))
    return buffers.plays.steps[order, :length], buffers.equities[order]
