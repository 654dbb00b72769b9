"""Trains and evaluates one trial's settings, in a worker process."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from bellmax.agents.agent import Agent
from bellmax.algorithms.registry import get_agent_class
from bellmax.callbacks.base import BaseCallback
from bellmax.checkpoints.settings_file import format_config
from bellmax.errors import DivergenceError
from bellmax.inference.evaluation import EvaluationResult, evaluate_policy

# In ascending rank. Ranking running trials lowest steers parallel workers apart (the constant liar heuristic).
RUNNING, FAILED, DIVERGED, PRUNED, COMPLETE = STATES = "running", "failed", "diverged", "pruned", "complete"
_EARLY_EVAL_COUNT = 3  # one after each of the first three quarters of a run
_PRUNING_EVAL = 2  # the halfway evaluation


class TrialConfig(NamedTuple):
    """The env, algorithm and budgets shared by all trials of a study. The field names are stored in study.json."""

    env: str
    env_kwargs: dict[str, Any]
    algo: str
    policy: str
    device: str
    steps: int
    episodes: int
    max_episode_steps: int | None

    @contextlib.contextmanager
    def open_agent(self, settings: dict[str, Any]) -> Iterator[Agent]:
        """Construct an agent with `settings`, and close its envs on exit."""
        options: dict[str, Any] = {"policy": self.policy, "device": self.device, "env_kwargs": self.env_kwargs}
        model = get_agent_class(self.algo)(env=self.env, **options | settings)
        assert model.trainer.env_adapter is not None
        with contextlib.closing(model.trainer.env_adapter):
            yield model

    def evaluate_agent(self, model: Agent, episodes: int) -> EvaluationResult:
        max_steps, kwargs = self.max_episode_steps, self.env_kwargs
        return evaluate_policy(
            model, self.env, episodes, warn=False, seed=model.seed, max_episode_steps=max_steps, env_kwargs=kwargs
        )


@dataclasses.dataclass
class Trial:
    """One point of the search space and its results. The field names are stored in study.json.

    Attributes:
        scores: The score of each seed's final policy.
        early_scores: The evaluations during training, of all seeds.
        marks: The score at each pruning stage: the first seed's halfway score, then the mean score after each seed.
        config: The TOML settings that reproduce the trial.
        error: The exception of a failed trial, as one line.
    """

    number: int
    point: dict[str, Any]
    state: str = RUNNING
    scores: list[float] = dataclasses.field(default_factory=list)
    early_scores: list[float] = dataclasses.field(default_factory=list)
    marks: list[float] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    config: str = ""
    error: str = ""

    @property
    def score(self) -> float | None:
        return self.marks[-1] if self.marks and self.state != DIVERGED else None

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Orders by state, stage count and score. Ties favor faster learning, then the earlier trial."""
        early = fmean(self.early_scores or [0])
        return STATES.index(self.state), len(self.marks), self.score or 0, early, -self.number


class _PruningCallback(BaseCallback):
    """Records a trial's early scores, and stops its first seed if the halfway score is below the threshold."""

    def __init__(self, config: TrialConfig, n_envs: int, trial: Trial, thresholds: Sequence[float]) -> None:
        super().__init__(every=max(1, config.steps // n_envs // (_EARLY_EVAL_COUNT + 1)))
        self._config, self._trial, self._thresholds = config, trial, thresholds

    def _on_step(self) -> bool:
        trial, eval_number = self._trial, self.n_calls // self.every
        if eval_number <= _EARLY_EVAL_COUNT:
            episodes = -(-self._config.episodes // 4)
            trial.early_scores.append(self._config.evaluate_agent(self.model, episodes)[0])
        if eval_number == _PRUNING_EVAL and not trial.marks:
            _record_stage(trial, trial.early_scores[-1], self._thresholds)
        return trial.state == RUNNING


def _record_stage(trial: Trial, score: float, thresholds: Sequence[float]) -> None:
    score = float(f"{score:.12g}")  # summation error must not break a tie
    if len(trial.marks) < len(thresholds) and score < thresholds[len(trial.marks)]:
        trial.state = PRUNED
    trial.marks.append(score)


def run_trial(
    config: TrialConfig, trial: Trial, settings: dict[str, Any], seeds: range, thresholds: Sequence[float]
) -> Trial:
    """Train `settings` on each of `seeds`. Prune `trial` at the first stage whose score is below its threshold."""
    start_time = time.monotonic()
    for seed in seeds:
        _run_seed(config, trial, settings | {"seed": seed}, thresholds[: len(seeds)])  # the last stage never prunes
        if trial.state != RUNNING:
            break
    else:
        trial.state = COMPLETE
    trial.seconds = round(time.monotonic() - start_time, 2)
    return trial


def _run_seed(config: TrialConfig, trial: Trial, settings: dict[str, Any], thresholds: Sequence[float]) -> None:
    with config.open_agent(settings) as model:
        # The thread count affects the summation order, so reproducing the trial requires the worker's value.
        threads = {"n_threads": model.n_threads} if hasattr(model, "n_threads") else {}
        trial.config = trial.config or format_config(model, config.steps, **threads)
        try:
            model.learn(config.steps, _PruningCallback(config, model.n_envs, trial, thresholds))
        except DivergenceError:
            trial.state = DIVERGED
    if trial.state == RUNNING:
        trial.scores.append(config.evaluate_agent(model, config.episodes)[0])
        _record_stage(trial, fmean(trial.scores), thresholds)


def run_validation_seed(config: TrialConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """Train and evaluate one agent. Return its score (None if it diverged) and its count of truncated episodes."""
    with config.open_agent(settings) as model:
        try:
            model.learn(config.steps)
        except DivergenceError:
            return {"score": None, "capped": 0}
    evaluation = config.evaluate_agent(model, config.episodes)
    return {"score": evaluation[0], "capped": evaluation.capped}
