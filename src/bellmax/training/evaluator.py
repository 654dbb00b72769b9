"""Evaluates a run's greedy policy during training, and saves the best model."""

import math
import statistics
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.checkpoints.best_model import RUN_SCORE_KEY, ModelScore, read_best_score, save_best_model
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.adapter_vec_env import AdapterVecEnv
from bellmax.envs.jax_adapter import JaxEnvAdapter
from bellmax.envs.vec_env import VecEnv
from bellmax.inference.evaluation import EvaluationResult, evaluate_policy
from bellmax.prng import Stream, derive_seed
from bellmax.training.evaluation_envs import EvalEnvSource

EVALUATION_COLUMNS = "eval_return_mean", "eval_return_std", "eval_length_mean", "eval_episodes", "eval_capped"
_MAX_EPISODES, _MAX_FINAL_EPISODES = 20, 100
_DEFAULT_HORIZON = 1000  # steps of an episode that may never end
_MAX_CONTINUING_HORIZON = 10_000
_ENV_STEP_FRACTION = 0.03
_HOST_BASE_STEPS, _HOST_FRACTION = 1500, 0.008  # the fraction is of the training's vector steps
_FAST_BASE_STEPS, _FAST_FRACTION = 500, 0.0002  # JAX envs and tabular agents: about 1 microsecond per training step


class _EvaluationBudget(NamedTuple):
    """Two limits on the total cost of a run's evaluations: one for env steps, and one for calls of `predict`.

    Both count vector steps rather than seconds, so that a seed reproduces its evaluations.
    """

    env_rate: float  # vector steps per training step
    predict_rate: float
    initial_steps: float  # initial vector steps, whose cost is small relative to start-up

    def get_limit(self, training_steps: int) -> int:
        """Return the total vector steps allowed for evaluation after `training_steps` transitions."""
        return int(min(self.env_rate * training_steps, self.initial_steps + self.predict_rate * training_steps))


def _make_budget(model: Any, factory: EvalEnvSource, has_buffer: bool) -> _EvaluationBudget:
    env_adapter, settings = model.trainer.env_adapter, model.settings
    process_count = getattr(settings, "n_actors", None) or settings.n_workers or 1
    env_rate = 1.0 if factory.has_fast_step else _ENV_STEP_FRACTION / (factory.env_count * process_count)
    if env_adapter.game is not None:  # an Atari update costs far more than `predict`
        return _EvaluationBudget(env_rate, 0.0, math.inf)
    if not has_buffer or isinstance(env_adapter, JaxEnvAdapter):
        return _EvaluationBudget(env_rate, _FAST_FRACTION, _FAST_BASE_STEPS)
    return _EvaluationBudget(env_rate, _HOST_FRACTION / env_adapter.n_envs, _HOST_BASE_STEPS)


