"""`watch`: runs `evaluate_policy` and renders a frame for each action."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.agents.agent import Agent
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.jax_envs import JaxEnv
from bellmax.envs.make import EnvLike, is_env_factory, make_env_adapter
from bellmax.envs.spaces import require_same_spaces
from bellmax.errors import EnvError, SettingError
from bellmax.file_io import PathLike
from bellmax.inference.evaluation import EvaluationResult, evaluate_policy
from bellmax.visualization.canvas import Canvas
from bellmax.visualization.charts import Chart, ChartBuilder
from bellmax.visualization.frame_writers import FrameWriter, WindowClosedError, open_frame_writer

_DEFAULT_FPS, _MAX_FPS = 30, 50  # browsers throttle GIFs above 50 fps
_DEFAULT_MAX_EPISODE_STEPS = 1000


def watch(
    model: Any,
    env: EnvLike,
    out: PathLike | None = None,
    n_episodes: int = 1,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> EvaluationResult | None:
    """Render an agent's greedy policy in a window or to a video, with its values beside the env's image.

    Args:
        model: A neural or tabular agent. Its Q-values are shown, or for a policy-gradient agent, V(s) and the action
            probabilities. If it is recurrent or has neither, only its action is shown.
        env: An env id, an env factory, or one Gymnasium env with `render_mode="rgb_array"`.
        out: The .gif or .mp4 file to write, or None to open a window. MP4 requires the `video` extra.
        n_episodes: The number of episodes.
        seed: The seed of the episodes, as in `evaluate_policy`.
        max_episode_steps: The step count at which an episode is truncated. Defaults to that of `evaluate_policy` for
            Atari and for envs with a time limit, and to 1,000 otherwise.
        env_kwargs: Keyword arguments for the env id or factory.

    Returns:
        The result of `evaluate_policy`, or None if the window was closed before the last episode ended.

    Raises:
        SettingError: `model` is not a neural or tabular agent, `out` has another suffix, or there is no display.
        EnvError: `env` is a vector env or a pure-JAX env.
    """
    if not isinstance(model, Agent):
        raise SettingError(f"Only a neural or tabular agent can be watched, but model is a {type(model).__name__}.")
    with ExitStack() as stack:
        env_adapter = _make_rendering_adapter(env, env_kwargs or {})
        if is_env_factory(env):
            stack.callback(env_adapter.close)
        gym_env = env_adapter.env
        if not isinstance(gym_env, gym.Env) or isinstance(gym_env, JaxEnv):
            raise EnvError("watch requires one Gymnasium env, but env is a vector env or a pure-JAX env.")
        require_same_spaces(model, env_adapter)
        if max_episode_steps is None and not (env_adapter.game or env_adapter.max_episode_steps):
            max_episode_steps = _DEFAULT_MAX_EPISODE_STEPS
        fps = gym_env.metadata.get("render_fps") or _DEFAULT_FPS
        stride = math.ceil(fps / _MAX_FPS)
        proxy = _RenderWrapper(gym_env, model, stack.enter_context(open_frame_writer(out, fps / stride)), stride)
        proxy.normalize_obs = model.training_wrappers.prepare_evaluation(env).normalize_obs
        try:
            return evaluate_policy(proxy, proxy, n_episodes, warn=False, seed=seed, max_episode_steps=max_episode_steps)
        except WindowClosedError:
            return None


def _make_rendering_adapter(env: EnvLike, kwargs: Mapping[str, Any]) -> EnvAdapter:
    if is_env_factory(env):
        # Envs reject render_mode with various exception types. An unrelated error is raised again below.
        with suppress(Exception):
            return make_env_adapter(env, kwargs={**kwargs, "render_mode": "rgb_array"})
    return make_env_adapter(env, kwargs=kwargs)


class _RenderWrapper(gym.Wrapper):
    """Proxies both the env and the agent, to render every `stride`-th action and each episode's final state."""

    normalize_obs: Callable[[Any], Any]

    def __init__(self, env: gym.Env, model: Agent, write_frame: FrameWriter, stride: int) -> None:
        super().__init__(env)
        self.use_action_masks = getattr(model, "use_action_masks", False)
        self._model, self._write_frame, self._stride = model, write_frame, stride
        self._chart_builder = ChartBuilder(model, env)
        self._canvas: Canvas | None = None
        self._can_render, self._episode = True, 0

    def reset(self, **options: Any) -> Any:
        self._episode, self._steps, self._return = self._episode + 1, 0, 0.0
        return self.env.reset(**options)

    def predict(self, obs: Any, **options: Any) -> tuple[Any, Any]:
        obs = self.normalize_obs(obs)
        action, state = self._model.predict(obs, **options)
        if self._steps % self._stride == 0:
            masks = {name: value for name, value in options.items() if name == "action_masks"}
            self._write_chart(self._chart_builder.make_chart(obs, action, masks))
        return action, state

    def step(self, action: Any) -> Any:
        result: Any = super().step(action)
        self._steps, self._return = self._steps + 1, self._return + float(np.sum(result[1]))
        if result[2] or result[3]:
            self._write_chart(Chart("The episode has ended", []))
        return result

    def _write_chart(self, chart: Chart) -> None:
        pixels = self._render_env() if self._can_render else None
        self._canvas = self._canvas or Canvas(pixels, self._chart_builder.bar_count)
        status = f"Episode {self._episode}     Step {self._steps:,}     Return {self._return:.5g}"
        self._write_frame(self._canvas.draw_frame(pixels, status, chart))

    def _render_env(self) -> np.ndarray | None:
        try:
            pixels = np.asarray(self.env.render())
            if pixels.ndim in (2, 3):
                return pixels.astype(np.uint8, copy=False)
            cause = 'render() returned no image; set render_mode="rgb_array"'
        except Exception as error:
            if self._canvas:
                raise
            cause = repr(error)
        warnings.warn(f"The env cannot render, so only the values are shown: {cause}.", stacklevel=1)
        self._can_render = False
        return None
