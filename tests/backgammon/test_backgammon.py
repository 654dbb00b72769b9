import functools
import hashlib
import io
import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bellmax
from bellmax import BaseCallback, CheckpointCallback, ProgressBarCallback, TDGammon
from bellmax.backgammon.board import count_points_won, make_starting_board, swap_sides
from bellmax.backgammon.drawing import render_board
from bellmax.backgammon.games import GameBatch, play_games, roll_dice
from bellmax.backgammon.moves import apply_play, list_legal_plays
from bellmax.backgammon.network import Network, init_network
from bellmax.backgammon.notation import format_play, parse_play
from bellmax.backgammon.position_id import decode_position, encode_position
from bellmax.backgammon.search import RANDOM_PLIES, Player
from bellmax.backgammon.td_lambda import allocate_backprop_buffers, learn_from_games
from bellmax.checkpoints import model_file
from bellmax.checkpoints.run_directory import RunDirectory
from bellmax.cli import backgammon_train
from bellmax.errors import ModelFileError, SettingError

ROOT = Path(__file__).parents[2]
START_POSITION = "4HPwATDgc/ABMA"
SMALL_SETTINGS = {"hidden_units": 16, "seed": 0}


def make_board(mover_points, opponent_points):
    """Both arguments map the mover's point numbers (the opponent's bar is 0) to counts. The rest are borne off."""
    board = np.zeros((2, 26), np.int8)
    board[0, list(mover_points)] = list(mover_points.values())
    board[1, [25 - point for point in opponent_points]] = list(opponent_points.values())
    board[:, 0] = 15 - board.sum(1)
    return board


def get_weights(model):
    return np.concatenate([array.ravel() for array in model._state.network])


@pytest.fixture(scope="module")
def trained_model():
    return TDGammon(hidden_units=32, seed=0).learn(5000)


