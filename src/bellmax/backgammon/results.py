"""The result types of TDGammon's methods."""

import math
from typing import NamedTuple

import numpy as np


class Probabilities(NamedTuple):
    """Outcome probabilities for the player on roll, before the roll.

    Attributes:
        win: The probability of any win.
        win_gammon: The probability of winning a gammon or a backgammon.
        win_backgammon: The probability of winning a backgammon.
        lose_gammon: The probability of losing a gammon or a backgammon.
        lose_backgammon: The probability of losing a backgammon.
    """

    win: float
    win_gammon: float
    win_backgammon: float
    lose_gammon: float
    lose_backgammon: float


class Move(NamedTuple):
    """A legal move and its evaluation.

    Attributes:
        notation: The move in standard notation, such as "24/18 13/11".
        position_id: The position after the move, with the opponent on roll.
        equity: The expected points of the player who moves.
    """

    notation: str
    position_id: str
    equity: float


class MatchResult(NamedTuple):
    """The result of `TDGammon.match`.

    Attributes:
        points: The agent's points in each game, from -3 to 3, shape (games,). A truncated game scores 0.
    """

    points: np.ndarray

    @property
    def win_rate(self) -> float:
        """The fraction of games won."""
        return float((self.points > 0).mean())

    @property
    def points_per_game(self) -> float:
        """The mean of `points`."""
        return float(self.points.mean())

    @property
    def standard_error(self) -> float:
        """The standard error of `points_per_game`, or NaN for a single game."""
        return float(self.points.std(ddof=1)) / math.sqrt(len(self.points)) if len(self.points) > 1 else math.nan

    def __str__(self) -> str:
        summary = f"{self.win_rate:.1%} wins, {self.points_per_game:+.3f}"
        if len(self.points) == 1:  # one sample has no standard error
            return f"{summary} points in 1 game"
        return f"{summary} +/- {self.standard_error:.3f} points a game over {len(self.points):,} games"
