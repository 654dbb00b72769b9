"""The Q-learning agents learn the true values of the probe envs."""

import functools
import itertools

import gymnasium as gym
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import DelayedChoiceEnv, ProbeEnv, RiskyBanditEnv, TruncatedEnv, TwoStepEnv, build_train_step

from bellmax import C51, DQN, IQN, PQN, QRDQN, evaluate_policy
from bellmax.actors.epsilon_greedy import EpsilonGreedyActor
from bellmax.algorithms.q_learning.settings import DQNSettings
from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.buffers.samplers import LatestSampler, PrioritizedSampler, UniformSampler
from bellmax.learners.q_learning import QLearner
from bellmax.loops.counters import ScheduleParams, StepCounters, StepRange
from bellmax.loops.train_step import TrainState
from bellmax.timestep import TimeStep

GAMMA = 0.8
EXTENSIONS = {
    "double": (False, True),
    "dueling": (False, True),
    "prioritized": (False, True),
    "noisy": (False, True),
    "layer_norm": (False, True),
    "n_steps": (1, 3),
    "distribution": (None, "categorical"),
    "target_network": (False, True),
    "replay": (False, True),
}
COMBINATIONS = [row for row in itertools.product((0, 1), repeat=len(EXTENSIONS)) if row[8] or not row[2]]
PAIRWISE_ROWS = ["000000000", "111111111", "100010111", "010101100", "101001001", "011100011", "100111010", "011010101"]
SAMPLER_METHODS = ["init_state", "on_step_added", "sample_indices", "get_batch", "update_priorities"]
PROBE_SETTINGS = {"gamma": GAMMA, "net_arch": [32], "batch_size": 32, "buffer_size": 10_000, "seed": 0}
RANDOM_POLICY = {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0}
VARIANT_SETTINGS = PROBE_SETTINGS | RANDOM_POLICY | {"learning_rate": (1e-2, 0), "n_steps": 1, "n_envs": 2}


def decode_extensions(row):
    return {name: values[int(bit)] for (name, values), bit in zip(EXTENSIONS.items(), row, strict=True)}


def iter_munchausen_settings():
    for row, distribution in itertools.product(PAIRWISE_ROWS, (None, "categorical", "quantile", "implicit")):
        yield decode_extensions(row) | {"distribution": distribution, "munchausen": True}


def test_pairwise_rows_cover_every_pair_of_extension_values():
    def list_pairs(rows):
        return {pair for row in rows for pair in itertools.combinations(enumerate(map(int, row)), 2)}

    assert list_pairs(PAIRWISE_ROWS) == list_pairs(COMBINATIONS)


@functools.cache
def get_state_shapes(learner):
    return jax.eval_shape(learner.init_state, jax.random.key(0))


@pytest.mark.parametrize("shard", range(8))
@pytest.mark.slow
def test_every_extension_combination_traces_and_preserves_state_shapes(shard, monkeypatch):
    # Many combinations have equal components, and jit traces each of those only once.
    for component, methods in (
        (QLearner, ["update_state", "update_target", "expand_return_range"]),
        (EpsilonGreedyActor, ["select_action"]),
        (ReplayBuffer, ["init_state", "get_observations"]),
        *((sampler, SAMPLER_METHODS) for sampler in (LatestSampler, PrioritizedSampler, UniformSampler)),
    ):
        for method in methods:
            monkeypatch.setattr(component, method, jax.jit(getattr(component, method), static_argnums=0))
    seed, step_range = np.zeros(2, np.uint32), StepRange.from_bounds(0, 9)
    schedule = ScheduleParams(step_range, step_range, *np.zeros(2, np.int32), seed, seed)
    timestep = TimeStep(np.zeros((2, 1, 2), np.float32), np.zeros((2, 1), np.float32), np.zeros((2, 1), np.int32))
    spaces = ProbeEnv.observation_space, ProbeEnv.action_space
    rows = [decode_extensions(row) for row in COMBINATIONS if 4 * row[0] + 2 * row[1] + row[3] == shard]
    for row in [*rows, *list(iter_munchausen_settings())[shard::8]]:
        _, step = build_train_step(DQN.builder, DQNSettings(net_arch=(4,), buffer_size=12, **row), "MlpPolicy", *spaces)
        collector = jax.eval_shape(step.init_collector)
        state = TrainState(get_state_shapes(step.learner), collector, StepCounters.from_counts({}), schedule)
        states = state, jax.eval_shape(step.process_timestep, state, timestep)
        before, after = jax.tree.map(lambda x: (x.shape, x.dtype.name), states)
        assert before == after, row


