"""The value network: one sigmoid hidden layer, and five sigmoid outputs for the player on roll."""

from typing import NamedTuple

import numpy as np

from bellmax.backgammon.board import CHECKERS, MOVER, OFF, count_points_won
from bellmax.backgammon.encoding import ACTIVE_INPUT, INPUT_COUNT, MAX_ACTIVE_INPUTS, encode_board
from bellmax.backgammon.numba_jit import compile_inline, compile_native, f32

OUTPUT_COUNT = 5
# P(win), P(win gammon), P(win backgammon), P(lose gammon), P(lose backgammon); each includes the higher results.
Outputs = tuple[float, float, float, float, float]


class Network(NamedTuple):
    input_weights: np.ndarray  # [input, hidden unit], so that one input's weights are contiguous
    output_weights: np.ndarray  # [output, hidden unit]
    output_bias: np.ndarray

    def copy(self) -> "Network":
        return Network(*(np.array(weights, f32) for weights in self))


def init_network(hidden_units: int, rng: np.random.Generator) -> Network:
    shapes = (INPUT_COUNT, hidden_units), (OUTPUT_COUNT, hidden_units), OUTPUT_COUNT
    return Network(*(rng.uniform(-0.1, 0.1, shape).astype(f32) for shape in shapes))


@compile_inline
def compute_sigmoid(x: float) -> float:
    """Approximate the sigmoid within 1e-6, with exp(-x) = exp(-x / 32) ** 32 from a Taylor series, which vectorizes."""
    u = min(max(x, f32(-16)), f32(16)) * f32(-1 / 32)
    power = f32(1) + u * (f32(1) + u * (f32(1 / 2) + u * (f32(1 / 6) + u * f32(1 / 24))))
    for _ in range(5):
        power *= power
    return f32(1) / (f32(1) + power)


@compile_inline
def add_scaled(total: np.ndarray, scale: float, row: np.ndarray) -> None:
    for index in range(len(total)):
        total[index] += scale * row[index]


@compile_native
def sum_inputs(network: Network, board: np.ndarray, on_roll: int, active: np.ndarray, sums: np.ndarray) -> int:
    """Encode `board` into `active`, write the hidden pre-activations to `sums`, and return the active input count."""
    count = encode_board(board, on_roll, active)
    for index in range(len(sums)):
        sums[index] = 0
    for index in range(count):
        add_scaled(sums, active[index]["amount"], network.input_weights[active[index]["unit"]])
    return count


@compile_native
def compute_outputs(network: Network, hidden: np.ndarray, board: np.ndarray, on_roll: int) -> Outputs:
    """Apply the sigmoid to `hidden` in place, and return the outputs. Outcomes that the rules determine are exact."""
    weights, bias = network.output_weights, network.output_bias
    win, gammon, backgammon, lose_gammon, lose_backgammon = bias[0], bias[1], bias[2], bias[3], bias[4]
    for index in range(len(hidden)):
        activation = hidden[index] = compute_sigmoid(hidden[index])
        win += weights[0, index] * activation
        gammon += weights[1, index] * activation
        backgammon += weights[2, index] * activation
        lose_gammon += weights[3, index] * activation
        lose_backgammon += weights[4, index] * activation
    if board[1 - on_roll, OFF] == CHECKERS:
        lost = count_points_won(board, 1 - on_roll)
        return f32(0), f32(0), f32(0), f32(lost >= 2), f32(lost == 3)
    can_gammon, can_be_gammoned = f32(board[1 - on_roll, OFF] == 0), f32(board[on_roll, OFF] == 0)
    return (
        compute_sigmoid(win),
        compute_sigmoid(gammon) * can_gammon,
        compute_sigmoid(backgammon) * can_gammon,
        compute_sigmoid(lose_gammon) * can_be_gammoned,
        compute_sigmoid(lose_backgammon) * can_be_gammoned,
    )


@compile_inline
def swap_perspective(outputs: np.ndarray) -> Outputs:
    return f32(1) - outputs[0], outputs[3], outputs[4], outputs[1], outputs[2]


@compile_inline
def compute_equity(outputs: Outputs) -> float:
    """Return the expected points of the player on roll."""
    return f32(2) * outputs[0] - f32(1) + outputs[1] + outputs[2] - outputs[3] - outputs[4]


def predict_probabilities(network: Network, board: np.ndarray) -> Outputs:
    """Return the outputs for the player on roll, clipped so that no outcome is more probable than its superset."""
    if points := count_points_won(board, MOVER):
        return 1.0, float(points >= 2), float(points == 3), 0.0, 0.0
    hidden = np.empty(network.input_weights.shape[1], f32)
    sum_inputs(network, board, MOVER, np.empty(MAX_ACTIVE_INPUTS, ACTIVE_INPUT), hidden)
    win, gammon, backgammon, lose_gammon, lose_backgammon = compute_outputs(network, hidden, board, MOVER)
    gammon, lose_gammon = min(gammon, win), min(lose_gammon, 1 - win)
    return win, gammon, min(backgammon, gammon), lose_gammon, min(lose_backgammon, lose_gammon)
