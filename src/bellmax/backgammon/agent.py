"""The TD-Gammon agent (Tesauro 1992, 1995)."""

import dataclasses
import threading
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, ClassVar, Literal, Self

import numpy as np

from bellmax import __version__
from bellmax.agents.base import BaseAgent
from bellmax.backgammon.board import MOVER, OPPONENT, count_points_won
from bellmax.backgammon.games import derive_dice_key, play_games
from bellmax.backgammon.moves import apply_play
from bellmax.backgammon.network import init_network, predict_probabilities
from bellmax.backgammon.notation import format_play
from bellmax.backgammon.position_id import decode_position, encode_position
from bellmax.backgammon.results import MatchResult, Move, Probabilities
from bellmax.backgammon.search import RANDOM_PLIES, Player, rank_plays
from bellmax.backgammon.self_play import GAMES_PER_ITERATION, SelfPlay
from bellmax.backgammon.settings import TDGammonSettings, validate_plies
from bellmax.callbacks.base import Callbacks, iter_callbacks, run_until_due, start_callbacks
from bellmax.callbacks.progress import ProgressCallback
from bellmax.checkpoints import model_file
from bellmax.errors import ModelFileError, SettingError
from bellmax.file_io import PathLike
from bellmax.loops.interrupts import defer_signals
from bellmax.prng import Stream, derive_seed
from bellmax.schedules import to_knots
from bellmax.training.resources import count_usable_cores
from bellmax.validation import is_sequence, make_int_validator, make_setting_error, validate_bool, validate_seed

_ALGORITHM = "TDGammon"