class RunEvaluator:
    """Evaluates in rounds of one episode per env. Half of the step budget is reserved for the final evaluation."""

    def __init__(
        self, model: Any, factory: EvalEnvSource, best_path: Path, last_step: int, counters: Mapping[str, int]
    ) -> None:
        """`counters` is the saved attribute of that name if the run is resumed, and otherwise empty."""
        self._model, self._factory, self._best_path = model, factory, best_path
        self._has_buffer = model.trainer.get_buffer() is not None  # without one, there is no network to compile
        self._budget = _make_budget(model, factory, self._has_buffer)
        self._total_limit = self._budget.get_limit(last_step)
        self.counters = {"spent_steps": 0, "round_steps": 0, **counters}  # both in vector steps
        self._has_failed = False
        self._executor = ThreadPoolExecutor(1)
        self._env_future = self._executor.submit(factory.create_env_adapter)
        self._compilation = self._executor.submit(self._compile_programs)

    def _compile_programs(self) -> None:
        """Compile `predict` on the executor's thread while the training loop compiles.

        No seed is passed: `evaluate_policy` would reseed the global generators while the training env may use them.
        """
        if self._has_buffer:
            self._run_round(None, horizon=1)

    def close(self) -> None:
        """Close the envs without waiting for their creation or for compilation to finish."""
        self._compilation.add_done_callback(lambda _: _close_envs(self._env_future))
        self._executor.shutdown(wait=False)

    def evaluate_model(self, is_final: bool) -> dict[str, Any]:
        """Return the evaluation's columns for the current row of metrics.csv, or {} if the budget is exhausted."""
        if self._has_failed:
            return {}
        try:
            rounds = self._run_rounds(is_final)
        except Exception as error:
            self._has_failed = True
            warnings.warn(
                f"The evaluation at step {self._model.num_timesteps:,} failed, so training continues without "
                f"evaluations. {type(error).__name__}: {error}",
                stacklevel=1,
            )
            return {}
        if not rounds:
            return {}
        score, cells = self._summarize_rounds(rounds)
        self._save_if_best(score)
        return cells

    def _run_rounds(self, is_final: bool) -> list[EvaluationResult]:
        counters, horizon, rounds = self.counters, self._get_step_limit(), list[EvaluationResult]()
        limit = self._budget.get_limit(self._model.num_timesteps)
        if is_final:
            # The final evaluation may exceed `limit` by one round. Repeated short `learn` calls may not.
            is_within_budget = counters["spent_steps"] <= limit + horizon
        else:
            # The limit grows with progress; otherwise the first evaluations would use the whole budget.
            limit = self._total_limit * self._model.trainer.compute_progress().item() // 2
            is_within_budget = counters["spent_steps"] + self._estimate_round_steps(horizon) <= limit
        max_rounds = -(-(_MAX_FINAL_EPISODES if is_final else _MAX_EPISODES) // self._factory.env_count)
        while is_within_budget and len(rounds) < max_rounds:
            self._compilation.result()
            # A round has the same seed in every evaluation, so that scores differ only by the policy.
            seed = derive_seed(self._model.seed, Stream.EVALUATION, 1, len(rounds)).item()
            rounds.append(self._run_round(seed, horizon))
            counters["round_steps"] = max(rounds[-1].lengths)
            counters["spent_steps"] += counters["round_steps"]
            is_within_budget = counters["spent_steps"] + counters["round_steps"] <= limit
        return rounds

    def _run_round(self, seed: int | None, horizon: int) -> EvaluationResult:
        envs: VecEnv = AdapterVecEnv(self._env_future.result)
        envs = self._model.training_wrappers.wrap_vec_env(envs)
        return evaluate_policy(self._model, envs, envs.num_envs, warn=False, seed=seed, max_episode_steps=horizon)

    def _get_training_lengths(self) -> list[int]:
        return [episode.length for episode in self._model.trainer.env_adapter.recent_episodes]

    def _estimate_round_steps(self, horizon: int) -> float:
        lengths = self._get_training_lengths()
        return min(max(self.counters["round_steps"], statistics.fmean(lengths or [horizon])), horizon)

    def _get_step_limit(self) -> int:
        """Return the step count at which an evaluation episode is truncated."""
        env_adapter: EnvAdapter = self._model.trainer.env_adapter
        if not env_adapter.episode_count:
            return max(min(self._total_limit // 4, _MAX_CONTINUING_HORIZON), 1)
        if env_adapter.game is not None:
            return env_adapter.game.max_frames // env_adapter.game.frame_skip + 1
        longest = max(self._get_training_lengths(), default=1)
        return max(env_adapter.max_episode_steps, 2 * longest, min(self._total_limit, _DEFAULT_HORIZON))

    def _summarize_rounds(self, rounds: list[EvaluationResult]) -> tuple[ModelScore, dict[str, Any]]:
        env_adapter: EnvAdapter = self._model.trainer.env_adapter
        returns = [value for result in rounds for value in result.returns]
        lengths = [length for result in rounds for length in result.lengths]
        cells = {"eval_length_mean": statistics.fmean(lengths), "eval_episodes": len(returns)}
        if not env_adapter.episode_count:
            score = ModelScore("eval_reward_per_step", [sum(result.returns) / sum(result.lengths) for result in rounds])
            return score, cells | {score.metric: sum(returns) / sum(lengths)}
        mean = statistics.fmean(returns)
        score = ModelScore("eval_return_mean", [statistics.fmean(result.returns) for result in rounds])
        cells |= {"eval_return_std": statistics.pstdev(returns), "eval_capped": sum(result.capped for result in rounds)}
        if env_adapter.game is not None and (normalized := env_adapter.game.normalize_score(mean)) is not None:
            cells["eval_human_normalized"] = normalized
        return score, cells | {score.metric: mean}

    def _save_if_best(self, score: ModelScore) -> None:
        """Save the model if `score` is at least the best. Never overwrite another writer's file (an EvalCallback's)."""
        best = read_best_score(self._best_path, RUN_SCORE_KEY)
        if (best.metric != score.metric or score.is_at_least(best)) if best else not self._best_path.exists():
            save_best_model(self._model, self._best_path, RUN_SCORE_KEY, score)


def _close_envs(future: Future[EnvAdapter]) -> None:
    if future.exception() is None:
        future.result().close()
