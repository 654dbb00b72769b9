"""Plays complete games. A game depends only on the players, the key and its index, not on the thread count."""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from bellmax.backgammon.board import OPPONENT, SHAPE, count_points_won, make_starting_board
from bellmax.backgammon.moves import find_plays, finish_turn
from bellmax.backgammon.numba_jit import compile_inline, compile_native, i64
from bellmax.backgammon.search import RANDOM_PLIES, Player, SearchBuffers, allocate_search_buffers, select_play
from bellmax.prng import Stream, derive_seed

MAX_TURNS = 2047  # games between untrained networks can be very long
_GAMES_PER_TASK = 16
_MAX_PENDING_TASKS = 64
_PlayerBuffers = tuple[SearchBuffers, SearchBuffers]  # for the player's move and the opponent's reply


class GameBatch(NamedTuple):
    boards: np.ndarray  # (games, MAX_TURNS + 1, *SHAPE), from the perspective of the player on roll
    turns: np.ndarray
    points: np.ndarray  # won by the first player; 0 if the game was truncated


def derive_dice_key(seed: int, stream: Stream) -> np.uint64:
    return derive_seed(seed, stream).view(np.uint64)[0]


@compile_inline
def _generate_bits(key: np.uint64, counter: int) -> np.uint64:
    """Return output `counter` of SplitMix64 (Steele et al. 2014)."""
    bits = key + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compile_native
def roll_dice(key: np.uint64, game: int, turn: int) -> tuple[int, int, int]:
    """Return two dice, which differ on the opening turn, and an extra random integer."""
    bits = i64(_generate_bits(_generate_bits(key, game), turn) >> np.uint64(1))
    first, bits = bits % 6, bits // 6
    second = (first + 1 + bits % 5) % 6 if turn == 0 else bits % 6
    return first + 1, second + 1, bits // 30


@compile_native
def _play_batch(
    players: tuple[Player, Player], buffers: tuple[_PlayerBuffers, ...], key: np.uint64, first_game: int, out: GameBatch
) -> None:
    for index in range(len(out.turns)):
        boards, game = out.boards[index], first_game + index
        for turn in range(MAX_TURNS):
            side = (game + turn) % 2  # the players alternate the opening move
            player, (ply, reply) = players[side], buffers[side]
            die1, die2, random_integer = roll_dice(key, game, turn)
            count, length = find_plays(boards[turn], die1, die2, ply.plays)
            if player.plies == RANDOM_PLIES or count == 1:
                play = random_integer % count
            else:
                play = select_play(player, boards[turn], count, length, ply, reply)
            finish_turn(boards[turn], ply.plays.steps[play, :length], boards[turn + 1])
            points = count_points_won(boards[turn + 1], i64(OPPONENT))
            out.turns[index], out.points[index] = turn + 1, -points if side else points
            if points:
                break


def play_games(
    players: tuple[Player, Player], key: np.uint64, game_indices: range, pool: Executor
) -> Iterator[GameBatch]:
    """Yield the games of `game_indices` in order, in batches, while `pool` plays the later ones."""

    def play_task(first_game: int) -> GameBatch:
        count = min(_GAMES_PER_TASK, game_indices.stop - first_game)
        boards = np.empty((count, MAX_TURNS + 1, *SHAPE), np.int8)
        boards[:, 0] = make_starting_board()
        games = GameBatch(boards, np.empty(count, int), np.empty(count, int))
        buffers = tuple((allocate_search_buffers(player), allocate_search_buffers(player)) for player in players)
        _play_batch(players, buffers, key, first_game, games)
        return games

    if len(game_indices) <= _GAMES_PER_TASK:  # a single task runs faster on the calling thread
        return iter([play_task(game_indices.start)])
    return pool.map(play_task, game_indices[::_GAMES_PER_TASK], buffersize=_MAX_PENDING_TASKS)
