"""Built-in callbacks. As in Stable-Baselines3, `eval_freq` and `save_freq` count vector steps."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.callbacks.base import BaseCallback, CallbackList, Callbacks, iter_callbacks
from bellmax.callbacks.progress import ProgressCallback
from bellmax.checkpoints import best_model
from bellmax.envs.make import EnvLike, is_env_factory, make_env_adapter
from bellmax.envs.spaces import require_same_spaces
from bellmax.errors import DamagedFileError, SettingError
from bellmax.file_io import PathLike, expand_path, to_absolute_path
from bellmax.inference.evaluation import EvaluationResult, evaluate_policy
from bellmax.loggers.evaluation_archive import ARCHIVE_NAME, read_evaluations, write_evaluations
from bellmax.loggers.logger import ExcludedFormats, KVWriter, is_number
from bellmax.validation import MAX_COUNT, make_float_validator, make_int_validator, make_setting_error, validate_steps


class TrackerCallback(BaseCallback, KVWriter):
    """Forwards the logger's scalars to an experiment tracker at each dump.

    Args:
        log: Called as `log(scalars, step=step)`, where `scalars` maps names to floats and `step` is the transition
            count. `wandb.log` and `mlflow.log_metrics` have this signature.
    """

    def __init__(self, log: Callable[..., Any]) -> None:
        super().__init__(every=MAX_COUNT)
        if not callable(log):
            raise make_setting_error("log", "a function of (scalars, step)", log)
        self._log = log

    def _on_training_start(self) -> None:
        if self not in self.logger.output_formats:  # a nested callback's `_on_training_end` is never called
            self.logger.output_formats.append(self)

    def _on_training_end(self) -> None:
        self.logger.output_formats.remove(self)

    def write(self, key_values: dict[str, Any], key_excluded: ExcludedFormats, step: int = 0) -> None:
        """Pass the numeric entries of `key_values` to `log`."""
        self._log({name: float(value) for name, value in key_values.items() if is_number(value)}, step=step)


class EventCallback(BaseCallback):
    """Base class of callbacks that trigger a child. Return `self._on_event()` from `_on_step` to trigger it.

    Args:
        callback: The child callback. Its `parent` is set to this callback.
        verbose: Verbosity level; 0 prints nothing.
    """

    def __init__(self, callback: Callbacks = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = _to_callback(callback)

    def init_callback(self, model: Any) -> None:
        super().init_callback(model)
        self._init_child(self.callback)

    def _init_child(self, child: BaseCallback | None) -> None:
        for callback in iter_callbacks(child):
            callback.parent, callback.locals, callback.globals = self, self.locals, self.globals
            callback.init_callback(self.model)
            callback._on_training_start()

    def _on_event(self) -> bool:
        """Trigger the child callback, and return whether training continues."""
        return _step_callbacks(self.callback)


def _to_callback(child: Callbacks) -> BaseCallback | None:
    return child if child is None or isinstance(child, BaseCallback) else CallbackList([child])


def _step_callbacks(child: BaseCallback | None) -> bool:
    """Trigger every callback in `child`, without short-circuiting, and return whether training continues."""
    results = [callback.on_step() for callback in iter_callbacks(child)]
    return all(results)


class EveryNTimesteps(EventCallback):
    """Triggers `callback` every `n_steps` transitions.

    Args:
        n_steps: Interval in transitions, summed over all envs. It is rounded up to a whole vector step.
        callback: The callback to trigger.
    """

    def __init__(self, n_steps: int, callback: Callbacks) -> None:
        super().__init__(callback)
        self.n_steps = validate_steps("n_steps", n_steps)
        self.last_time_trigger = 0

    def _init_callback(self) -> None:
        self.every = -(-self.n_steps // getattr(self.model, "n_envs", 1))
        self.last_time_trigger = min(self.last_time_trigger, self.num_timesteps)

    def _is_due(self) -> bool:
        """Count transitions, not the events of `parent`."""
        return self.num_timesteps - self.last_time_trigger >= self.n_steps

    def _on_step(self) -> bool:
        self.last_time_trigger = self.num_timesteps
        return self._on_event()


class LogEveryNTimesteps(EveryNTimesteps):
    """Dumps the agent's metrics to its logger every `n_steps` transitions.

    Args:
        n_steps: Interval in transitions, summed over all envs.
    """

    def __init__(self, n_steps: int) -> None:
        super().__init__(n_steps, lambda *_: self.model.dump_logs())


class ProgressBarCallback(ProgressCallback):
    """Shows a progress bar. Equivalent to `learn(progress_bar=True)`."""

    def __init__(self) -> None:
        super().__init__(0, bar=True)

    def _init_callback(self) -> None:
        self._last_step = self.locals["total_timesteps"]


class CheckpointCallback(BaseCallback):
    """Periodically saves the agent as `<save_path>/<name_prefix>_<num_timesteps>_steps.safetensors`.

    Args:
        save_freq: Interval in vector steps, each of which is `n_envs` transitions.
        save_path: Output directory. It is created if necessary.
        name_prefix: Prefix of the file names.
        save_replay_buffer: Whether to also save `<name_prefix>_replay_buffer_<num_timesteps>_steps.safetensors`.
        save_vecnormalize: Whether to also save the training env's `VecNormalize`, if it has one, as
            `<name_prefix>_vecnormalize_<num_timesteps>_steps.pkl`, for `VecNormalize.load`.
        verbose: 1 prints each saved path.
    """

    def __init__(
        self,
        save_freq: int,
        save_path: PathLike,
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose, every=validate_steps("save_freq", save_freq))
        self.save_path = expand_path(save_path)
        self.name_prefix, self.save_replay_buffer = name_prefix, save_replay_buffer
        self.save_vecnormalize = save_vecnormalize

    def _init_callback(self) -> None:
        self.save_path.mkdir(parents=True, exist_ok=True)

    def _on_step(self) -> None:
        suffix = f"{self.num_timesteps}_steps"
        path = self.save_path / f"{self.name_prefix}_{suffix}"
        self.model.save(path)
        if self.save_replay_buffer:
            self.model.save_replay_buffer(path.with_name(f"{self.name_prefix}_replay_buffer_{suffix}"))
        if self.save_vecnormalize and (normalizer := self.model.get_vec_normalize_env()):
            normalizer.save(path.with_name(f"{self.name_prefix}_vecnormalize_{suffix}.pkl"))
        if self.verbose:
            print(f"Saved {path}")


class EvalCallback(EventCallback):
    """Periodically evaluates the policy, and saves the best model.

    After `resume`, or with `reset_num_timesteps=False`, it continues from the files in `log_path` and
    `best_model_save_path`.

    Args:
        eval_env: The evaluation env, in any form that `evaluate_policy` accepts. Its `VecNormalize` receives the
            training env's statistics before each evaluation.
        callback_on_new_best: Triggered when the mean return exceeds `best_mean_reward`.
        callback_after_eval: Triggered after each evaluation.
        n_eval_episodes: Episodes per evaluation.
        eval_freq: Interval in vector steps, each of which is `n_envs` transitions.
        log_path: Directory for `evaluations.npz`, which has `timesteps` of shape (evaluations,), and `results`
            (returns) and `ep_lengths` of shape (evaluations, n_eval_episodes).
        best_model_save_path: Directory for `best_model.safetensors`.
        deterministic: Whether to select actions without exploration.
        render: Whether to render the env at each step.
        verbose: 1 prints each result.
        warn: Whether to warn about episodes that are truncated at the evaluation's step limit.
        use_masking: Whether to pass the env's action masks to a model that uses them.

    Attributes:
        best_mean_reward: The highest mean return so far.
        last_mean_reward: The mean return of the latest evaluation.
    """

    def __init__(
        self,
        eval_env: EnvLike,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: PathLike | None = None,
        best_model_save_path: PathLike | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        use_masking: bool = True,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        self.every = self.eval_freq = validate_steps("eval_freq", eval_freq)
        self.eval_env = eval_env
        self.callback_on_new_best = _to_callback(callback_on_new_best)
        self.n_eval_episodes = make_int_validator(1)("n_eval_episodes", n_eval_episodes)
        self.log_path, self.best_model_save_path = log_path, best_model_save_path
        self.deterministic, self.render, self.warn = deterministic, render, warn
        self.use_masking = use_masking
        self.best_mean_reward = self.last_mean_reward = -np.inf
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[list[float]] = []
        self.evaluations_length: list[list[int]] = []

    def _init_callback(self) -> None:
        """Validate the env and the directories before training starts, and restore earlier results."""
        env_adapter = make_env_adapter(self.eval_env)
        require_same_spaces(self.model, env_adapter)
        if is_env_factory(self.eval_env):
            env_adapter.close()
        wrappers = self.model.training_wrappers
        if wrappers.is_reproducible and not isinstance(self.eval_env, str):
            wrappers.restore_env(self.eval_env)
        for directory in filter(None, (self.log_path, self.best_model_save_path)):
            to_absolute_path(directory).mkdir(parents=True, exist_ok=True)
        is_continued = self.num_timesteps > 0 or not self.locals.get("reset_num_timesteps", True)
        if is_continued and not self.evaluations_timesteps:
            if self.log_path is not None:
                history = read_evaluations(to_absolute_path(self.log_path) / ARCHIVE_NAME)
                self.evaluations_timesteps, self.evaluations_results, self.evaluations_length = history
            self.best_mean_reward = max(self.best_mean_reward, self._restore_best_score())
        self._init_child(self.callback_on_new_best)

    def _restore_best_score(self) -> float:
        """Return the mean return of the best model of earlier calls, or minus infinity if there is none."""
        if self.best_model_save_path is None:
            return max((float(np.mean(returns)) for returns in self.evaluations_results), default=-np.inf)
        path = to_absolute_path(self.best_model_save_path) / best_model.BEST_MODEL_FILE
        if score := best_model.read_best_score(path, best_model.CALLBACK_SCORE_KEY):
            return float(np.mean(score.samples))
        try:  # the file has no score in its header
            saved_model = type(self.model).load(path, policy=self.model.policy_spec)
        except (FileNotFoundError, DamagedFileError):
            return -np.inf
        return self._evaluate_model(saved_model)[0]

    def _evaluate_model(self, model: Any) -> EvaluationResult:
        arguments = self.eval_env, self.n_eval_episodes, self.deterministic, self.render
        model.training_wrappers.copy_statistics(self.eval_env, overwrite=True)
        seed = model.seed + model.num_timesteps
        return evaluate_policy(model, *arguments, warn=self.warn, seed=seed, use_masking=self.use_masking)

    def _on_step(self) -> bool:
        result = self._evaluate_model(self.model)
        self.last_mean_reward, return_std = result
        is_best = self.last_mean_reward > self.best_mean_reward
        self._record_evaluation(result.returns, result.lengths)
        self.logger.record("eval/mean_reward", self.last_mean_reward)
        self.logger.record("eval/mean_ep_length", float(np.mean(result.lengths)))
        if result.success_rate is not None:
            self.logger.record("eval/success_rate", result.success_rate)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        if self.verbose:
            suffix = "" if result.human_normalized is None else f", {result.human_normalized:.0%} of human"
            suffix += " (best so far)" if is_best else ""
            print(
                f"Evaluation at step {self.num_timesteps:,}: {self.last_mean_reward:.2f} +/- {return_std:.2f}{suffix}"
            )
        should_continue = True
        if is_best:
            self.best_mean_reward = self.last_mean_reward
            if self.best_model_save_path is not None:
                path = to_absolute_path(self.best_model_save_path) / best_model.BEST_MODEL_FILE
                score = best_model.ModelScore("eval/mean_reward", result.returns)
                best_model.save_best_model(self.model, path, best_model.CALLBACK_SCORE_KEY, score)
            should_continue = _step_callbacks(self.callback_on_new_best)
        return self._on_event() and should_continue

    def _record_evaluation(self, returns: list[float], lengths: list[int]) -> None:
        steps, step = self.evaluations_timesteps, self.num_timesteps
        rows = slice(len(steps), None)
        if not self.locals.get("reset_num_timesteps", True):  # a resumed run repeats the steps after its checkpoint
            rows = slice(bisect.bisect_left(steps, step), bisect.bisect_right(steps, step))
        steps[rows], self.evaluations_results[rows], self.evaluations_length[rows] = [step], [returns], [lengths]
        if self.log_path is not None:
            path = to_absolute_path(self.log_path) / ARCHIVE_NAME
            write_evaluations(path, steps, self.evaluations_results, self.evaluations_length)


def _require_eval_parent(child: BaseCallback, argument: str) -> None:
    if not hasattr(child.parent, "best_mean_reward"):
        raise SettingError(
            f"{type(child).__name__} requires evaluation scores: pass it as EvalCallback(env, {argument}=...)."
        )


def _report_stop(callback: BaseCallback, reason: str) -> bool:
    """Print `reason` if `callback` is verbose, and return False, which stops training."""
    if callback.verbose:
        print(f"Stopping: {reason}.")
    return False


class StopTrainingOnRewardThreshold(BaseCallback):
    """Stops training when the best mean return reaches a threshold. Its parent must be an `EvalCallback`.

    Args:
        reward_threshold: The mean episode return at or above which training stops.
        verbose: 1 prints the reason for stopping.
    """

    def __init__(self, reward_threshold: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.reward_threshold = make_float_validator()("reward_threshold", reward_threshold)

    def _init_callback(self) -> None:
        _require_eval_parent(self, "callback_on_new_best")

    def _on_step(self) -> bool:
        best_return = self.parent.best_mean_reward
        reason = f"the mean return of {best_return:.2f} reached the threshold"
        return _report_stop(self, reason) if best_return >= self.reward_threshold else True


class StopTrainingOnNoModelImprovement(BaseCallback):
    """Stops training when evaluations no longer improve. Pass it as an `EvalCallback`'s `callback_after_eval`.

    Args:
        max_no_improvement_evals: Training stops after more than this many consecutive evaluations with no new best.
        min_evals: Number of initial evaluations that are not counted.
        verbose: 1 prints the reason for stopping.
    """

    def __init__(self, max_no_improvement_evals: int, min_evals: int = 0, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_no_improvement_evals = make_int_validator(0)("max_no_improvement_evals", max_no_improvement_evals)
        self.min_evals = make_int_validator(0)("min_evals", min_evals)
        self.last_best_mean_reward, self.no_improvement_evals = -np.inf, 0

    def _init_callback(self) -> None:
        _require_eval_parent(self, "callback_after_eval")

    def _on_step(self) -> bool:
        is_stalled = self.n_calls > self.min_evals and self.parent.best_mean_reward <= self.last_best_mean_reward
        self.no_improvement_evals = self.no_improvement_evals + 1 if is_stalled else 0
        self.last_best_mean_reward = self.parent.best_mean_reward
        reason = f"the last {self.no_improvement_evals} evaluations found no better model"
        return _report_stop(self, reason) if self.no_improvement_evals > self.max_no_improvement_evals else True


class StopTrainingOnMaxEpisodes(BaseCallback):
    """Stops training after `max_episodes * n_envs` episodes in total.

    Args:
        max_episodes: Mean number of episodes per env.
        verbose: 1 prints the reason for stopping.
    """

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_episodes, self.n_episodes = make_int_validator(1)("max_episodes", max_episodes), 0

    def _on_step(self) -> bool:
        self.n_episodes += int(self.locals["dones"].sum())
        is_done = self.n_episodes >= self.max_episodes * len(self.locals["dones"])
        return _report_stop(self, f"{self.n_episodes} episodes have ended") if is_done else True