@pytest.fixture(scope="module")
def gnubg_answers() -> list[str]:
    """One line for each turn. The first turn has over 1,000 moves, and the others are from random play."""
    lines = (ROOT / "tests/fixtures/backgammon-rules.txt").read_text("utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def format_answer(board: np.ndarray, dice: tuple[int, int]) -> str:
    """Return Bellmax's line for a turn. The digest covers `board` and its results, in gnubg-nn's layout."""
    results = sorted(swap_sides(apply_play(board, steps))[::-1, 1:].tolist() for steps in list_legal_plays(board, dice))
    digest = hashlib.sha256(np.array([board[::-1, 1:], *results], np.int8).tobytes()).hexdigest()[:8]
    return f"{encode_position(board)} {dice[0]}{dice[1]} {len(results)} {digest}"


def play_random_games(count):
    player = Player(init_network(1, np.random.default_rng(0)), RANDOM_PLIES, 1)
    with ThreadPoolExecutor(1) as pool:
        return next(play_games((player, player), np.uint64(0), range(count), pool))


def generate_random_turns(games):
    rng, batch = np.random.default_rng(0), play_random_games(games)
    for boards, turns in zip(batch.boards, batch.turns, strict=True):
        for board in boards[:turns]:
            yield board, tuple(rng.integers(1, 7, 2).tolist())


# Rules


@pytest.mark.parametrize(
    ("mover_points", "opponent_points", "dice", "expected"),
    [
        pytest.param({24: 1}, {13: 2}, (5, 6), {"24/18"}, id="the larger die if only one can be played"),
        pytest.param({24: 1}, {13: 2, 18: 2}, (6, 5), {"24/19"}, id="the smaller if the larger is blocked"),
        pytest.param({24: 1, 10: 1}, {20: 2, 6: 2}, (6, 4), {"24/14"}, id="both dice if possible"),
        pytest.param({25: 1, 8: 1}, {19: 2, 22: 1}, (6, 3), {"bar/22*/16", "bar/22* 8/2"}, id="entering"),
        pytest.param({25: 2, 8: 1}, {19: 2}, (6, 3), {"bar/22"}, id="nothing moves while one is on the bar"),
        pytest.param({25: 1, 8: 1}, {19: 2, 22: 2}, (6, 3), {"no move"}, id="shut out"),
        pytest.param({24: 2}, {16: 2}, (4, 4), {"24/20(2)"}, id="part of a double"),
        pytest.param({13: 1}, {10: 1}, (3, 1), {"13/9", "13/10*/9"}, id="with or without the hit"),
        pytest.param({7: 1, 2: 1}, {24: 1}, (6, 2), {"7/1 2/off", "7/off"}, id="home, then off"),
        pytest.param({5: 1, 2: 2}, {24: 1}, (6, 4), {"5/off 2/off", "5/1 2/off"}, id="a large die takes the rearmost"),
        pytest.param({6: 1, 2: 1}, {1: 2}, (5, 5), {"no move"}, id="a large die cannot skip the rearmost"),
        pytest.param({6: 2, 3: 3}, {24: 1}, (6, 6), {"6/off(2) 3/off(2)"}, id="a double bears off four"),
    ],
)
def test_legal_plays_match_hand_computed_ones(mover_points, opponent_points, dice, expected):
    assert sorted(map(format_play, list_legal_plays(make_board(mover_points, opponent_points), dice))) == sorted(
        expected
    )


def test_a_hit_sends_the_blot_to_the_bar():
    board = make_board({13: 1}, {10: 1, 1: 2})
    assert_array_equal(
        swap_sides(apply_play(board, parse_play("13/10*/9", board, (3, 1)))), make_board({9: 1}, {0: 1, 1: 2})
    )


def test_a_roll_with_over_1000_plays_agrees_with_gnubg(gnubg_answers):
    spread_board = make_board(dict.fromkeys(range(10, 25), 1), {1: 2})
    assert (
        len(list_legal_plays(spread_board, (2, 2))) > 1000 and format_answer(spread_board, (2, 2)) == gnubg_answers[0]
    )


@pytest.mark.parametrize(
    ("opponent_points", "points"), [({3: 14}, 1), ({24: 14, 7: 1}, 2), ({24: 14, 6: 1}, 3), ({24: 14, 0: 1}, 3)]
)
def test_gammons_and_backgammons_score_two_and_three_points(opponent_points, points):
    assert (
        count_points_won(make_board({}, opponent_points), 0),
        count_points_won(make_board({1: 1}, opponent_points), 0),
    ) == (points, 0)


def test_moves_and_ids_agree_with_gnubg(gnubg_answers):
    assert len(gnubg_answers) > 3000
    for expected in gnubg_answers:
        position_id, (first_die, second_die), *_ = expected.split()
        assert format_answer(decode_position(position_id), (int(first_die), int(second_die))) == expected


def test_dice_are_fair_and_the_opening_roll_is_no_double():
    for turn, probabilities in ((0, (1 - np.eye(6)) / 30), (1, np.full((6, 6), 1 / 36))):
        counts = np.zeros((6, 6))
        for game in range(18_000):
            first, second, _ = roll_dice(np.uint64(0), game, turn)
            counts[first - 1, second - 1] += 1
        assert_allclose(counts, 18_000 * probabilities, rtol=0.16)


# Position IDs, notation and the drawing


def test_position_ids_match_known_values_and_round_trip():
    assert encode_position(make_starting_board()) == START_POSITION
    opened = apply_play(make_starting_board(), parse_play("8/5 6/5", make_starting_board(), (3, 1)))
    assert encode_position(opened) == "sGfwATDgc/ABMA"
    for board, _ in generate_random_turns(2):
        assert_array_equal(decode_position(encode_position(board)), board)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START_POSITION[:-1], "14 Base64 characters"),
        (None, "14 Base64 characters"),
        ("/////////////w", "more than 15"),
        ("AQAAAAAAAAAAgA", "beyond the last point"),
        ("AAAAAAAAAAAAAA", "empty"),
        (encode_position(make_board({5: 1}, {5: 1})), "both sides have checkers on the 5 point"),
        (encode_position(make_board({5: 1}, {})), "the game is over"),
    ],
)
def test_invalid_position_ids_are_rejected(text, message):
    with pytest.raises(SettingError, match=message):
        TDGammon(**SMALL_SETTINGS).best_move(text, (3, 1))


