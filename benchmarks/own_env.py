"""User-defined envs, for which no library has a specialized code path."""

import math
import time

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


class Thermostat(gym.Env):
    """Switch a heater to hold a room at 20 degrees while the outside temperature oscillates."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.radiator = self.np_random.uniform(15, 25, 2).tolist()
        self.hour = self.np_random.uniform(0, 24)
        return self._get_observation(), {}

    def step(self, action):
        self.hour += 0.1
        outside = 8 + 6 * math.sin(self.hour * math.tau / 24) + self.np_random.normal()
        self.radiator += 3.0 * int(action) - 0.1 * (self.radiator - self.room)
        self.room += 0.03 * (self.radiator - self.room) + 0.03 * (outside - self.room)
        return self._get_observation(), -abs(self.room - 20) / 10, not 10 < self.room < 30, False, {}

    def _get_observation(self):
        angle = self.hour * math.tau / 24
        return np.array([self.room / 20, self.radiator / 40, math.sin(angle), math.cos(angle)], np.float32)


class MaskedThermostat(Thermostat):
    """Masks the heating action while the radiator is above 50 degrees."""

    masks = np.array([[True, True], [True, False]])

    def action_masks(self):
        return self.masks[int(self.radiator > 50)]


class DictThermostat(Thermostat):
    observation_space = gym.spaces.Dict(
        degrees=gym.spaces.Box(-np.inf, np.inf, (2,), np.float32), clock=gym.spaces.Box(-1, 1, (2,), np.float32)
    )

    def _get_observation(self):
        flat = super()._get_observation()
        return {"degrees": flat[:2], "clock": flat[2:]}


class SlowStepMixin:
    def __init__(self, step_seconds=0.01):
        super().__init__()
        self.step_seconds = step_seconds

    def step(self, action):
        time.sleep(self.step_seconds)
        return super().step(action)


class SlowThermostat(SlowStepMixin, Thermostat): ...


class SlowCartPole(SlowStepMixin, CartPoleEnv): ...


def make_scaled_cartpole():
    """Return CartPole with its observations multiplied by 50 and its rewards by 30."""
    space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    env = gym.wrappers.TransformObservation(CartPoleEnv(), lambda obs: 50 * obs, space)
    return gym.wrappers.TransformReward(env, lambda reward: 30 * reward)


gym.register("ScaledCartPole-v0", make_scaled_cartpole, max_episode_steps=500)
gym.register("SlowCartPole-v0", SlowCartPole, max_episode_steps=500)
for env_class in (Thermostat, MaskedThermostat, DictThermostat, SlowThermostat):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=240)


class Switch(gym.Env):
    """Observations are `size` uniform random numbers. The reward is 1 for predicting the sign of the first."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = gym.spaces.Box(-1, 1, (size,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._get_observation(), {}

    def step(self, action):
        reward = self._compute_reward(action)
        return self._get_observation(), reward, False, False, {}

    def _get_observation(self):
        self.obs = self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)
        return self.obs

    def _compute_reward(self, action):
        return float(action == (self.obs[0] > 0))


class Dial(Switch):
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def _compute_reward(self, action):
        return -abs(float(action[0] - self.obs[0]))


class Cells(Switch):
    def __init__(self, size):
        self.observation_space = gym.spaces.Discrete(size)

    def _get_observation(self):
        self.obs = int(self.np_random.integers(self.observation_space.n))
        return self.obs

    def _compute_reward(self, action):
        return float(action == self.obs % 2)


for env_class, size in ((Switch, 4), (Switch, 40), (Dial, 4), (Dial, 40), (Cells, 100), (Cells, 1000)):
    gym.register(f"{env_class.__name__}{size}-v0", env_class, max_episode_steps=100, kwargs={"size": size})
