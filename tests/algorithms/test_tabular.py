"""The tabular agents, against the textbook updates and known optimal values."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_allclose, assert_array_equal
from probes import DelayedChoiceEnv, ProbeEnv, TruncatedEnv, TwoStepEnv, learn_until_sigterm

import bellmax
from bellmax import (
    DQN,
    DoubleQLearning,
    ExpectedSarsa,
    QLearning,
    Sarsa,
    evaluate_policy,
    load,
    policy_evaluation,
    resume,
)
from bellmax.equations import tabular, td
from bellmax.errors import BellmaxError, DivergenceError, EnvError

AGENTS = QLearning, DoubleQLearning, Sarsa, ExpectedSarsa
CONSTANT_SETTINGS = {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3, "learning_rate": 0.5, "seed": 0}


def get_q_table(model):
    return model.q_values(np.arange(model.observation_space.n))


class StepRecorder(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **options):
        self.state, info = super().reset(**options)
        return self.state, info

    def step(self, action):
        result = super().step(action)
        self.log.append((self.state, action, *result))
        self.state = result[0]
        return result


@pytest.mark.parametrize("agent", [QLearning, Sarsa, ExpectedSarsa])
def test_updates_match_the_textbook_equations(agent):
    env = StepRecorder(gym.make("Taxi-v4", max_episode_steps=10**6))
    model = agent(env, gamma=0.9, **CONSTANT_SETTINGS).learn(3000)
    learned, q = model.q_values(np.arange(500), action_masks=np.ones(6)), np.zeros((500, 6))
    for (s, a, s_t, r, terminated, _, info), (_, a_t, *_) in zip(env.log, env.log[1:], strict=False):
        legal = q[s_t, info["action_mask"] == 1]
        value = {QLearning: legal.max(), Sarsa: q[s_t, a_t], ExpectedSarsa: 0.7 * legal.max() + 0.3 * legal.mean()}
        q[s, a] += 0.5 * (r + 0.9 * value[agent] * (not terminated) - q[s, a])
        assert terminated or info["action_mask"][a_t]
    q[env.log[-1][:2]] = learned[env.log[-1][:2]]
    assert_allclose(learned, q, atol=1e-12)


def test_double_value_matches_the_neural_equation():
    assert tabular.double_value([1, 3, 2], [7, 5, 9]) == td.greedy_value(
        jnp.array([[7], [5], [9]]), jnp.array([1, 3, 2])
    )


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking-v1", "Taxi-v4"])
@pytest.mark.slow
def test_transition_table_fast_path_matches_env_step(agent, name):
    fast, direct = agent(name, seed=1).learn(1500), agent(gym.Wrapper(gym.make(name)), seed=1).learn(1500)
    with_callback = agent(name, seed=1).learn(1500, lambda *_: True)
    for other in (direct, with_callback):
        assert_array_equal(get_q_table(other), get_q_table(fast))
        assert other.metrics() == fast.metrics()


def make_discrete_env(probe):
    return gym.wrappers.TransformObservation(probe(), lambda point: int(point @ [1, 2]) + 5, Discrete(3, start=5))


@pytest.mark.parametrize("agent", [QLearning, DoubleQLearning])
@pytest.mark.parametrize("probe", [TwoStepEnv, TruncatedEnv, DelayedChoiceEnv])
def test_table_and_linear_function_learn_true_values(agent, probe):
    model = agent(make_discrete_env(probe), gamma=0.8, **CONSTANT_SETTINGS).learn(4000)
    assert_allclose(model.q_values([5, 6]), probe.get_true_values(0.8), atol=1e-3)
    linear = agent(probe(), policy="LinearPolicy", gamma=0.8, **CONSTANT_SETTINGS).learn(4000)
    assert_allclose(linear.q_values(ProbeEnv.points[:2]), probe.get_true_values(0.8), atol=0.01)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_envs_learn_true_values(mode):
    vector_env = VectorWrapper(SyncVectorEnv([lambda: make_discrete_env(TruncatedEnv)] * 3, autoreset_mode=mode))
    model = QLearning(vector_env, gamma=0.8, **CONSTANT_SETTINGS).learn(2000)
    assert_allclose(model.q_values([5, 6]), TruncatedEnv.get_true_values(0.8), atol=1e-3)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_dqn_with_linear_policy_learns_a_linear_function():
    model = DQN("LinearPolicy", DelayedChoiceEnv(), gamma=0.8, n_steps=1, learning_rate=(0.05, 0), seed=0).learn(6000)
    assert_allclose(model.q_values(ProbeEnv.points[:2]), DelayedChoiceEnv.get_true_values(0.8), atol=0.1)
    collinear_values = model.q_values([[0.2, 0], [0.4, 0], [0.6, 0]])
    assert_allclose(collinear_values[1], collinear_values.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize(("name", "optimal_value"), [("CliffWalking-v1", -13), ("Taxi-v4", 7.93)])
def test_presets_reach_the_optimal_policy(name, optimal_value):
    _, steps, settings = bellmax.preset(name)
    model = QLearning(name, seed=0, **settings).learn(steps)
    starts = gym.make(name).unwrapped.initial_state_distrib
    assert policy_evaluation(name, model, 1)[starts > 0].mean() == pytest.approx(optimal_value)


def test_tuples_and_integer_boxes_are_valid_states():
    model = QLearning("Blackjack-v1", gamma=1, learning_rate=(0.1, 0), seed=0).learn(10_000)
    assert [model.predict(hand)[0] for hand in [(20, 10, 0), (11, 10, 0)]] == [0, 1]
    grid = gym.wrappers.TransformObservation(
        DelayedChoiceEnv(), lambda point: point.astype(int) - 1, Box(-1, 0, (2,), int)
    )
    assert_allclose(QLearning(grid, **CONSTANT_SETTINGS).learn(1000).q_values([0, -1]), [-1, 3], atol=1e-3)


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [(Sarsa, "Taxi-v4", {}), (DoubleQLearning, "CartPole-v1", {"policy": "LinearPolicy", "n_envs": 2})],
)
def test_resumed_run_equals_an_uninterrupted_run_and_loads(agent, env, settings, tmp_path):
    uninterrupted = agent(env, seed=0, **settings).learn(1000)
    learn_until_sigterm(agent(env, seed=0, **settings), 1000, tmp_path, at=500)
    obs = np.arange(500) if env == "Taxi-v4" else np.eye(4)
    assert bellmax.resume(tmp_path).metrics() == uninterrupted.metrics()
    assert_array_equal(load(tmp_path).q_values(obs), uninterrupted.q_values(obs))
    assert evaluate_policy(load(tmp_path), env, 2, seed=0) == evaluate_policy(uninterrupted, env, 2, seed=0)


@pytest.mark.parametrize(
    ("result", "message"),
    [((99, 0.0), "99 as observation"), ((0, np.nan), "NaN or infinite reward"), ((0,), "4 values")],
)
def test_invalid_step_result_raises_on_the_fast_path(result, message):
    class InvalidStepWrapper(StepRecorder):
        def step(self, action):
            return (*result, False, False, {}) if len(self.log) == 500 else super().step(action)

    model = QLearning(InvalidStepWrapper(gym.make("CliffWalking-v1")), seed=0)
    with pytest.raises(EnvError, match=f"Env 0 returned .*{message}.* step 50"):
        model.learn(1000)
    assert model.num_timesteps == model.num_updates == 500 and np.isfinite(get_q_table(model)).all()


def test_invalid_arguments_are_rejected():
    for make_model, message in [
        (lambda: QLearning("CartPole-v1"), "integer observations.*LinearPolicy"),
        (lambda: QLearning("Pendulum-v1"), "DDPG"),
        (lambda: QLearning("Taxi-v4", batch_size=3), "not of the tabular agents"),
    ]:
        with pytest.raises(BellmaxError, match=message):
            make_model()


def test_linear_divergence_stops_with_finite_weights():
    class DivergentEnv(ProbeEnv):
        points = np.array([[10, 0], [1000, 0]], np.float32)

        def compute_transition(self, action):
            return 1, 1.0, False, True

    model = QLearning(DivergentEnv(), policy="LinearPolicy", **CONSTANT_SETTINGS)
    with pytest.raises(DivergenceError, match="TD error"):
        model.learn(1000)
    assert np.isfinite(model.q_values([1, 0])).all()


def test_modified_transition_table_is_detected():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    model = QLearning(env, seed=0).learn(100)
    env.unwrapped.P[0][2] = [(1.0, 15, 100.0, True)]
    assert model.learn(2000).q_values(0)[2] == pytest.approx(100)


def test_stored_masks_are_dropped_if_masks_are_disabled(tmp_path):
    QLearning("Taxi-v4", seed=0).learn(500).save(tmp_path / "model")
    assert np.isinf(get_q_table(load(tmp_path / "model"))).any()
    assert np.isfinite(get_q_table(load(tmp_path / "model", use_action_masks=False))).all()


def test_the_default_final_epsilon_never_exceeds_the_initial_one():
    assert QLearning("FrozenLake-v1", exploration_initial_eps=0).learn(10).exploration_rate == 0


def test_a_resumed_run_keeps_its_recent_successes(tmp_path):
    class SuccessInfo(gym.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, info | {"is_success": True}

    env = SuccessInfo(gym.make("FrozenLake-v1"))
    successes = list(QLearning(env).learn(200, checkpoint_dir=tmp_path).trainer.env_adapter.successes)
    assert successes and list(resume(tmp_path, env).trainer.env_adapter.successes) == successes