def test_play_notation_round_trips():
    for board, dice in generate_random_turns(2):
        for steps in list_legal_plays(board, dice)[:8]:
            if len(steps):
                assert_array_equal(parse_play(format_play(steps), board, dice), steps)


@pytest.mark.parametrize(
    ("mover_points", "opponent_points", "dice", "text", "expected"),
    [
        ({24: 2, 13: 2}, {1: 2}, (6, 2), "13/11, 24-18", "24/18 13/11"),
        ({24: 2}, {1: 2}, (6, 5), "18/13 24/18", "24/13"),
        ({25: 1, 8: 1}, {22: 1}, (3, 1), "Bar/22 8/7", "bar/22* 8/7"),
        ({6: 3}, {24: 2}, (3, 3), "6/0 (2)", "6/off(2)"),
        ({13: 2, 8: 2}, {5: 1}, (3, 3), "8/5(2)* 13/10(2)", "13/10(2) 8/5*(2)"),
        ({13: 1}, {10: 1}, (3, 1), "13/9", "13/9"),
        ({13: 1}, {10: 1, 12: 2}, (3, 1), "13/9", "13/10*/9"),
        ({3: 1}, {24: 2}, (6, 1), "3/off", "3/off"),
    ],
)
def test_alternative_play_notations_are_parsed(mover_points, opponent_points, dice, text, expected):
    assert format_play(parse_play(text, make_board(mover_points, opponent_points), dice)) == expected


@pytest.mark.parametrize(
    ("mover_points", "text", "message"),
    [
        ({13: 1}, "13/9", r"could mean 13/10\*/9 or 13/12\*/9"),
        ({13: 1}, "13/26", "Cannot read '13/26'"),
        ({13: 1}, "13/17", "wrong way"),
        ({13: 1}, "13/9*", "no blot to hit on 9"),
        ({13: 1}, "13/10", "use both"),
        ({13: 1}, "8/5 6/5", "none on point 8"),
        ({13: 1, 5: 1}, "13/12 5/2", "point 2 is blocked"),
        ({13: 1, 3: 1}, "13/12 3/off", "must be home"),
        ({25: 1, 13: 2}, "13/10 13/12", "must enter first"),
    ],
)
def test_an_illegal_play_is_rejected_with_its_reason(mover_points, text, message):
    with pytest.raises(SettingError, match=message):
        parse_play(text, make_board(mover_points, {12: 1, 10: 1, 2: 2}), (3, 1))


def test_a_board_is_rendered_as_text():
    assert render_board(make_board({25: 1, 13: 2, 6: 7}, {0: 2, 1: 1, 19: 3}), ("Me", "It")).splitlines() == [
        " O It: 92 pips, 9 off",
        " 13 14 15 16 17 18      19 20 21 22 23 24",
        "+------------------+---+------------------+",
        "| X  .  .  .  .  . | X | O  .  .  .  .  . |",
        "| X                |   | O                |",
        "|                  |   | O                |",
        "|                  |   |                  |",
        "|                  |   |                  |",
        "|                  |BAR|                  |",
        "|                  |   | 7                |",
        "|                  |   | X                |",
        "|                  |   | X                |",
        "|                  | O | X                |",
        "| .  .  .  .  .  . | O | X  .  .  .  .  O |",
        "+------------------+---+------------------+",
        " 12 11 10  9  8  7       6  5  4  3  2  1",
        " X Me: 93 pips, 5 off",
    ]


# The network, the search and TD(lambda), against dense versions in float64


def compute_dense_inputs(board):
    inputs = []
    for off, *points, bar in board.tolist():
        inputs += [unit for n in points for unit in (n >= 1, n >= 2, n >= 3, max(n - 3, 0) / 2)] + [bar / 2, off / 15]
    return np.array([*inputs, 1, 0])


