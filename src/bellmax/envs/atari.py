"""Atari envs based on ale-py's native vector env, which does the standard preprocessing in C++."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from bellmax import validation
from bellmax.envs.atari_ids import import_ale, parse_atari_id
from bellmax.envs.atari_scores import AtariGameSpec
from bellmax.envs.atari_screen import ScreenRenderer
from bellmax.envs.window import Window
from bellmax.errors import EnvError

_FRAMES_PER_SECOND = 60
_MAX_FIRE_DROP_PROBABILITY = 1e-6
_MIN_FIRE_FRAMES, _MAX_FIRE_FRAMES = 4, 2 * _FRAMES_PER_SECOND


def make_atari(
    env_id: str,
    n_envs: int = 1,
    *,
    seed: int | None = None,
    repeat_action_probability: float | None = None,
    noop_max: int = 30,
    fire: bool = True,
    full_action_space: bool = False,
    max_frames: int = 108_000,
    frame_skip: int = 4,
    screen_size: int = 84,
    stack_size: int = 4,
    render_mode: str | None = None,
    n_threads: int | None = None,
) -> Any:
    """Create an Atari env with the preprocessing of Mnih et al. (2015). It requires the `atari` extra.

    Rewards are unclipped and an episode is a complete game: the agent's settings
    `clip_rewards` and `terminal_on_life_loss` apply the corresponding transformations during training.

    Args:
        env_id: The game, as `BreakoutNoFrameskip-v4`, `ALE/Breakout-v5` or `breakout`.
        n_envs: The number of emulators.
        seed: The seed of the first reset, if that call passes none.
        repeat_action_probability: The probability per frame of a sticky action (Machado et al., 2018). The default
            is 0.25 for an `ALE/` or `-v0` id, and 0 otherwise.
        noop_max: The maximum number of no-op actions after a reset.
        fire: Whether FIRE replaces the action at the start of each life, in games that have that action.
        full_action_space: Whether to use all 18 actions instead of the game's minimal set.
        max_frames: The number of emulator frames after which an episode is truncated.
        frame_skip: The number of emulator frames for which a step repeats its action, from 1 to 60.
        screen_size: The height and width of a frame in pixels, from 1 to 160.
        stack_size: The number of frames in an observation, from 1 to 64.
        render_mode: "human", "rgb_array" or None.
        n_threads: The number of emulator threads. If None, ale-py chooses it.

    Returns:
        A `gymnasium.Env` if `n_envs` is 1, and a `gymnasium.vector.VectorEnv` otherwise. Each env's observation is a
        uint8 array of shape (stack_size, screen_size, screen_size).

    Raises:
        EnvError: If `env_id` is not an Atari game, or ale-py is not installed.
        SettingError: If another argument is invalid.
    """
    rom, sticky = parse_atari_id(env_id)
    if repeat_action_probability is not None:
        sticky = validation.make_float_validator(0, 1)("repeat_action_probability", repeat_action_probability)
    game = AtariGameSpec(
        rom,
        sticky,
        validation.make_int_validator(0)("noop_max", noop_max),
        validation.validate_bool("fire", fire),
        validation.validate_bool("full_action_space", full_action_space),
        validation.make_int_validator(1)("max_frames", max_frames),
        validation.make_int_validator(1, _FRAMES_PER_SECOND)("frame_skip", frame_skip),
    )
    n_envs = validation.validate_n_envs("n_envs", n_envs)
    screen_size = validation.make_int_validator(1, 160)("screen_size", screen_size)
    stack_size = validation.make_int_validator(1, 64)("stack_size", stack_size)
    mode = validation.make_optional(validation.make_choice_validator("human", "rgb_array"))("render_mode", render_mode)
    seed = validation.make_optional(validation.validate_seed)("seed", seed)
    n_threads = validation.make_optional(validation.validate_n_threads)("n_threads", n_threads)
    vector_env = AtariVectorEnv(game, n_envs, screen_size, stack_size, mode, seed, n_threads)
    return vector_env if n_envs > 1 else AtariEnv(vector_env)


def _count_fire_steps(sticky_probability: float, frame_skip: int) -> int:
    """Return the number of steps to repeat FIRE, if each frame ignores it with `sticky_probability`."""
    is_sticky = 0 < sticky_probability < 1
    frame_count = math.log(_MAX_FIRE_DROP_PROBABILITY, sticky_probability) if is_sticky else 0
    return math.ceil(min(max(frame_count, _MIN_FIRE_FRAMES), _MAX_FIRE_FRAMES) / frame_skip)


class AtariVectorEnv(VectorEnv):
    """`step` is `step_async` followed by `step_wait`. Between the two, the emulators run on native threads."""

    def __init__(
        self,
        game: AtariGameSpec,
        n_envs: int,
        screen_size: int,
        stack_size: int,
        render_mode: str | None,
        seed: int | None,
        n_threads: int | None,
    ) -> None:
        self.game, self.num_envs, self.stack_size, self.render_mode = game, n_envs, stack_size, render_mode
        steps_per_second = round(_FRAMES_PER_SECOND / game.frame_skip)
        self.metadata = {"render_modes": ["human", "rgb_array"], "render_fps": steps_per_second}
        self.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP
        self._emulators = self._make_emulators(
            img_height=screen_size, img_width=screen_size, stack_num=stack_size, num_threads=n_threads or 0
        )
        for space in ("single_observation_space", "single_action_space", "observation_space", "action_space"):
            setattr(self, space, getattr(self._emulators, space))
        self.action_meanings = names = [action.name for action in self._emulators.ale.get_action_set()]
        self._fire_action = names.index("FIRE") if game.fire and "FIRE" in names else None
        self._fire_steps = _count_fire_steps(game.sticky_probability, game.frame_skip)
        self._seed_generator = np.random.default_rng(seed)
        self._renderer = ScreenRenderer(lambda **options: self._make_emulators(**options), n_envs)
        self._window = Window(game.rom, steps_per_second, zoom=3)
        self._has_been_reset = self._is_step_pending = False

    def _make_emulators(self, **options: Any) -> Any:
        game = self.game
        return import_ale().AtariVectorEnv(
            game.rom,
            self.num_envs,
            max_num_frames_per_episode=game.max_frames,
            repeat_action_probability=game.sticky_probability,
            full_action_space=game.full_action_space,
            noop_max=game.noop_max,
            frameskip=game.frame_skip,
            maxpool=game.frame_skip > 1,  # of a step's last two frames
            reward_clipping=False,
            use_fire_reset=False,  # its single frame of FIRE is too early for Breakout
            **options,
        )

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        if options:
            raise EnvError(f"An Atari env's reset accepts no options, but got {list(options)}.")
        if self._is_step_pending:
            self.step_wait()
        if seed is not None:
            self._seed_generator = np.random.default_rng(seed)
        # Seeding reloads the ROM, which costs as much as 200 steps.
        reseed = seed is not None or not self._has_been_reset or self._renderer.is_log_full
        seeds = self._seed_generator.integers(2**31 - 1, size=self.num_envs) if reseed else None
        obs, info = self._emulators.reset(seed=seeds)
        self._renderer.record_reset(seeds)
        self._has_been_reset, self._lives = True, info["lives"]
        self._episode_steps = np.zeros(self.num_envs, int)
        self._life_steps, self._is_done = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._pad_stack(obs), info

    def step_async(self, actions: Any) -> None:
        if not self._has_been_reset:
            raise gym.error.ResetNeeded("Call reset before step.")
        indices, n_actions = np.asarray(actions), len(self.action_meanings)
        is_int_vector = indices.shape == (self.num_envs,) and indices.dtype.kind in "iu"
        if not is_int_vector or not 0 <= indices.min() <= indices.max() < n_actions:
            raise EnvError(f"Expected {self.num_envs} action(s) from 0 to {n_actions - 1}, but got {actions!r}.")
        if self._is_step_pending:
            self.step_wait()
        if self._fire_action is not None:
            indices = np.where(self._life_steps < self._fire_steps, self._fire_action, indices)
        indices = indices.astype(np.int32)
        self._renderer.record_step(indices)
        self._is_step_pending = True
        self._emulators.send(indices)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self._is_step_pending = False
        obs, rewards, terminated, truncated, info = self._emulators.recv()
        self._episode_steps = np.where(self._is_done, 0, self._episode_steps + 1)
        self._life_steps = np.where(self._is_done | (info["lives"] < self._lives), 0, self._life_steps + 1)
        self._lives, self._is_done = info["lives"], terminated | truncated
        return self._pad_stack(obs), rewards.astype(np.float64), terminated, truncated, info

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self.step_async(actions)
        return self.step_wait()

    def _pad_stack(self, obs: np.ndarray) -> np.ndarray:
        """Replace the zero padding in `obs` with the episode's first frame, as FrameStackObservation does."""
        for index in np.flatnonzero(self._episode_steps < self.stack_size - 1):
            first = self.stack_size - 1 - self._episode_steps[index]
            obs[index, :first] = obs[index, first]
        return obs

    def render(self) -> Any:
        """Return each emulator's RGB screen. Unless `render_mode` is "rgb_array", also display the first one."""
        if not self._has_been_reset:
            raise gym.error.ResetNeeded("Call reset before render.")
        screens = self._renderer.render_screens()
        if self.render_mode != "rgb_array":
            self._window.show_frame(screens[0])
        return tuple(screens)

    def close_extras(self, **_: Any) -> None:
        self._window.close()


class AtariEnv(gym.Env):
    """An `AtariVectorEnv` with one emulator, as a `gymnasium.Env`."""

    def __init__(self, vector_env: AtariVectorEnv) -> None:
        self.vector_env, self.game = vector_env, vector_env.game
        self.metadata = {name: vector_env.metadata[name] for name in ("render_modes", "render_fps")}
        self.stack_size, self.render_mode = vector_env.stack_size, vector_env.render_mode
        self.observation_space, self.action_space = vector_env.single_observation_space, vector_env.single_action_space

    def get_action_meanings(self) -> list[str]:
        return self.vector_env.action_meanings

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        obs, info = self.vector_env.reset(seed=seed, options=options)
        return obs[0], _get_first_info(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self.vector_env.step(np.ravel(action))
        if self.render_mode == "human":
            self.render()
        return obs[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), _get_first_info(info)

    def render(self) -> Any:
        return self.vector_env.render()[0]

    def close(self) -> None:
        self.vector_env.close()


def _get_first_info(info: dict[str, np.ndarray]) -> dict[str, Any]:
    return {key: values[0].item() for key, values in info.items()}
