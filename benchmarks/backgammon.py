"""Checks backgammon against gnubg-nn, on Linux. docs/backgammon.md describes the method and the results."""

import argparse
import functools
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from processes import ALL_CORES, BENCHMARK_DIRECTORY, run_command

from bellmax import TDGammon
from bellmax.backgammon.board import BAR, MOVER, OFF, OPPONENT, count_points_won, make_starting_board, swap_sides
from bellmax.backgammon.moves import apply_play, list_legal_plays
from bellmax.backgammon.position_id import decode_position, encode_position
from bellmax.backgammon.results import MatchResult

COMMAND = Path(sys.executable).with_name("bellmax")
KNOWN_ANSWERS = BENCHMARK_DIRECTORY.parent / "tests" / "fixtures" / "backgammon-rules.txt"
RECORDED_TURN_COUNT = 3000


@functools.cache
def start_gnubg() -> subprocess.Popen:
    """Start gnubg_server.py in an environment that uv makes. It exits when this process closes its input."""
    command = [
        os.environ.get("UV", "uv"),
        "run",
        "--quiet",
        "--no-config",
        "--script",
        BENCHMARK_DIRECTORY / "gnubg_server.py",
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def call_gnubg(name: str, board: np.ndarray, *dice: int) -> Any:
    """Return the result of the server's function `name` for a board of shape (2, 26)."""
    server = start_gnubg()
    print(json.dumps([name, to_gnubg_board(board), *dice]), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline() or sys.exit(f"gnubg_server.py exited with status {server.wait()}."))


def list_gnubg_results(board: np.ndarray, dice: tuple[int, int]) -> list[list[list[int]]]:
    """Return the sorted boards after each of gnubg-nn's legal moves, in its layout. The mover stays last."""
    return sorted(call_gnubg("list_results", board, *dice) or [to_gnubg_board(board)])


def to_gnubg_board(board):
    """Convert to gnubg-nn's layout: the player on roll last, without the borne-off counts."""
    return board[::-1, 1:].tolist()


def generate_rolls(rng):
    yield tuple((rng.choice(6, 2, replace=False) + 1).tolist())
    while True:
        yield from map(tuple, rng.integers(1, 7, (64, 2)).tolist())


def generate_random_turns(rng):
    """Yield (board, dice, resulting boards) for each turn of an infinite sequence of random games."""
    while True:
        board, dice = make_starting_board(), generate_rolls(rng)
        while not count_points_won(board, OPPONENT):
            roll = next(dice)
            results = [apply_play(board, steps) for steps in list_legal_plays(board, roll)]
            yield board, roll, results
            board = results[rng.integers(len(results))]


def find_disagreements(turns):
    """Yield the turns whose position ID or legal moves differ from gnubg-nn's. A duplicate move is a difference."""
    for board, dice, results in turns:
        bellmax_results = sorted(to_gnubg_board(swap_sides(result)) for result in results)
        if bellmax_results != list_gnubg_results(board, dice) or encode_position(board) != call_gnubg(
            "get_position_id", board
        ):
            yield encode_position(board), dice


def apply_reference_move(board, steps):
    """Apply an opponent's move without Bellmax's rules."""
    board = board.copy()
    for source, target in steps:
        board[MOVER, source] -= 1
        board[MOVER, target] += 1
        if target != OFF and board[OPPONENT, BAR - target]:
            board[OPPONENT, BAR - target] -= 1
            board[OPPONENT, BAR] += 1
    assert board.min() >= 0
    return swap_sides(board)


def play_pubeval(board, dice):
    points = [max(index + 1, OFF) for index in call_gnubg("select_pubeval_move", board, *dice)]
    return apply_reference_move(board, zip(points[::2], points[1::2], strict=True))


def play_gnubg(board, dice):
    return apply_reference_move(board, call_gnubg("select_gnubg_move", board, *dice))


def play_td_gammon(model, plies, board, dice):
    return decode_position(model.best_move(encode_position(board), dice, plies))


def play_match(player, opponent, games, seed):
    points = []
    for game in range(games):
        board = make_starting_board()
        for turn, dice in enumerate(generate_rolls(np.random.default_rng([seed, game])), game):
            board = (player, opponent)[turn % 2](board, dice)
            if points_won := count_points_won(board, OPPONENT):
                points.append(-points_won if turn % 2 else points_won)
                break
    return MatchResult(np.array(points))


def check_rules(options):
    """Compare the legal moves on turns of random play."""
    mismatches = list(
        find_disagreements(itertools.islice(generate_random_turns(np.random.default_rng(options.seed)), options.turns))
    )
    print(f"{len(mismatches)} disagreements in {options.turns:,} turns", *mismatches[:10], sep="\n")
    sys.exit(bool(mismatches))


def record_answers(options: argparse.Namespace) -> None:
    """Write gnubg-nn's answers to KNOWN_ANSWERS, for turns of random play and for one with over 1,000 moves."""
    spread_board = np.zeros((2, 26), np.int8)
    spread_board[MOVER, 10:25], spread_board[OPPONENT, [OFF, 24]] = 1, (13, 2)
    turns = itertools.islice(generate_random_turns(np.random.default_rng(options.seed)), RECORDED_TURN_COUNT)
    lines = [
        f"# Answers of gnubg-nn 1.1.0a11, written by: benchmarks/backgammon.py record_answers --seed {options.seed}",
        "# Position ID, dice, number of legal moves, and SHA-256 prefix of the board and the sorted resulting boards.",
    ]
    for board, dice, *_ in [(spread_board, (2, 2)), *turns]:
        results = list_gnubg_results(board, dice)
        digest = hashlib.sha256(np.array([to_gnubg_board(board), *results], np.int8).tobytes()).hexdigest()[:8]
        lines.append(f"{call_gnubg('get_position_id', board)} {dice[0]}{dice[1]} {len(results)} {digest}")
    KNOWN_ANSWERS.write_text("\n".join(lines) + "\n", "utf-8")


def check_harness(options):
    """Play 0-ply gnubg against pubeval, whose published result is about +0.63 points per game."""
    print(f"gnubg against pubeval: {play_match(play_gnubg, play_pubeval, options.games, options.seed)}")


def measure_strength(options):
    """Time the default training, unless --run names a finished one, and play its network against an opponent."""
    with tempfile.TemporaryDirectory() as directory:
        if options.run is None:
            start_time = time.perf_counter()
            run_command([COMMAND, "backgammon", "train", "--out", directory, "--seed", options.seed])
            print(f"seed {options.seed}: trained in {time.perf_counter() - start_time:.0f} s on {len(ALL_CORES)} cores")
        model = TDGammon.load(options.run or directory)
    opponent = {"pubeval": play_pubeval, "gnubg": play_gnubg}[options.opponent]
    for plies in options.plies:
        result = play_match(functools.partial(play_td_gammon, model, plies), opponent, options.games, options.seed)
        print(f"{plies}-ply against {options.opponent}: {result}", flush=True)


if __name__ == "__main__":
    jobs = {
        "rules": check_rules,
        "record_answers": record_answers,
        "harness": check_harness,
        "strength": measure_strength,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--seed", type=int, default=0, help="for training and for the dice")
    parser.add_argument("--turns", type=int, default=100_000)
    parser.add_argument("--games", type=int, default=10_000)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--plies", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--opponent", choices=["pubeval", "gnubg"], default="pubeval")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