def compute_dense_outputs(network, board):
    """The five outputs, and the gradient of each with respect to all the weights."""
    inputs = compute_dense_inputs(board)
    hidden = 1 / (1 + np.exp(-inputs @ network.input_weights))
    outputs = 1 / (1 + np.exp(-network.output_weights @ hidden - network.output_bias))
    outputs *= [1, *[board[1, 0] == 0] * 2, *[board[0, 0] == 0] * 2]
    if lost := count_points_won(board, 1):
        outputs = np.array([0.0, 0, 0, lost >= 2, lost == 3])
    derivatives = np.diag(outputs * (1 - outputs))
    input_gradients = np.einsum("i,oh->oih", inputs, derivatives @ network.output_weights * hidden * (1 - hidden))
    output_gradients = np.einsum("op,h->oph", derivatives, hidden)
    return outputs, np.hstack([input_gradients.reshape(5, -1), output_gradients.reshape(5, -1), derivatives])


def split_by_layer(change, hidden_units=4):
    return np.split(change, [198 * hidden_units, 203 * hidden_units])


def compute_dense_equity(network, board):
    return compute_dense_outputs(network, board)[0] @ [2, 1, 1, -1, -1] - 1


def compute_best_dense_equity(network, board, dice):
    return max(-compute_dense_equity(network, apply_play(board, steps)) for steps in list_legal_plays(board, dice))


def test_incremental_equities_match_a_dense_network(trained_model):
    for board, dice in generate_random_turns(1):
        moves = trained_model.ranked_moves(encode_position(board), dice)
        expected = [
            -compute_dense_equity(trained_model._state.network, decode_position(move.position_id)) for move in moves
        ]
        assert_allclose([move.equity for move in moves], expected, atol=1e-4)
        assert trained_model.best_move(encode_position(board), dice) == moves[0].position_id
        assert count_points_won(decode_position(moves[0].position_id), 1) or expected[0] > max(expected) - 1e-4


def test_two_plies_average_the_best_replies_to_the_most_promising_moves(trained_model, tmp_path):
    trained_model.save(tmp_path / "model")
    model = TDGammon.load(tmp_path / "model", plies=2, search_width=3)
    start = encode_position(make_board({13: 1, 8: 1, 6: 13}, {5: 1, 1: 1, 24: 13}))
    shallow, deep = model.ranked_moves(start, (3, 1), plies=1), model.ranked_moves(start, (3, 1))
    assert {move.notation for move in deep[:3]} == {move.notation for move in shallow[:3]} and deep[3:] == shallow[3:]
    rolls, network = list(itertools.product(range(1, 7), repeat=2)), model._state.network
    replies = [
        [compute_best_dense_equity(network, decode_position(move.position_id), dice) for dice in rolls]
        for move in deep[:3]
    ]
    expected = -np.mean(replies, axis=1)
    assert_allclose([move.equity for move in deep[:3]], expected, atol=1e-4)
    assert model.best_move(start, (1, 3)) == deep[expected.argmax()].position_id == deep[0].position_id


@pytest.mark.parametrize("plies", [1, 2])
def test_a_win_is_taken_even_if_the_network_expects_more_later(plies):
    model = TDGammon(**SMALL_SETTINGS)
    model._state.network.output_bias[:] = -9, -9, -9, 9, 9
    last_turn = encode_position(make_board({5: 1, 1: 1}, {12: 15}))
    assert model.ranked_moves(last_turn, (5, 1), plies)[0] == (
        "5/off 1/off",
        encode_position(swap_sides(make_board({}, {12: 15}))),
        2,
    )


def test_probabilities_match_a_dense_network_and_are_exact_for_decided_outcomes(trained_model):
    assert_allclose(
        trained_model.probabilities(START_POSITION),
        compute_dense_outputs(trained_model._state.network, make_starting_board())[0],
        atol=1e-5,
    )
    assert trained_model.probabilities(encode_position(make_board({24: 15}, {}))) == (0, 0, 0, 1, 1)
    assert trained_model.probabilities(encode_position(make_board({}, {24: 15}))) == (1, 1, 0, 0, 0)
    race = trained_model.probabilities(encode_position(make_board({1: 2}, {19: 14})))
    assert race.win > 0.9 and race.win_gammon == race.lose_gammon == 0