class TDGammon(BaseAgent[TDGammonSettings]):
    """TD-Gammon, which learns backgammon by self-play with TD(lambda) (Tesauro 1992, 1995).

    Positions are GNU Backgammon position IDs, from the perspective of the player on roll. One timestep is one game.

    Args:
        verbose: If nonzero, `learn` reports its progress.
        **settings: `hidden_units`, `learning_rate`, `td_lambda`, `plies`, `search_width`, `n_threads` and `seed`.

    Raises:
        SettingError: If a setting is unknown or out of range.
    """

    defaults: ClassVar[TDGammonSettings] = TDGammonSettings()

    def __init__(self, *, verbose: int = 0, **settings: Any) -> None:
        self._settings = self._fill_seed(self.defaults.replace_values(settings))
        network = init_network(self.hidden_units, np.random.default_rng(derive_seed(self.seed, Stream.WEIGHTS)))
        self._state = SelfPlay(network, network.copy())
        self._dice_key = derive_dice_key(self.seed, Stream.ENVS)
        self.verbose = verbose
        self.num_timesteps = 0
        self.total_timesteps = 0  # the target count of the last `learn` call

    @property
    def num_updates(self) -> int:
        """The number of weight updates: one per turn of each training game."""
        return self._state.turns

    def metrics(self) -> dict[str, float | None]:
        """Return the game count ("steps"), the turn count ("updates") and the squared error per turn ("loss")."""
        return {"steps": self.num_timesteps, "updates": self.num_updates, "loss": self._state.loss}

    def learn(
        self,
        total_timesteps: int,
        callback: Callbacks = None,
        *,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train by self-play.

        Args:
            total_timesteps: The number of games.
            callback: A callback, or a list of callbacks. Their intervals count games.
            reset_num_timesteps: Whether to restart the game count and the learning rate schedule.
            progress_bar: Whether to display a progress bar.

        Returns:
            This agent.
        """
        self._reject_while_training("learn")
        first_game = 0 if validate_bool("reset_num_timesteps", reset_num_timesteps) else self.num_timesteps
        last_game = first_game + make_int_validator(0)("total_timesteps", total_timesteps)
        callbacks = list(iter_callbacks(callback))
        if last_game == first_game:
            return self
        if progress_bar or self.verbose:
            callbacks.append(ProgressCallback(last_game, progress_bar, unit="game"))
            callbacks[-1].every = 4 * GAMES_PER_ITERATION  # pausing mid-iteration leaves threads idle
        self.num_timesteps, self.total_timesteps = first_game, last_game
        stop, callback_locals = threading.Event(), {"self": self, "total_timesteps": last_game}
        with (
            self._make_pool() as pool,
            defer_signals(stop.set, with_sigterm=False),
            start_callbacks(callbacks, self, callback_locals),
        ):
            while self.num_timesteps < last_game and not stop.is_set():
                if run_until_due(callbacks, self, lambda max_games: self._train_on_games(pool, max_games)):
                    stop.set()
        return self

    def _train_on_games(self, pool: Executor, max_games: int) -> int:
        """Play and learn from at most `max_games` games, and return their number."""
        game_count = min(max_games, self.total_timesteps - self.num_timesteps, self._state.remaining_games)
        knots = to_knots(self.learning_rate)
        progress = (self.num_timesteps + np.arange(game_count)) / self.total_timesteps
        learning_rates = np.interp(progress, np.linspace(0, 1, len(knots)), knots)
        self._state.train_on_games(self._dice_key, learning_rates, self.td_lambda, pool)
        self.num_timesteps += game_count
        return game_count

    def _make_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.n_threads or count_usable_cores())

    def _make_player(self, plies: int | None) -> Player:
        plies = self.plies if plies is None else validate_plies("plies", plies)
        return Player(self._state.network, plies, self.search_width)

    def best_move(self, position_id: str, dice: tuple[int, int], plies: int | None = None) -> str:
        """Select the best move.

        Args:
            position_id: The position before the move.
            dice: The two dice, each from 1 to 6.
            plies: The search depth, 1 or 2. The default is the `plies` setting.

        Returns:
            The ID of the position after the move, with the opponent on roll.

        Raises:
            SettingError: If an argument is invalid, or the game is over.
        """
        board = _decode_unfinished_position(position_id)
        plays, _ = rank_plays(self._make_player(plies), board, _validate_dice(dice))
        return encode_position(apply_play(board, plays[0]))

    def ranked_moves(self, position_id: str, dice: tuple[int, int], plies: int | None = None) -> list[Move]:
        """List every legal move, best first.

        Args:
            position_id: The position before the move.
            dice: The two dice, each from 1 to 6.
            plies: The search depth, 1 or 2. The default is the `plies` setting.

        Returns:
            The moves. At 2 plies, those after the first `search_width` have 1-ply equities.

        Raises:
            SettingError: If an argument is invalid, or the game is over.
        """
        board = _decode_unfinished_position(position_id)
        plays, equities = rank_plays(self._make_player(plies), board, _validate_dice(dice))
        return [
            Move(format_play(steps), encode_position(apply_play(board, steps)), equity)
            for steps, equity in zip(plays, equities.tolist(), strict=True)
        ]

    def probabilities(self, position_id: str) -> Probabilities:
        """Estimate the probabilities of the game's outcomes, without search.

        Args:
            position_id: The position, before the roll.

        Returns:
            The probabilities for the player on roll.
        """
        return Probabilities(*predict_probabilities(self._state.network, decode_position(position_id)))

    def match(
        self, opponent: "TDGammon | Literal['random']" = "random", games: int = 1000, seed: int = 0
    ) -> MatchResult:
        """Play games against an opponent. The players alternate the opening move, and each uses its `plies` setting.

        Args:
            opponent: Another agent, or "random" for uniformly random legal moves.
            games: The number of games.
            seed: The seed of the dice.

        Returns:
            This agent's points in each game, with summary statistics.
        """
        if isinstance(opponent, TDGammon):
            opponent_player = opponent._make_player(None)
        elif opponent == "random":
            opponent_player = self._make_player(None)._replace(plies=RANDOM_PLIES)
        else:
            raise make_setting_error("opponent", "a TDGammon or 'random'", opponent)
        key = derive_dice_key(validate_seed("seed", seed), Stream.EVALUATION)
        game_indices = range(make_int_validator(1)("games", games))
        with self._make_pool() as pool:
            batches = play_games((self._make_player(None), opponent_player), key, game_indices, pool)
            return MatchResult(np.concatenate([batch.points for batch in batches]))

    def save(self, path: PathLike) -> None:
        """Save the agent atomically. Training resumes from the file with identical results.

        Args:
            path: The output path. The suffix `.safetensors` is added.
        """
        model_file.check_content_type(path, "model")
        description = {
            "bellmax_version": __version__,
            "algorithm": _ALGORITHM,
            "policy": "MlpPolicy",
            "settings": dataclasses.asdict(self._settings),
            "clock": {"games": self._state.games, "turns": self._state.turns, "steps": self.num_timesteps},
            "total_steps": self.total_timesteps,
        }
        arrays = {"network": self._state.network, "round": self._state.behavior_network}
        model_file.write_file(path, description, arrays)

    @classmethod
    def from_saved(cls, saved: model_file.ModelFile, env: Any, **options: Any) -> Self:
        metadata = saved.description
        if metadata["algorithm"] != _ALGORITHM:
            raise ModelFileError(f"The file holds a {metadata['algorithm']} model, but {_ALGORITHM} was expected.")
        if env is not None:
            raise SettingError(f"TDGammon takes no env, since it learns by self-play, but env is {env!r}.")
        self = cls(**metadata["settings"] | options)
        self.settings.check_fixed_settings(cls.defaults.replace_values(metadata["settings"]))
        template, counters = self._state.network, metadata["clock"]
        network, behavior_network = (saved.restore_tree(key, template).copy() for key in ("network", "round"))
        self._state = SelfPlay(network, behavior_network, counters["games"], counters["turns"])
        self.num_timesteps, self.total_timesteps = counters["steps"], metadata["total_steps"]
        return self


def _decode_unfinished_position(position_id: str) -> np.ndarray:
    board = decode_position(position_id)
    if count_points_won(board, MOVER) or count_points_won(board, OPPONENT):
        raise SettingError(f"position_id {position_id} has no legal move: the game is over.")
    return board


def _validate_dice(dice: Any) -> tuple[int, int]:
    pair = dice.tolist() if isinstance(dice, np.ndarray) else dice
    if not is_sequence(pair) or len(pair) != 2:
        raise make_setting_error("dice", "two numbers, such as (3, 1)", dice)
    validate_die = make_int_validator(1, 6)
    return validate_die("Each die", pair[0]), validate_die("Each die", pair[1])
