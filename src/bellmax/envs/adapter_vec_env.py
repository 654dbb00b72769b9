"""The VecEnv interface, implemented with an `EnvAdapter`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.atari import AtariVectorEnv
from bellmax.envs.atari_members import AtariMember
from bellmax.envs.attributes import is_wrapped
from bellmax.envs.list_adapter import ListEnvAdapter
from bellmax.envs.remote_env import call_on_env
from bellmax.envs.vec_env import (
    FINAL_OBS_KEY,
    RESET_PENDING_KEY,
    TRUNCATED_KEY,
    VecEnv,
    VecEnvIndices,
    VecEnvStepReturn,
)
from bellmax.errors import EnvError
from bellmax.timestep import FIRST, TRUNCATED, is_truncated


def get_step_result(adapter: EnvAdapter) -> VecEnvStepReturn:
    """Return the last step of `adapter` in the format of `VecEnv.step`: (obs, rewards, dones, infos)."""
    dones, infos = adapter.step_type[0] >= TRUNCATED, adapter.get_infos()
    for index in dones.nonzero()[0]:
        if adapter.monitor_type is None or index in adapter.get_episode_ends():
            episode = adapter.last_episodes[index]
            infos[index].setdefault("episode", {"r": episode.score, "l": episode.length})
        infos[index][FINAL_OBS_KEY] = adapter.get_final_obs(index)
        infos[index][TRUNCATED_KEY] = bool(is_truncated(adapter.step_type[0, index]))
        if adapter.step_type[1, index] != FIRST:
            infos[index][RESET_PENDING_KEY] = True
    return adapter.get_current_obs(), adapter.reward[0].copy(), dones, infos


class AdapterVecEnv(VecEnv):
    """An agent steps this VecEnv's envs through a separate adapter, so the class adds no cost to training.

    Args:
        create_adapter: Returns a new adapter of the same envs at each call.

    Attributes:
        adapter: The adapter that this class's own methods use.
        call_count: The number of resets and steps, which reveals calls by other code.
    """

    def __init__(self, create_adapter: Callable[[], EnvAdapter]) -> None:
        self._create_adapter, adapter = create_adapter, create_adapter()
        super().__init__(adapter.n_envs, adapter.observation_space, adapter.action_space)
        self.adapter, self.call_count = self._share_reset_lists(adapter), 0
        self._actions: Any = None

    def _share_reset_lists(self, adapter: EnvAdapter) -> EnvAdapter:
        adapter.reset_options, adapter.reset_infos = self._options, self.reset_infos
        return adapter

    def make_adapter(self) -> EnvAdapter:
        """Return a new adapter of the envs, whose resets use `set_options` and update `reset_infos`."""
        return self._share_reset_lists(self._create_adapter())

    def set_reads_masks(self, reads_masks: bool) -> None:
        """Make `adapter` read action masks, or not, from the next reset."""
        if reads_masks != self.adapter.reads_masks:
            self.adapter = self.make_adapter()  # its arrays are sized by its first reset
            self.adapter.reads_masks = reads_masks

    def set_seeds(self, seeds: Sequence[int]) -> None:
        """Set each env's seed for the next reset."""
        self._seeds = seeds

    def pop_seeds(self) -> list[int] | None:
        """Return the seeds that `seed` has set, or None, and clear them."""
        seeds = self.next_seeds
        self._reset_seeds()
        return seeds

    @functools.cached_property
    def envs(self) -> list[Any]:
        """The individual Gymnasium envs."""
        first = self.adapter.envs[0]
        if self.num_envs == 1 or isinstance(self.adapter, ListEnvAdapter):
            return self.adapter.envs if isinstance(self.adapter, ListEnvAdapter) else [self.adapter.env]
        if not isinstance(first, AtariVectorEnv):
            raise EnvError("A Gymnasium vector env does not expose its individual envs. Use its `call` method.")
        return [AtariMember(first, index) for index in range(self.num_envs)]

    @functools.cached_property
    def render_mode(self) -> str | None:
        return call_on_env(self.adapter.envs[0], getattr, "render_mode")

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return call_on_env(self.adapter.envs[0], getattr, "metadata")

    def reset(self) -> Any:
        self.call_count += 1
        self.adapter.reset(self.pop_seeds())
        return self.adapter.get_current_obs()

    def step_async(self, actions: Any) -> None:
        # The elements of a Tuple action differ in shape and dtype, so they do not fit into one array.
        is_composite = isinstance(self.action_space, gym.spaces.Tuple) and isinstance(actions, Sequence)
        actions = np.fromiter(actions, object) if is_composite else np.asarray(actions)
        if actions.shape[:1] != (self.num_envs,):
            raise EnvError(f"A VecEnv requires an action for each of its {self.num_envs} envs, but got {actions!r}.")
        self._actions = actions.tolist() if isinstance(self.action_space, gym.spaces.Discrete) else actions

    def step_wait(self) -> VecEnvStepReturn:
        actions, self._actions = self._actions, None
        if actions is None:
            raise EnvError("step_wait requires a preceding call of step_async.")
        self.call_count += 1
        self.adapter.acquire_envs()
        self.adapter.step(actions)
        result = get_step_result(self.adapter)
        for info in result[3]:
            info.setdefault(TRUNCATED_KEY, False)
        return result

    def get_images(self) -> Sequence[np.ndarray | None]:
        is_list = isinstance(self.adapter, ListEnvAdapter)
        frames = self._call_on_envs(_render_frame) if is_list else _render_frame(self.adapter.envs[0])
        frames = [None] * self.num_envs if frames is None else frames
        return [frame if isinstance(frame, np.ndarray) else None for frame in frames]

    def close(self) -> None:
        if "_window" in vars(self):
            self._window.close()
        self.adapter.close()

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._call_on_envs(lambda env: env.get_wrapper_attr(method_name)(*args, **kwargs), indices)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call_on_envs(lambda env: env.get_wrapper_attr(attr_name), indices)

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call_on_envs(lambda env: env.has_wrapper_attr(attr_name)))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        def set_attribute(env: Any) -> None:
            (env if env.has_wrapper_attr(attr_name) else env.unwrapped).set_wrapper_attr(attr_name, value)

        self._call_on_envs(set_attribute, indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call_on_envs(functools.partial(is_wrapped, wrapper_class=wrapper_class), indices)

    def _call_on_envs(self, function: Callable[[Any], Any], indices: VecEnvIndices = None) -> list[Any]:
        return [call_on_env(self.envs[index], function) for index in self._get_indices(indices)]


def _render_frame(env: Any) -> Any:
    """Render `env`, temporarily in "rgb_array" mode if it has none. Envs without a render mode train faster."""
    if env.render_mode is not None or "rgb_array" not in env.metadata.get("render_modes", ()):
        return env.render()
    env.unwrapped.render_mode = "rgb_array"
    try:
        return env.render()
    finally:
        env.unwrapped.render_mode = None