# The two updates agree to first order in `rate`, so it is the smallest that float32 weights resolve.
@pytest.mark.parametrize(("trace_decay", "rate"), [(0.0, 1e-3), (0.7, 1e-3), (1.0, 1e-4)])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_the_update_is_tesauros_equation_with_eligibility_traces(trace_decay, rate, is_truncated):
    boards, turns, points = play_random_games(1)
    game = GameBatch(boards, turns - 10 * is_truncated, points)
    network = init_network(4, np.random.default_rng(0))

    # As in the paper, every prediction is for the same player: the one who opened.
    predictions, gradients = [], []
    for turn, board in enumerate(boards[0, : game.turns[0] + 1]):
        outputs, gradient = compute_dense_outputs(network, board)
        if turn % 2:
            flip = np.eye(5)[[0, 3, 4, 1, 2]] * [-1, 1, 1, 1, 1]
            outputs, gradient = flip @ outputs + [1, 0, 0, 0, 0], flip @ gradient
        predictions.append(outputs)
        gradients.append(gradient)
    traces = expected = 0
    for turn in range(game.turns[0]):
        traces = trace_decay * traces + gradients[turn]
        expected = expected + rate * (predictions[turn + 1] - predictions[turn]) @ traces

    learned = network.copy()
    learn_from_games(learned, game, np.array([rate]), trace_decay, allocate_backprop_buffers(network))
    for name, before, after, change in zip(Network._fields, network, learned, split_by_layer(expected), strict=True):
        assert np.linalg.norm((after - before).ravel() - change) < 0.02 * np.linalg.norm(change), name


def test_at_a_large_rate_each_turn_is_updated_towards_its_lambda_return():
    games, network = play_random_games(2), init_network(4, np.random.default_rng(0))
    expected = Network(*(array.astype(float) for array in network))
    for boards, turns, rate in zip(games.boards, games.turns, (0.3, 0.1), strict=True):
        outputs = lambda_return = compute_dense_outputs(expected, boards[turns])[0]
        for board in boards[:turns][::-1]:
            lambda_return = (0.3 * outputs + 0.7 * lambda_return)[[0, 3, 4, 1, 2]] * [-1, 1, 1, 1, 1] + [1, 0, 0, 0, 0]
            outputs, gradient = compute_dense_outputs(expected, board)
            for array, change in zip(
                expected, split_by_layer(rate * (lambda_return - outputs) @ gradient), strict=True
            ):
                array += change.reshape(array.shape)
    learn_from_games(network, games, np.array([0.3, 0.1]), 0.7, allocate_backprop_buffers(network))
    for array, expected_array in zip(network, expected, strict=True):
        assert_allclose(array, expected_array, atol=1e-5)


# The agent


def test_self_play_learns(trained_model):
    assert trained_model.num_timesteps == 5000 and 40 < trained_model.num_updates / 5000 < 150
    assert trained_model.match("random", 200).win_rate > 0.95
    assert trained_model.match(TDGammon(**SMALL_SETTINGS), 200).points_per_game > 1
    assert abs(trained_model.match(trained_model, 500).points_per_game) < 0.25


def test_weights_are_independent_of_thread_count_and_interruptions(tmp_path):
    uninterrupted = TDGammon(**SMALL_SETTINGS, n_threads=1).learn(600)
    paused = TDGammon(**SMALL_SETTINGS, n_threads=3).learn(
        600, [CheckpointCallback(300, tmp_path), BaseCallback(every=77)]
    )
    resumed = bellmax.load(tmp_path / "rl_model_300_steps").learn(300, reset_num_timesteps=False)
    for other in (paused, resumed):
        assert_array_equal(get_weights(other), get_weights(uninterrupted))
        assert (other.num_timesteps, other.num_updates) == (600, uninterrupted.num_updates)
    assert not np.array_equal(get_weights(TDGammon(hidden_units=16, seed=1).learn(600)), get_weights(uninterrupted))


def test_callbacks_count_games_and_can_stop_training():
    recorded = []

    def record_step(local, _):
        recorded.append(local["self"].num_timesteps)
        return len(recorded) < 3

    model = TDGammon(**SMALL_SETTINGS).learn(100, record_step)
    assert recorded == [1, 2, 3] and model.num_timesteps == 3
    assert model.learn(5, reset_num_timesteps=False).num_timesteps == 8
    assert model.learn(5).num_timesteps == 5


