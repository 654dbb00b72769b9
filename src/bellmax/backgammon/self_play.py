"""Self-play training, in iterations of `GAMES_PER_ITERATION` games.

An iteration's games use a copy of the weights from its start. Worker threads can therefore play while the calling
thread learns, and the result is independent of the thread count and of where training pauses.
"""

from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from bellmax.backgammon.games import play_games
from bellmax.backgammon.network import Network
from bellmax.backgammon.search import Player
from bellmax.backgammon.td_lambda import allocate_backprop_buffers, learn_from_games

GAMES_PER_ITERATION = 256


@dataclass
class SelfPlay:
    network: Network
    behavior_network: Network
    games: int = 0
    turns: int = 0
    loss: float | None = None  # mean squared error per turn in the last call

    @property
    def remaining_games(self) -> int:
        return GAMES_PER_ITERATION - self.games % GAMES_PER_ITERATION

    def train_on_games(self, key: np.uint64, learning_rates: np.ndarray, trace_decay: float, pool: Executor) -> None:
        """Play and learn from one game per element of `learning_rates`, at most `remaining_games`."""
        if self.games % GAMES_PER_ITERATION == 0:
            self.behavior_network = self.network.copy()
        player, buffers = Player(self.behavior_network, plies=1, width=1), allocate_backprop_buffers(self.network)
        first_game, first_turn, squared_error = self.games, self.turns, 0.0
        for games in play_games((player, player), key, range(first_game, first_game + len(learning_rates)), pool):
            batch_rates = learning_rates[self.games - first_game :]
            squared_error += learn_from_games(self.network, games, batch_rates, trace_decay, buffers)
            self.games += len(games.turns)
            self.turns += int(games.turns.sum())
        self.loss = squared_error / (self.turns - first_turn)