@pytest.mark.parametrize("row", PAIRWISE_ROWS)
@pytest.mark.slow
def test_extension_combinations_learn_true_values(row):
    extensions = decode_extensions(row)
    # An n-step return follows the behavior policy, so only n_steps=1 learns the optimal values of DelayedChoiceEnv.
    for probe in (TwoStepEnv, TruncatedEnv, *([DelayedChoiceEnv] if extensions["n_steps"] == 1 else [])):
        model = DQN(
            "MlpPolicy", probe(), **PROBE_SETTINGS, **RANDOM_POLICY, **extensions, learning_rate=(1e-2, 0), train_freq=1
        )
        assert_allclose(
            model.learn(4000).q_values(ProbeEnv.points[:2]), probe.get_true_values(GAMMA), atol=0.1, err_msg=str(probe)
        )


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        (PQN, {}),
        (QRDQN, {}),
        (IQN, {"noisy": True, "prioritized": True, "separate_streams": True, "net_arch": [32, 32]}),
        (DQN, {"munchausen": True, "double": False}),
        (C51, {"munchausen": True}),
    ],
)
@pytest.mark.slow
def test_agent_variants_learn_true_values(agent, settings):
    for probe in (TwoStepEnv, TruncatedEnv, DelayedChoiceEnv):
        # A lambda-return follows the behavior policy, whose value in DelayedChoiceEnv is 1 instead of 3.
        expected = np.array(probe.get_true_values(GAMMA), float)
        if agent is PQN and probe is DelayedChoiceEnv:
            expected[0] = GAMMA * (0.35 * 3 + 0.65 * 1)
        model = agent("MlpPolicy", probe, **VARIANT_SETTINGS | settings).learn(12_000)
        assert_allclose(model.q_values(ProbeEnv.points[:2]), expected, atol=0.1, err_msg=str(probe))


@pytest.mark.unoptimized
@pytest.mark.slow
def test_munchausen_increases_the_learned_action_gap():
    unnormalized = {"normalize_rewards": False, "n_steps": 1, "learning_rate": (1e-2, 0)}
    model = DQN(
        "MlpPolicy", DelayedChoiceEnv(), munchausen=True, **PROBE_SETTINGS, **RANDOM_POLICY, **unnormalized
    ).learn(8000)
    learner, state = model.trainer.train_step.learner, model.trainer.get_snapshot().learner
    assert_allclose(learner._compute_outputs(state.policy, ProbeEnv.points[1:2]).ravel(), [-1 - 0.9, 3], atol=0.05)


@pytest.mark.parametrize("agent", [QRDQN, IQN])
@pytest.mark.slow
def test_quantiles_distinguish_deterministic_from_bimodal_returns(agent):
    model = agent("MlpPolicy", RiskyBanditEnv, **VARIANT_SETTINGS).learn(12_000)
    levels, (deterministic, bimodal) = model.return_quantiles(ProbeEnv.points[0])
    assert_allclose(deterministic, 5, atol=0.3)
    is_far_from_median = abs(levels - 0.5) > 0.15
    assert_allclose(bimodal[is_far_from_median], 10 * (levels[is_far_from_median] > 0.5), atol=1)
    assert_allclose(model.q_values(ProbeEnv.points[0]), [5, 5], atol=0.4)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_hard_target_updates_with_huber_loss_and_no_normalization_learn_true_values():
    unnormalized = {"normalize_rewards": False, "normalize_observations": False, "loss": "huber", "n_steps": 1}
    model = DQN(
        "MlpPolicy",
        DelayedChoiceEnv,
        n_envs=4,
        target_update_interval=100,
        **PROBE_SETTINGS,
        **RANDOM_POLICY,
        **unnormalized,
    ).learn(8000)
    assert_allclose(model.q_values(ProbeEnv.points[:2]), DelayedChoiceEnv.get_true_values(GAMMA), atol=0.05)


