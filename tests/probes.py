"""Small envs whose true values are known, and helpers that inspect a trained agent."""

import functools
import signal

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from bellmax.agents.builder import EnvSpec
from bellmax.callbacks.base import BaseCallback
from bellmax.compilation.programs import compile_unoptimized

TINY_SETTINGS = {"net_arch": [16], "batch_size": 8, "buffer_size": 2000, "learning_starts": 20, "seed": 0}
# Each distinct combination of settings, spaces and n_envs compiles for 3 s, so prefer these to new variants.
# seed, learning_starts and total_timesteps are inputs of the program, and may differ.
ONE_STEP_SETTINGS = TINY_SETTINGS | {"n_steps": 1}
TWO_ENV_SETTINGS = ONE_STEP_SETTINGS | {"n_envs": 2, "adam_epsilon": 1e-3}


class ProbeEnv(gym.Env):
    """Three states, observed as 2D `points`. Subclasses share their spaces, and so their compiled programs."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Discrete(2)
    points = np.array([[0, 0], [1, 0], [0, 1]], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = 0, 0
        return self.points[0], {}

    def step(self, action):
        self.time += 1
        self.state, reward, terminated, truncated = self.compute_transition(action)
        return self.points[self.state], reward, terminated, truncated, {}


class TwoStepEnv(ProbeEnv):
    """The first reward is 1 for action 0 and 0 for action 1. The second is 2 for either action, and is terminal."""

    def compute_transition(self, action):
        return (1, 1.0 - action, False, False) if self.state == 0 else (2, 2.0, True, False)

    @staticmethod
    def get_true_values(gamma):
        return [[1 + 2 * gamma, 2 * gamma], [2, 2]]


class TruncatedEnv(ProbeEnv):
    """Never terminates, and is truncated after 3 steps. The reward is 0 in state 0 and 1 in the absorbing state 1.

    Treating truncation as termination, or bootstrapping from the next episode's first state, lowers the values.
    """

    def compute_transition(self, action):
        return 1, float(self.state), False, self.time == 3

    @staticmethod
    def get_true_values(gamma):
        return [[gamma / (1 - gamma)] * 2, [1 / (1 - gamma)] * 2]


class DelayedChoiceEnv(ProbeEnv):
    """The second reward is 3 for action 1 and -1 for action 0, so the target must take the maximum."""

    def compute_transition(self, action):
        return (1, 0.0, False, False) if self.state == 0 else (2, 4.0 * action - 1, True, False)

    @staticmethod
    def get_true_values(gamma):
        return [[3 * gamma] * 2, [-1, 3]]


class RiskyBanditEnv(ProbeEnv):
    """The reward is 5 for action 0, and 0 or 10 with equal probability for action 1."""

    def compute_transition(self, action):
        return 1, 10.0 * self.np_random.integers(2) if action else 5.0, True, False


class CounterEnv(gym.Env):
    """The observation is (episode, time) and the reward is time. Odd episodes terminate; even ones are truncated."""

    observation_space = ProbeEnv.observation_space
    action_space = ProbeEnv.action_space

    def __init__(self, length=3):
        self.length, self.episode, self.log = length, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        previous_obs = (self.episode, self.time)
        self.time += 1
        is_done = self.time == self.length
        terminated = is_done and self.episode % 2 == 1
        self.log.append((previous_obs, int(action), float(self.time), terminated, (self.episode, self.time)))
        return np.array([self.episode, self.time], np.float32), self.time, terminated, is_done and not terminated, {}


class ArrayReusingEnv(CounterEnv):
    """Returns the same float64 array as every observation, and rewards of shape (1,)."""

    def __init__(self):
        super().__init__()
        self.obs_buffer = np.zeros(2)

    def reset(self, **options):
        self.obs_buffer[:] = super().reset(**options)[0]
        return self.obs_buffer, {}

    def step(self, action):
        self.obs_buffer[:], reward, *rest = super().step(action)
        return self.obs_buffer, np.array([reward]), *rest


class EpisodicLife(gym.Wrapper):
    """Terminates after every 2 steps, and resets the env only after the env's own episode has ended."""

    is_game_over = True

    def reset(self, **options):
        if self.is_game_over:
            self.obs, self.step_count = self.env.reset(**options)[0], 0
        return self.obs, {}

    def step(self, action):
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.is_game_over, self.step_count = terminated or truncated, self.step_count + 1
        return self.obs, np.sign(reward), terminated or self.step_count % 2 == 0, truncated, info


class CallAtStep(BaseCallback):
    """Calls `function()` at timestep `step`, which must be a multiple of 50."""

    def __init__(self, step, function):
        super().__init__(every=50)
        self.step, self.function = step, function

    def _on_step(self):
        return self.function() if self.num_timesteps == self.step else None


def learn_until_sigterm(model, total_timesteps, run_directory, at, **options):
    with pytest.raises(SystemExit, match="143"):
        model.learn(
            total_timesteps,
            CallAtStep(at, lambda: signal.raise_signal(signal.SIGTERM)),
            checkpoint_dir=run_directory,
            **options,
        )
    return model


@functools.cache
def make_buffer_reader(buffer):
    slots = np.arange(buffer.size)
    return compile_unoptimized(
        lambda state: (buffer.is_transition_start(state, slots), buffer.get_transitions(state, slots, 1.0))
    )


def get_stored_transitions(model):
    """Return each env's transitions in the replay buffer, in the format of `CounterEnv.log`. Requires n_steps=1."""
    buffer, state = model.trainer.train_step.sampler.buffer, jax.device_put(model.trainer.loop.state.collector.buffer)
    slots = np.arange(buffer.size)
    is_valid, batch = jax.device_get(make_buffer_reader(buffer)(state))
    transitions = [[] for _ in range(buffer.n_envs)]
    for index in slots[is_valid]:
        transitions[index % buffer.n_envs].append(
            (
                tuple(batch.obs[index]),
                batch.action[index],
                batch.reward[index],
                batch.discount[index] == 0,
                tuple(batch.next_obs[index]),
            )
        )
    return transitions


def build_train_step(builder, settings, policy, observation_space, action_space):
    """Return the resolved settings and the TrainStep, without creating an env or allocating any state."""
    spec = EnvSpec(observation_space, action_space, policy, n_envs=settings.n_envs or 1)
    settings = builder.resolve_settings(settings, spec)
    return settings, builder.build_step(settings, spec)


def get_weights(model):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(model.trainer.get_snapshot().learner)])
