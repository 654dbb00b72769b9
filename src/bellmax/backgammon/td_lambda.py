"""TD(λ) on complete games, in the forward view.

Tesauro (1995) updates the weights by lr (Y[t+1] - Y[t]) Σ(k ≤ t) λ^(t-k) ∇Y[k] at each turn t. To first order in lr,
a game's updates sum to Σ(t) lr (G[t] - Y[t]) ∇Y[t], where G[t] = (1 - λ) Y[t+1] + λ G[t+1] is the λ-return
(Sutton 1988). Those terms are applied from the last turn to the first. They need no eligibility traces, and change
only the weights of nonzero inputs.
"""

from typing import NamedTuple

import numpy as np

from bellmax.backgammon.board import MOVER
from bellmax.backgammon.encoding import ACTIVE_INPUT, MAX_ACTIVE_INPUTS
from bellmax.backgammon.games import GameBatch
from bellmax.backgammon.network import OUTPUT_COUNT, Network, add_scaled, compute_outputs, sum_inputs, swap_perspective
from bellmax.backgammon.numba_jit import compile_inline, compile_native, f32, i64


class BackpropBuffers(NamedTuple):
    """Preallocated arrays for the forward and backward pass of one board."""

    active: np.ndarray
    hidden: np.ndarray
    output_deltas: np.ndarray
    hidden_deltas: np.ndarray
    lambda_return: np.ndarray  # (1 - λ) Y + λ G


def allocate_backprop_buffers(network: Network) -> BackpropBuffers:
    units = network.input_weights.shape[1]
    sizes = units, OUTPUT_COUNT, units, OUTPUT_COUNT
    return BackpropBuffers(np.empty(MAX_ACTIVE_INPUTS, ACTIVE_INPUT), *(np.empty(size, f32) for size in sizes))


@compile_inline
def _backpropagate_errors(network: Network, active_count: int, buffers: BackpropBuffers) -> None:
    for index in range(len(buffers.hidden)):
        activation, total = buffers.hidden[index], f32(0)
        for output in range(OUTPUT_COUNT):
            total += buffers.output_deltas[output] * network.output_weights[output, index]
        buffers.hidden_deltas[index] = total * activation * (f32(1) - activation)
    for index in range(active_count):
        active = buffers.active[index]
        add_scaled(network.input_weights[active["unit"]], active["amount"], buffers.hidden_deltas)
    for output in range(OUTPUT_COUNT):
        add_scaled(network.output_weights[output], buffers.output_deltas[output], buffers.hidden)
        network.output_bias[output] += buffers.output_deltas[output]


@compile_native
def learn_from_games(
    network: Network, games: GameBatch, rates: np.ndarray, trace_decay: float, buffers: BackpropBuffers
) -> float:
    """Update `network` in place on each game, with learning rate `rates[game]`. Return the total squared error."""
    squared_error, on_roll = 0.0, i64(MOVER)
    for game in range(len(games.turns)):
        for turn in range(games.turns[game], -1, -1):
            board = games.boards[game, turn]
            active_count = sum_inputs(network, board, on_roll, buffers.active, buffers.hidden)
            outputs = compute_outputs(network, buffers.hidden, board, on_roll)
            returns = outputs if turn == games.turns[game] else swap_perspective(buffers.lambda_return)
            for output in range(OUTPUT_COUNT):
                value = outputs[output]
                error = returns[output] - value
                buffers.output_deltas[output] = rates[game] * error * value * (1 - value)
                buffers.lambda_return[output] = value + trace_decay * error
                squared_error += error * error
            _backpropagate_errors(network, active_count, buffers)
    return squared_error