def test_the_learning_rate_follows_its_schedule():
    model, recorded = TDGammon(**SMALL_SETTINGS, learning_rate=[0.1, 0, 0]), []
    model.learn(8, lambda *_: recorded.append(get_weights(model)))
    assert [not np.array_equal(*pair) for pair in itertools.pairwise(recorded)] == [True] * 3 + [False] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: TDGammon(hidden_unit=8), "Did you mean 'hidden_units'"),
        (lambda _: TDGammon(td_lambda=1.5), "td_lambda must be"),
        (lambda model: model.best_move(START_POSITION, (7, 1)), "Each die must be"),
        (lambda model: model.best_move(START_POSITION, "31"), "dice must be"),
        (lambda model: model.best_move(START_POSITION, (3, 1), plies=3), "plies must be"),
        (lambda model: model.match("pubeval"), "opponent must be"),
        (lambda model: model.learn(-1), "total_timesteps must be"),
        (lambda model: model.learn(2, lambda *_: model.learn(1)), "during learn"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(SettingError, match=message):
        call(TDGammon(**SMALL_SETTINGS))


def test_set_random_seed_seeds_td_gammon(monkeypatch):
    monkeypatch.setattr("bellmax.agents.base.BaseAgent.seed_source", None)
    seeds = [bellmax.set_random_seed(seed) or TDGammon().seed for seed in (1, 1, 2)]
    assert seeds[0] == seeds[1] != seeds[2]


def test_save_does_not_overwrite_a_replay_file(tmp_path):
    model_file.write_file(tmp_path / "replay", {"content": "replay"}, {})
    with pytest.raises(ModelFileError, match="holds a replay"):
        TDGammon(**SMALL_SETTINGS).save(tmp_path / "replay")


def test_load_rejects_incompatible_files_and_arguments(trained_model, tmp_path):
    trained_model.save(tmp_path / "model")
    with pytest.raises(SettingError, match="hidden_units cannot change"):
        bellmax.load(tmp_path / "model", hidden_units=8)
    with pytest.raises(SettingError, match="takes no env"):
        bellmax.load(tmp_path / "model", env="CartPole-v1")
    model_file.write_file(tmp_path / "other", {"algorithm": "DQN"}, {})
    with pytest.raises(ModelFileError, match="a DQN model"):
        TDGammon.load(tmp_path / "other")
    with pytest.raises(ModelFileError, match="a TDGammon model"):
        bellmax.DQN.load(tmp_path / "model")


def test_the_manual_has_every_setting_and_its_example_runs(tmp_path, monkeypatch):
    page, learn = (ROOT / "docs/backgammon.md").read_text("utf-8"), TDGammon.learn
    assert [name for name in vars(TDGammon().settings) if f"`{name}`" not in page] == []
    monkeypatch.setattr(TDGammon, "learn", lambda self, _, **options: learn(self, 20, **options))
    monkeypatch.chdir(tmp_path)
    exec(page.partition("```py\n")[2].partition("```")[0].replace("games=1000", "games=2"), names := {})
    assert names["model"].num_timesteps == 20 and names["result"].points.shape == (2,)


# The commands

TRAIN_ARGUMENTS = ["train", "--games", "600", "--seed", "0", "--set", "hidden_units=16", "--out"]


@pytest.fixture
def command(bellmax):
    return functools.partial(bellmax, "backgammon")


def test_train_protects_a_run_and_match_scores_it(command):
    assert "game 600/600" in command(*TRAIN_ARGUMENTS, "run")
    saved = Path("run/model.safetensors").read_bytes()
    assert "--resume or --overwrite" in command(*TRAIN_ARGUMENTS, "run", status=2)
    assert "td_lambda must be" in command(*TRAIN_ARGUMENTS, "run", "--overwrite", "--set", "td_lambda=2", status=2)
    assert "Only --games" in command(*TRAIN_ARGUMENTS, "run", "--resume", status=2)
    assert "600 games already" in command("train", "--resume", "--out", "run")
    assert "no run to resume" in command("train", "--resume", "--out", "elsewhere", status=2)
    assert Path("run/model.safetensors").read_bytes() == saved

    assert str(bellmax.load("run").match("random", 40, seed=3)) in command("match", "run", "--games=40", "--seed=3")
    deeper = bellmax.load("run", plies=2).match(bellmax.load("run"), 4)
    assert str(deeper) in command("match", "run", "run", "--games=4", "--plies=2")
    command("train", "--resume", "--out", "run", "--games", "700")
    assert bellmax.load("run").num_timesteps == 700
    command(*TRAIN_ARGUMENTS, "run", "--overwrite")
    assert bellmax.load("run").num_timesteps == 600


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_stopped_by_a_signal_resumes_to_the_same_weights(command, monkeypatch, signal_number):
    train_on_games = TDGammon._train_on_games

    def send_signal_and_train(model, *args):
        os.kill(os.getpid(), signal_number)
        return train_on_games(model, *args)

    with monkeypatch.context() as patch:
        patch.setattr(TDGammon, "_train_on_games", send_signal_and_train)
        assert "Stopped at game 256" in command(*TRAIN_ARGUMENTS, "run", status=128 + signal_number)
    assert "at game 256 of 600" in command("train", "--resume", "--out", "run")
    assert_array_equal(get_weights(bellmax.load("run")), get_weights(TDGammon(**SMALL_SETTINGS).learn(600)))


def test_a_run_has_one_writer_and_generic_resume_rejects_it(command):
    command(*TRAIN_ARGUMENTS, "run")
    with pytest.raises(SettingError, match="is a backgammon run"):
        bellmax.resume("run")
    other = RunDirectory("run")
    assert "is in use" in command(*TRAIN_ARGUMENTS, "run", "--overwrite", status=2)
    other.release_lock()


def test_train_saves_periodically(command, monkeypatch):
    train_on_games, saved_game_counts = TDGammon._train_on_games, []

    def record_and_train(*args):
        saved_game_counts.append(bellmax.load("run").num_timesteps)
        return train_on_games(*args)

    assert backgammon_train.SECONDS_BETWEEN_SAVES < 60
    monkeypatch.setattr(backgammon_train, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(TDGammon, "_train_on_games", record_and_train)
    command(*TRAIN_ARGUMENTS, "run")
    assert saved_game_counts == [0, 256, 512]


def test_play_shows_hints_explains_illegal_plays_and_finishes_the_game(command, trained_model, monkeypatch):
    trained_model.save("model")
    assert "left unfinished" in command("play", "model", "--seed", "0")
    output = command("play", "model", "--seed", "0", "--position", START_POSITION, typed="hint\n24/2\nnonsense\nquit\n")
    dice = tuple(map(int, output.partition("Your roll is ")[2][:3].split("-")))
    assert f"1. {trained_model.ranked_moves(START_POSITION, dice, plies=2)[0].notation} " in output
    assert "24/2 is not a legal play" in output and "Cannot read 'nonsense'" in output
    assert f"--position {START_POSITION}" in output
    assert "You win a gammon, 2 points" in command(
        "play", "model", "--position", encode_position(make_board({1: 1}, {24: 15}))
    )

    stdout = io.StringIO()

    def enter_best_hint(_):
        last_lines = stdout.getvalue().splitlines()[-5:]
        return next((line[3:].rsplit(maxsplit=2)[0] for line in last_lines if line.startswith("1. ")), "hint")

    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr("builtins.input", enter_best_hint)
    command("play", "model", "--seed", "1")
    assert stdout.getvalue().count("You play") > 10 and "not a legal" not in stdout.getvalue()
    assert stdout.getvalue().splitlines()[-1].startswith(("You win", "TD-Gammon wins"))


def test_help_imports_no_numerical_library_and_a_missing_extra_is_named():
    script = """
import sys
from bellmax.cli.app import app
app(["backgammon", "--help"], standalone_mode=False)
assert not {"numpy", "jax", "numba"} & set(sys.modules)
sys.modules["numba"] = None
import bellmax.backgammon.board
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Train TD-Gammon" in result.stdout and "pip install '.[backgammon]'" in result.stderr


def test_the_progress_bar_callback_works_without_an_env(capsys):
    TDGammon(hidden_units=8, seed=0).learn(2, ProgressBarCallback())
    assert "2/2" in capsys.readouterr().out
