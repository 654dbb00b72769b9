"""The transitions that each env adapter writes to the replay buffer."""

import threading

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_allclose
from probes import (
    ONE_STEP_SETTINGS,
    TINY_SETTINGS,
    ArrayReusingEnv,
    CounterEnv,
    ProbeEnv,
    get_stored_transitions,
    get_weights,
)

from bellmax import DQN, QLearning, evaluate_policy
from bellmax.common.vec_env import SubprocVecEnv
from bellmax.errors import EnvError, SettingError


def make_counter_envs():
    return [CounterEnv(1), CounterEnv(3), CounterEnv(7)]


@pytest.mark.parametrize("mode", [*AutoresetMode, "function", "unwrapped"])
def test_exactly_the_env_transitions_are_stored_and_counted(mode):
    envs = make_counter_envs()
    if mode == "function":
        model = DQN("MlpPolicy", iter(envs).__next__, n_envs=3, **ONE_STEP_SETTINGS)
    elif mode == "unwrapped":
        model = DQN("MlpPolicy", SyncVectorEnv([iter(envs).__next__] * 3), **ONE_STEP_SETTINGS)
    else:  # the wrapper prevents Bellmax from stepping the sub-envs directly
        vector_env = VectorWrapper(SyncVectorEnv([iter(envs).__next__] * 3, autoreset_mode=mode))
        model = DQN("MlpPolicy", vector_env, **ONE_STEP_SETTINGS)
    model.learn(300)
    assert get_stored_transitions(model) == [env.log for env in envs]
    assert 300 <= model.num_timesteps == sum(len(env.log) for env in envs) < 303
    assert model.num_updates == 3 * (300 // 12 - 20 // 12)  # 3 updates per 12 steps, after learning_starts=20


@pytest.mark.slow
def test_externally_reset_episodes_are_truncated_not_joined():
    env = CounterEnv(7)
    model = DQN("MlpPolicy", env, **ONE_STEP_SETTINGS).learn(30)
    model.learn(10, reset_num_timesteps=False)
    assert env.episode == 6
    training_log, env.log = env.log, []
    evaluate_policy(model, model.get_env(), 1)
    env.log = training_log
    model.learn(10, reset_num_timesteps=False).learn(30)
    assert get_stored_transitions(model) == [env.log]


def test_evaluating_on_training_envs_does_not_join_episodes():
    envs = make_counter_envs()
    model = DQN("MlpPolicy", iter(envs).__next__, n_envs=3, **ONE_STEP_SETTINGS).learn(30)
    evaluate_policy(model, VectorWrapper(model.get_env()), 3)
    for env in envs:
        del env.log[10:]
    model.learn(30, reset_num_timesteps=False)
    assert get_stored_transitions(model) == [env.log for env in envs]


class OffsetSpacesEnv(gym.Env):
    observation_space, action_space = Discrete(3, start=10), Discrete(3, start=-5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(10, 13))
        return self.state, {}

    def step(self, action):
        assert action in self.action_space
        return self.state, float(action == self.state - 15), True, False, {}


@pytest.mark.unoptimized
@pytest.mark.slow
def test_discrete_spaces_support_any_start():
    model = DQN("MlpPolicy", OffsetSpacesEnv(), **TINY_SETTINGS, learning_rate=1e-2).learn(3000)
    assert model.predict([10, 11, 12])[0].tolist() == [-5, -4, -3]
    assert evaluate_policy(model, OffsetSpacesEnv()) == (1, 0)
    with pytest.raises(EnvError, match="from 10 to 12"):
        model.predict(0)
    model.set_env(
        gym.wrappers.TransformObservation(OffsetSpacesEnv(), lambda obs: obs + 3, OffsetSpacesEnv.observation_space)
    )
    with pytest.raises(EnvError, match="from 10 to 12"):
        model.learn(100)


def test_reused_arrays_and_array_rewards_are_stored_correctly():
    env = ArrayReusingEnv()
    assert get_stored_transitions(DQN("MlpPolicy", env, **ONE_STEP_SETTINGS).learn(50)) == [env.log]


class StepHookEnv(CounterEnv):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def step(self, action):
        result = super().step(action)
        return self.hook(len(self.log), result) or result


@pytest.mark.unoptimized
@pytest.mark.slow
def test_env_runs_on_the_calling_thread_when_xla_uses_its_pool():
    threads = set()
    env = StepHookEnv(lambda *_: threads.add(threading.get_ident()))
    model = DQN("MlpPolicy", env, **ONE_STEP_SETTINGS | {"net_arch": [512, 512], "batch_size": 256}).learn(200)
    assert threads == {threading.get_ident()}
    assert get_stored_transitions(model) == [env.log]


def test_env_can_call_jax_and_the_training_model():
    records = []
    env = StepHookEnv(
        lambda *_: records.append((float(jnp.sum(model.q_values(ProbeEnv.points[0]))), model.num_updates))
    )
    model = DQN("MlpPolicy", env, **ONE_STEP_SETTINGS)
    model.learn(2100)
    assert len(records) == 2100 and records[0][0] != records[-1][0] and records[-1][1] >= (2000 - 20) / 4


def test_env_exception_propagates_unchanged_and_training_can_continue():
    failure = KeyError("simulator")

    def raise_at_step_41(step, _):
        if step == 41:
            raise failure

    env = StepHookEnv(raise_at_step_41)
    model = DQN("MlpPolicy", env, **ONE_STEP_SETTINGS)
    with pytest.raises(KeyError) as caught:
        model.learn(100)
    assert caught.value is failure
    assert model.num_timesteps == 40
    model.learn(20, reset_num_timesteps=False)
    assert get_stored_transitions(model) == [env.log[:40] + env.log[41:]]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda result: (np.array([np.nan, 0]), *result[1:]),
            "Env 0 returned a NaN or infinite observation .* step 41",
        ),
        (lambda result: (result[0], np.inf, *result[2:]), "Env 0 returned a NaN or infinite reward .* step 41"),
        (lambda result: (1.0, *result[1:]), r"observation of shape \(\)"),
        (lambda result: (result[0], None, *result[2:]), "reward None"),
        (lambda result: result[:4], "returned 4 values"),
        (lambda result: 3, "returned 3 at step 40"),
        (lambda result: (*result[:4], [1]), "info of type list"),
        (lambda result: (*result[:2], np.nan, *result[3:]), "Env 0 returned terminated=nan at step 41"),
        (lambda result: (*result[:3], "False", result[4]), "truncated='False'"),
        (lambda result: (*result[:2], np.array([False, False]), *result[3:]), r"terminated=array\(\[False, False"),
    ],
)
def test_invalid_step_results_raise_before_they_are_stored(corrupt, message):
    env = StepHookEnv(lambda step, result: corrupt(result) if step == 41 else None)
    model = DQN("MlpPolicy", env, **ONE_STEP_SETTINGS)
    with pytest.raises(EnvError, match=message):
        model.learn(100)
    assert get_stored_transitions(model) == [env.log[:40]]
    assert np.isfinite(get_weights(model)).all()