@pytest.mark.slow
def test_c51_distinguishes_deterministic_from_bimodal_returns():
    model = C51("MlpPolicy", RiskyBanditEnv(), **PROBE_SETTINGS, **RANDOM_POLICY).learn(8000)
    atoms, (deterministic, bimodal) = model.return_distribution(ProbeEnv.points[0])
    assert_allclose(model.q_values(ProbeEnv.points[0]), [5, 5], atol=0.3)
    assert deterministic[abs(atoms - 5) < 0.5].sum() > 0.95
    assert_allclose([bimodal[abs(atoms - value) < 0.5].sum() for value in (0, 10)], [0.5, 0.5], atol=0.05)


def rescale_env(env, reward_scale=1.0, obs_scale=1.0, offset=0.0):
    env = gym.wrappers.TransformReward(env, lambda reward: reward * reward_scale)
    return gym.wrappers.TransformObservation(env, lambda obs: obs * obs_scale + offset, env.observation_space)


@pytest.mark.parametrize("agent", [DQN, C51])
@pytest.mark.slow
def test_values_are_invariant_to_reward_and_observation_scale(agent):
    for reward_scale, obs_scale, offset in [
        (1e5, 1e-6, 0),
        (-1e-5, 1e6, 0),
        (300, 1, 1e4),
        (1, 1e25, 0),
        (1, 1e-25, 0),
    ]:
        env = rescale_env(TruncatedEnv(), reward_scale, obs_scale, offset)
        model = agent("MlpPolicy", env, **PROBE_SETTINGS, **RANDOM_POLICY).learn(12_000)
        values = model.q_values(ProbeEnv.points[:2] * obs_scale + offset)
        assert_allclose(values / reward_scale, TruncatedEnv.get_true_values(GAMMA), atol=0.1)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_explicit_support_bounds_are_used_even_if_zero():
    env = rescale_env(RiskyBanditEnv(), reward_scale=-1.0)
    model = C51("MlpPolicy", env, v_min=0, v_max=4, n_atoms=5, **PROBE_SETTINGS).learn(3000)
    assert model.return_distribution(ProbeEnv.points[0])[0].tolist() == [0, 1, 2, 3, 4]
    assert_allclose(model.q_values(ProbeEnv.points[0]), 0, atol=0.1)


@pytest.mark.parametrize(("bound", "atom_index"), [("v_min", 0), ("v_max", -1)])
@pytest.mark.parametrize("value", [-3.0, 0.0, 3.0])
def test_single_support_bound_yields_increasing_atoms(bound, atom_index, value):
    atoms, _ = C51("MlpPolicy", RiskyBanditEnv(), **{bound: value}, **PROBE_SETTINGS).return_distribution(
        ProbeEnv.points[0]
    )
    assert atoms[atom_index] == pytest.approx(value, abs=1e-6)
    assert (np.diff(atoms) > 0).all()


def test_default_settings_learn_cartpole():
    model = DQN("MlpPolicy", "CartPole-v1", seed=0).learn(30_000)
    assert evaluate_policy(model, "CartPole-v1", seed=0)[0] > 300


def test_budget_below_default_learning_starts_still_updates_and_anneals():
    model = DQN("MlpPolicy", "CartPole-v1", seed=0).learn(200)
    assert model.num_updates == 45
    assert model.exploration_rate == pytest.approx(model.exploration_final_eps)
