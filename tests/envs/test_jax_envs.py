"""Envs that are pure JAX functions."""

from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, ProbeEnv, TruncatedEnv, get_weights, learn_until_sigterm

from bellmax import DDPG, DQN, PPO, PQN, QLearning, evaluate_policy, resume
from bellmax.envs.jax_envs import as_jax_env
from bellmax.errors import EnvError

pytestmark = pytest.mark.unoptimized

SETTINGS = TINY_SETTINGS | {"gamma": 0.8, "batch_size": 32, "learning_rate": (1e-2, 0), "n_envs": 2}


class State(NamedTuple):
    time: int


@struct.dataclass
class Params:
    max_steps_in_episode: int = 3
    terminal_time: int = 99
    nan_time: int = 99


class LegacyGymnaxEnv:
    """`probes.TruncatedEnv` in the protocol of gymnax 0.0.9, whose `done` includes the time limit."""

    default_params = Params()

    def observation_space(self, params):
        return ProbeEnv.observation_space

    def action_space(self, params):
        return ProbeEnv.action_space

    def reset_env(self, key, params):
        return jnp.zeros(2), State(0)

    def step_env(self, key, state, action, params):
        next_state = State(state.time + 1)
        reward = jnp.where(next_state.time == params.nan_time, jnp.nan, state.time > 0)
        return jnp.array([1.0, 0.0]), next_state, reward, self.is_terminal(next_state, params), {}

    def is_terminal(self, state, params):
        return (state.time >= params.max_steps_in_episode) | (state.time == params.terminal_time)


class GymnaxEnv(LegacyGymnaxEnv):
    def is_terminal(self, state, params):
        return state.time == params.terminal_time

    def is_truncated(self, state, params):
        return state.time >= params.max_steps_in_episode


@pytest.mark.parametrize(("agent", "env"), [(DQN, LegacyGymnaxEnv()), (PQN, (GymnaxEnv(), Params()))])
@pytest.mark.slow
def test_time_limit_is_a_truncation(agent, env):
    model = agent("MlpPolicy", env, **SETTINGS).learn(12_000)
    assert_allclose(model.q_values(ProbeEnv.points[:2]), TruncatedEnv.get_true_values(0.8), atol=0.1)
    metrics = model.metrics()
    assert [metrics[name] for name in ("steps", "episodes", "return_mean", "length_mean")] == [12_000, 4000, 2, 3]
    assert evaluate_policy(model, env, 3) == (2, 0)


@pytest.mark.slow
def test_ppo_learns_the_true_values_on_the_device():
    model = PPO("MlpPolicy", GymnaxEnv(), n_steps=32, **{name: SETTINGS[name] for name in ("gamma", "learning_rate")})
    assert_allclose(model.learn(12_000).predict_values(ProbeEnv.points[:2]), [4, 5], atol=0.1)


@pytest.mark.parametrize("env_class", [LegacyGymnaxEnv, GymnaxEnv])
def test_termination_at_the_time_limit_is_terminal(env_class):
    env = as_jax_env((env_class(), Params(terminal_time=3)))
    assert [bool(flag) for flag in env.transition(None, State(2), 0)[3:]] == [True, True]
    assert env == as_jax_env((env_class(), Params(terminal_time=3))) != as_jax_env(env_class())


class FunctionalTargetEnv(FuncEnv):
    """One step. The optimal action is 1 + 2 * obs['side']."""

    observation_space = Dict(side=Discrete(2, start=1), image=Box(0, 255, (3, 3, 1), np.uint8))
    action_space = Box(2, 6, (1,))

    def initial(self, rng, params=None):
        side = jax.lax.while_loop(lambda n: n > 2, lambda n: n - 2, jax.random.randint(rng, (), 1, 7))
        return {"side": side, "is_done": False, "key": rng}

    def observation(self, state, rng, params=None):
        return {"side": state["side"], "image": jnp.full((3, 3, 1), 9)}

    def transition(self, state, action, rng, params=None):
        return state | {"is_done": True}

    def reward(self, state, action, next_state, rng, params=None):
        return -((action - 1 - 2 * state["side"]) ** 2)

    def terminal(self, state, rng, params=None):
        return state["is_done"]


@pytest.mark.slow
def test_functional_env_with_dict_observations_and_continuous_actions_is_learned():
    model = DDPG("MlpPolicy", FunctionalTargetEnv(), **SETTINGS).learn(4000)
    assert_allclose(model.predict({"side": [1, 2], "image": np.full((2, 3, 3, 1), 9)})[0], [[3], [5]], atol=0.25)


@pytest.mark.slow
def test_callbacks_receive_each_step_and_do_not_change_weights():
    steps = []
    model = DQN("MlpPolicy", LegacyGymnaxEnv(), **SETTINGS).learn(120, lambda locals_, _: steps.append(locals_.copy()))
    assert_array_equal(get_weights(model), get_weights(DQN("MlpPolicy", LegacyGymnaxEnv(), **SETTINGS).learn(120)))
    assert [step["rewards"][0] for step in steps[:4]] == [0, 1, 1, 0] and len(steps) == 60
    assert steps[2]["infos"][1]["episode"] == {"r": 2, "l": 3} and steps[2]["infos"][1]["TimeLimit.truncated"]
    model.set_env(TruncatedEnv)
    assert model.learn(30, reset_num_timesteps=False).num_updates == (150 - 20) // 4


def test_nan_reward_raises_before_it_is_stored():
    model = DQN("MlpPolicy", (LegacyGymnaxEnv(), Params(max_steps_in_episode=50, nan_time=30)), **SETTINGS)
    with pytest.raises(EnvError, match=r"Env 0 returned a NaN or infinite reward .* step 58"):
        model.learn(100)
    assert np.isfinite(model.trainer.get_buffer()[1].reward).all() and np.isfinite(get_weights(model)).all()


def test_gymnasium_functional_env_keeps_its_time_limit_with_a_tabular_agent():
    model = QLearning(gym.make("phys2d/CartPole-v1", max_episode_steps=5), policy="LinearPolicy", seed=0).learn(50)
    assert (model.metrics()["episodes"], model.metrics()["length_mean"]) == (10, 5)


@pytest.mark.slow
def test_large_env_states_are_saved_as_arrays_and_resume_exactly(tmp_path):
    class LargeStateEnv(GymnaxEnv):
        def reset_env(self, key, params):
            return jnp.zeros(2), (State(0), jax.random.normal(key, (300, 300)))

        def step_env(self, key, state, action, params):
            obs, next_state, reward, *rest = super().step_env(key, state[0], action, params)
            return obs, (next_state, state[1]), reward + state[1][0, 0], *rest

        def is_truncated(self, state, params):
            return super().is_truncated(state[0], params)

    learn_until_sigterm(DQN("MlpPolicy", LargeStateEnv(), **SETTINGS), 400, tmp_path, at=100)
    assert max(int.from_bytes(file.read_bytes()[:8], "little") for file in tmp_path.rglob("*.safetensors")) < 50_000
    assert_array_equal(
        get_weights(resume(tmp_path, LargeStateEnv())),
        get_weights(DQN("MlpPolicy", LargeStateEnv(), **SETTINGS).learn(400)),
    )
