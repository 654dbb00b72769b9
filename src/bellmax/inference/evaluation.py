"""Evaluates a policy on complete episodes."""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.env_state import is_from_modules, skip_monitors
from bellmax.envs.episodes import Episode, read_success
from bellmax.envs.loading import needs_import
from bellmax.envs.make import EnvLike, is_env_factory, make_env_adapter
from bellmax.envs.spaces import require_same_spaces
from bellmax.envs.training_wrappers import TrainingWrappers
from bellmax.envs.vec_env import VecEnv
from bellmax.envs.vec_env_adapter import VecEnvAdapter
from bellmax.errors import EnvError
from bellmax.prng import Stream, derive_seed
from bellmax.timestep import FIRST, MID, TRUNCATED
from bellmax.validation import make_int_validator, make_optional, validate_seed

DEFAULT_MAX_EPISODE_STEPS = 27_000  # 30 minutes of Atari play at 60 frames per second and a frame skip of 4
_MAX_UNLIMITED_EPISODE_STEPS = 270_000  # an env with no time limit is treated as endless after this many steps
_MAX_ENVS = 16
_SHORT_EPISODE_MODULES = "classic_control", "toy_text"


class EvaluationResult(tuple[Any, Any]):
    """The pair that Stable-Baselines3's `evaluate_policy` returns, with additional attributes.

    Attributes:
        returns: Each episode's undiscounted return.
        lengths: Each episode's length in steps.
        capped: The number of episodes that were truncated by the evaluation's step limit.
        success_rate: The mean of `info["is_success"]` at episode ends, or None if the env does not report it.
        protocol: The name of the Atari evaluation protocol, or None for other envs.
        human_normalized: The mean Atari score on a scale from random play (0) to human level (1), or None.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    success_rate: float | None
    protocol: str | None = None
    human_normalized: float | None = None


def evaluate_policy(
    model: Any,
    env: EnvLike,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], Any] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool = True,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> EvaluationResult:
    """Run a policy for a number of episodes, and return statistics of the undiscounted returns.

    For a model that was trained behind `VecNormalize`, an env id gets the model's normalization, and an unused
    `VecNormalize` gets its statistics. Any other env that lacks a VecEnv wrapper of the training env causes a warning.

    Args:
        model: An agent, or any object with Stable-Baselines3's `predict`.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        n_eval_episodes: The number of episodes.
        deterministic: Whether to select greedy actions.
        render: Whether to call the first env's `render` after each step.
        callback: A function of `(locals, globals)` that is called after each step of each env. `locals` has the env
            index `i`, `reward`, `done` and `info`.
        reward_threshold: A value that the mean return must exceed.
        return_episode_rewards: Whether to return the per-episode lists instead of the mean and standard deviation.
        warn: Whether to warn if episodes were truncated by the step limit.
        use_masking: Whether to pass the env's action masks to a model that uses them.
        seed: The seed of the envs, and of NumPy's and Python's global generators, which are restored afterwards.
        max_episode_steps: The step limit per episode. By default an episode runs to the env's time limit, or for up to
            270,000 steps if there is none; one that does not end is reported with its first 27,000 steps.
        env_kwargs: Keyword arguments for an `env` that is an id or a factory.

    Returns:
        An `EvaluationResult` that unpacks as `(mean, std)`, or as `(returns, lengths)` if `return_episode_rewards`.

    Raises:
        EnvError: If the env's spaces differ from the model's, or it returns a non-finite observation or reward.
        AssertionError: If the mean return does not exceed `reward_threshold`.
    """
    validate_count, seed = make_int_validator(1), make_optional(validate_seed)("seed", seed)
    n_episodes = validate_count("n_eval_episodes", n_eval_episodes)
    # User code may hold an exclusive resource, so only an id that needs no import is instantiated several times.
    is_registered_id = isinstance(env, str) and not needs_import(env)
    vec_env_seeds = env.next_seeds if isinstance(env, VecEnv) else None
    wrappers = getattr(model, "training_wrappers", TrainingWrappers()).prepare_evaluation(env)

    state = None

    def select_actions(obs: Any) -> Any:
        nonlocal state
        kwargs: dict[str, Any] = {} if adapter.masks is None else {"action_masks": adapter.get_current_masks()}
        if getattr(model, "is_recurrent", False):
            kwargs |= {"state": state, "episode_start": adapter.step_type[1] == FIRST}
        try:
            actions, state = model.predict(wrappers.normalize_obs(obs), deterministic=deterministic, **kwargs)
        except EnvError:
            adapter.check_values()  # its error includes the env index and the step
            raise
        return actions.tolist() if isinstance(adapter.action_space, Discrete) else actions

    def on_step(counted_indices: list[int]) -> None:
        if not np.isfinite(adapter.reward[0]).all():
            adapter.check_values()
        if render:
            adapter.envs[0].render()
        if callback is not None:
            infos = adapter.get_infos()
            for index in counted_indices:
                done = bool(adapter.step_type[0, index] >= TRUNCATED)
                callback({"i": index, "reward": adapter.reward[0, index], "done": done, "info": infos[index]}, {})

    with ExitStack() as stack:
        stack.enter_context(_use_seeded_generators(vec_env_seeds[0] if seed is None and vec_env_seeds else seed))
        env_count = min(n_episodes, _MAX_ENVS) if is_registered_id else 1
        adapter = make_env_adapter(env, kwargs=env_kwargs, default_env_count=env_count)
        if is_env_factory(env):
            stack.callback(adapter.close)
        adapter.reads_masks = use_masking and getattr(model, "use_action_masks", False)
        if hasattr(model, "observation_space"):
            require_same_spaces(model, adapter)
        default_cap = max(DEFAULT_MAX_EPISODE_STEPS, adapter.max_episode_steps)
        cap = validate_count("max_episode_steps", default_cap if max_episode_steps is None else max_episode_steps)
        # These Gymnasium envs have no long episodes, so one that reaches `cap` is treated as endless.
        has_short_episodes = is_from_modules(skip_monitors(adapter.envs[0]), _SHORT_EPISODE_MODULES)
        is_hard_limit = max_episode_steps is not None or has_short_episodes
        step_limit = cap if is_hard_limit else max(cap, _MAX_UNLIMITED_EPISODE_STEPS)
        seeds = None if seed is None else derive_seed(seed, Stream.EVALUATION, adapter.n_envs).tolist()
        if seeds is None and vec_env_seeds and not isinstance(adapter, VecEnvAdapter):  # it bypasses `env.reset`
            seeds = env.unwrapped.pop_seeds()
        adapter.reset(seeds)
        episodes, capped, successes = _run_episodes(adapter, select_actions, on_step, n_episodes, cap, step_limit)

    returns, lengths = [episode.score for episode in episodes], [episode.length for episode in episodes]
    mean = float(np.mean(returns))
    result = EvaluationResult((returns, lengths) if return_episode_rewards else (mean, float(np.std(returns))))
    result.returns, result.lengths, result.capped = returns, lengths, capped
    result.success_rate = sum(successes) / len(successes) if successes else None
    if adapter.game is not None:
        result.protocol, result.human_normalized = adapter.game.protocol, adapter.game.normalize_score(mean)
    if capped and warn:
        message = (
            f"{capped} of {n_episodes} episodes were truncated at {cap:,} steps. max_episode_steps sets the limit."
        )
        warnings.warn(message, stacklevel=2)
    if reward_threshold is not None and mean <= reward_threshold:
        raise AssertionError(f"The mean return {mean:.2f} does not exceed reward_threshold={reward_threshold:.2f}.")
    return result


@contextmanager
def _use_seeded_generators(seed: int | None) -> Iterator[None]:
    """Seed NumPy's and Python's global generators, and restore their states on exit. Does nothing if `seed` is None."""
    if seed is None:
        yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    python_seed, numpy_seed = derive_seed(seed, Stream.EVALUATION, substream=1).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _run_episodes(
    adapter: EnvAdapter, select_actions: Callable, on_step: Callable, count: int, cap: int, step_limit: int
) -> tuple[list[Episode], int, list[bool]]:
    """Return `count` episodes, the number of them that were truncated, and the values of "is_success".

    An episode that has not ended after `step_limit` steps is reported as it was after `cap` steps, and lowers
    `step_limit` to `cap`. `on_step` receives the indices of the envs whose step belongs to a counted episode.
    """
    # Each env runs a fixed number of episodes. Taking the first `count` to end would be biased towards short ones.
    remaining_counts = [(count + index) // adapter.n_envs for index in range(adapter.n_envs)]
    episodes: list[Episode] = []
    successes: list[bool] = []
    capped = 0
    capped_indices: set[int] = set()  # envs whose current episode has already been reported as truncated
    episodes_at_cap: dict[int, Episode] = {}  # by env index
    last_successes: dict[int, list[bool]] = {}  # by env index; a monitored episode may complete one step after `done`
    while pending_indices := [index for index, remaining in enumerate(remaining_counts) if remaining]:
        if capped_indices.issuperset(pending_indices):
            adapter.reset(None)
            capped_indices.clear()
        adapter.step(select_actions(adapter.get_current_obs()))
        step_types, episode_ends = adapter.step_type[0].tolist(), adapter.get_episode_ends()
        counted_indices = [index for index in pending_indices if index not in capped_indices]
        on_step([index for index in counted_indices if step_types[index] >= MID])
        capped_indices.difference_update(episode_ends)
        for index in counted_indices:
            previous = adapter.segment_totals[index]
            length = previous.length + adapter.episode_lengths[index]
            if step_types[index] >= TRUNCATED:
                last_successes[index] = read_success(adapter.get_infos()[index])
            if index in episode_ends:
                episodes.append(adapter.last_episodes[index])
                successes += last_successes.pop(index, [])
                episodes_at_cap.pop(index, None)
                remaining_counts[index] -= 1
            elif length >= cap:
                episodes_at_cap.setdefault(index, Episode(previous.score + adapter.episode_returns[index], length))
                if length >= step_limit:
                    episodes.append(episodes_at_cap.pop(index))
                    remaining_counts[index] -= 1
                    capped += 1
                    capped_indices.add(index)
                    step_limit = cap
    return episodes, capped, successes