@pytest.mark.unoptimized
@pytest.mark.slow
def test_observations_of_any_rank_and_dtype_are_learned():
    space = Box(0, 255, (2, 3), np.uint8)
    env = gym.wrappers.TransformObservation(CounterEnv(), lambda obs: np.full((2, 3), obs[1], np.uint8), space)
    model = DQN("MlpPolicy", env, **TINY_SETTINGS, gamma=0, learning_rate=(2e-2, 0)).learn(4000)
    assert_allclose(model.q_values([np.full((2, 3), time) for time in range(3)]).max(axis=1), [1, 2, 3], atol=0.1)
    with pytest.raises(EnvError, match="from 0 to 255"):
        model.predict(np.full((2, 3), 300))


def test_unsupported_env_errors_name_the_cause():
    with pytest.raises(EnvError, match="Did you mean: `CartPole`"):
        DQN("MlpPolicy", "CartPol-v1")
    with pytest.raises(EnvError, match="needs discrete actions"):
        DQN("MlpPolicy", "Pendulum-v1")
    with pytest.raises(EnvError, match="Observations must be Box"):
        DQN("MlpPolicy", gym.wrappers.TransformObservation(CounterEnv(), dict, Dict(a=gym.spaces.Text(2))))
    with pytest.raises(EnvError, match="Expected a Gymnasium"):
        DQN("MlpPolicy", 3)
    with pytest.raises(SettingError, match="n_envs is 4"):
        DQN("MlpPolicy", CounterEnv(), n_envs=4)
    shared_env = CounterEnv()
    with pytest.raises(EnvError, match="a new env at each call"):
        DQN("MlpPolicy", lambda: shared_env, n_envs=2)


def test_legacy_step_api_is_reported_under_gymnasium_wrappers():
    env = gym.wrappers.TimeLimit(StepHookEnv(lambda _, result: result[:4]), 9)
    with pytest.raises(EnvError, match="Env 0 returned 4 values at step 0"):
        DQN("MlpPolicy", env, **ONE_STEP_SETTINGS).learn(100)


def test_subnormal_floats_are_preserved_in_env_step():
    products = []
    env = StepHookEnv(lambda step, _: products.append(np.float64(5e-324) * step > 0))
    DQN("MlpPolicy", env, **ONE_STEP_SETTINGS).learn(100)
    assert all(products) and products


class ObservationMaskEnv(gym.Env):
    """One action is legal in each state, and only the observation has the mask. The terminal state allows none."""

    observation_space, action_space = Dict(action_mask=MultiBinary(3)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation(), {}

    def get_observation(self):
        return {"action_mask": np.int8((np.arange(3) == self.time % 3) & (self.time < 7))}

    def step(self, action):
        assert action == self.time % 3
        self.time += 1
        return self.get_observation(), 1.0, self.time == 7, False, {}


@pytest.mark.parametrize("container", ["env", "worker", *AutoresetMode])
def test_action_mask_of_a_dict_observation_is_used(container):
    if isinstance(container, str):
        env = ObservationMaskEnv() if container == "env" else SubprocVecEnv([ObservationMaskEnv])
    else:
        env = VectorWrapper(SyncVectorEnv([ObservationMaskEnv] * 2, autoreset_mode=container))
    try:
        assert evaluate_policy(QLearning(env, seed=0).learn(200), env, 2) == (7, 0)
    finally:
        env.close()


def test_action_mask_entry_of_another_size_warns():
    env = gym.wrappers.TransformObservation(
        CounterEnv(), lambda _: {"action_mask": [1] * 3}, ObservationMaskEnv.observation_space
    )
    with pytest.warns(UserWarning, match="is not used as a mask"):
        QLearning(env).learn(1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_may_be_a_list(mode):
    envs = make_counter_envs()
    vector_env = SyncVectorEnv([iter(envs).__next__] * 3, autoreset_mode=mode)
    model = DQN("MlpPolicy", gym.wrappers.vector.DictInfoToList(vector_env), **ONE_STEP_SETTINGS).learn(60)
    assert get_stored_transitions(model) == [env.log for env in envs]
