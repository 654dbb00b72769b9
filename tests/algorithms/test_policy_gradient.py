"""The policy-gradient agents on envs whose values, gradients and best policies are known."""

import gymnasium as gym
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal
from probes import CounterEnv, DelayedChoiceEnv, ProbeEnv, TruncatedEnv, TwoStepEnv, get_weights
from scipy import stats

from bellmax import A2C, PPO, REINFORCE, TRPO, ActorCritic, MaskablePPO, evaluate_policy, load
from bellmax.errors import SettingError

pytestmark = pytest.mark.unoptimized

SMALL_SETTINGS = {"net_arch": [16], "gamma": 0.8, "learning_rate": (1e-2, 0), "n_envs": 2, "seed": 0}
PPO_SETTINGS = SMALL_SETTINGS | {"n_steps": 32, "batch_size": 32, "n_epochs": 4}
POINTS = ProbeEnv.points[:2]


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        (PPO, PPO_SETTINGS),
        (A2C, SMALL_SETTINGS),
        (ActorCritic, SMALL_SETTINGS),
        (TRPO, SMALL_SETTINGS | {"n_steps": 64}),
    ],
)
@pytest.mark.slow
def test_the_critic_learns_the_true_values_through_terminations_and_truncations(agent, settings):
    model = agent("MlpPolicy", TruncatedEnv, **settings).learn(6000)
    assert_allclose(model.predict_values(POINTS), [4, 5], atol=0.1)
    model = agent("MlpPolicy", DelayedChoiceEnv, **settings).learn(6000)
    assert model.action_probabilities(POINTS[1])[1] > 0.95
    assert_allclose(model.predict_values(POINTS), [2.4, 3], atol=0.2)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_envs_reset_steps_are_not_trained_on(mode):
    model = PPO("MlpPolicy", SyncVectorEnv([TruncatedEnv] * 2, autoreset_mode=mode), **PPO_SETTINGS).learn(6000)
    assert_allclose(model.predict_values(POINTS), [4, 5], atol=0.1)


def test_the_last_rollout_is_trained_on_when_reset_steps_make_the_envs_uneven():
    envs = SyncVectorEnv([lambda: CounterEnv(3), lambda: CounterEnv(8)], autoreset_mode=AutoresetMode.NEXT_STEP)
    assert PPO("MlpPolicy", envs, **PPO_SETTINGS).learn(20 * 64).num_updates == 20 * 8


class LoopEnv(ProbeEnv):
    """Action 0 earns 1 and repeats the state. Action 1 earns 2 and terminates, as does the third step."""

    def compute_transition(self, action):
        return 0, 1.0 + action, action == 1 or self.time == 3, False

    @staticmethod
    def compute_objective(p):
        """Return the expected return, if action 0 has the probability `p`."""
        return (2 - p) * (1 + p + p**2)


@pytest.mark.parametrize("use_baseline", [False, True])
@pytest.mark.slow
def test_the_sampled_gradient_of_reinforce_matches_the_exact_one(use_baseline):
    settings = {"optimizer_class": optax.sgd, "learning_rate": 1.0, "gamma": 1.0, "n_episodes": 10_000, "n_envs": 1}
    settings |= {"n_steps": 20_000, "normalize_rewards": False, "normalize_observations": False}
    model = REINFORCE("LinearPolicy", LoopEnv, use_baseline=use_baseline, seed=0, **settings).learn(19_000)
    assert model.num_updates == 1
    # The observation is 0, so only the two biases move, each by dJ/dp p (1 - p), times the episodes per batch row.
    exact_gradient = (LoopEnv.compute_objective(0.501) - LoopEnv.compute_objective(0.499)) / 0.002 / 4
    probabilities = model.action_probabilities(POINTS[0])
    assert_allclose(np.log(probabilities[0] / probabilities[1]) / 2, exact_gradient * 10_000 / 20_000, rtol=0.08)


@pytest.mark.parametrize("target_kl", [0.003, 0.3])
@pytest.mark.slow
def test_a_trpo_step_improves_the_policy_within_its_kl_limit(target_kl):
    model = TRPO("MlpPolicy", TwoStepEnv, n_steps=64, target_kl=target_kl, cg_damping=0.001, **SMALL_SETTINGS)
    model.learn(128)  # its first update also sets the observation statistics
    old = model.action_probabilities(POINTS)
    new = model.learn(128, reset_num_timesteps=False).action_probabilities(POINTS)
    assert target_kl / 20 < stats.entropy(old, new, axis=1).mean() < target_kl
    assert new[0, 0] > old[0, 0]


@pytest.mark.slow
def test_a_last_minibatch_of_one_transition_gives_finite_weights():
    model = PPO("MlpPolicy", TwoStepEnv, **PPO_SETTINGS | {"batch_size": 63}).learn(100)
    assert np.isfinite(get_weights(model)).all()
    assert (model.num_timesteps, model.num_updates) == (128, 2 * 4 * 2)


@pytest.mark.slow
def test_target_kl_ends_the_epochs_early():
    model = PPO("MlpPolicy", TwoStepEnv, target_kl=1e-7, **PPO_SETTINGS).learn(64)
    assert model.num_updates == 1


def test_metrics_have_the_names_and_ranges_of_stable_baselines3():
    metrics = PPO("MlpPolicy", TruncatedEnv, **PPO_SETTINGS).learn(6000).metrics()
    assert 0 < metrics["approx_kl"] < 0.1 and 0 <= metrics["clip_fraction"] < 0.5
    assert -np.log(2) <= metrics["entropy_loss"] <= 0 and abs(metrics["actor_loss"]) < 0.1
    assert metrics["explained_variance"] > 0.9


class ScaledEnv(DelayedChoiceEnv):
    points = 50 * ProbeEnv.points + 1000

    def compute_transition(self, action):
        state, reward, *flags = super().compute_transition(action)
        return state, 1e4 * reward, *flags


def test_learning_does_not_depend_on_the_scale_of_observations_and_rewards():
    model = PPO("MlpPolicy", ScaledEnv, **PPO_SETTINGS).learn(6000)
    assert_allclose(model.predict_values(ScaledEnv.points[:2]), [2.4e4, 3e4], rtol=0.08)


class DriftingEnv(ProbeEnv):
    """One feature grows with each step, and the other is constant until step 1,500."""

    step_count = 0

    def compute_transition(self, action):
        self.step_count += 1
        self.points = np.float32([[self.step_count, self.step_count > 1500]])
        return 0, float(action), True, False


@pytest.mark.slow
def test_new_observation_moments_change_neither_the_policy_nor_the_values():
    model = PPO("MlpPolicy", DriftingEnv, **PPO_SETTINGS | {"n_envs": 1, "learning_rate": 1e-12}).learn(1024)
    observations = np.float32([[500, 0], [1000, 0]])
    probabilities, values = model.action_probabilities(observations), model.predict_values(observations)
    model.learn(1024, reset_num_timesteps=False)
    assert model.trainer.get_snapshot().learner.policy.moments.mean[0] > 1200
    assert_allclose(model.action_probabilities(observations), probabilities, atol=5e-5)
    assert_allclose(model.predict_values(observations), values, atol=0.02)


class TargetEnv(ProbeEnv):
    """One step, whose reward is the negative distance of the action from `target`."""

    def __init__(self, action_space, target):
        self.action_space, self.target = action_space, target

    def compute_transition(self, action):
        assert self.action_space.contains(action)
        return 0, -float(np.abs(np.subtract(action, self.target, dtype=float)).sum()), True, False


@pytest.mark.parametrize(
    ("space", "target", "overrides"),
    [
        (Discrete(4, start=-7), -5, {}),
        (MultiDiscrete([3, 2], start=[10, -1]), [12, -1], {}),
        (MultiDiscrete([7, 8, 9]), [6, 0, 4], {}),
        (MultiBinary(10), [0, 1] * 5, {}),
        (Box(np.float32([3, -2]), np.float32([10, 2])), [4, 2], {}),
        (Box(3, 10, (1,)), [9], {"use_sde": True, "squash_output": True, "net_arch": [], "sde_sample_freq": 1}),
    ],
)
@pytest.mark.slow
def test_the_best_action_is_found_in_each_action_space(space, target, overrides, tmp_path):
    env = type("Env", (TargetEnv,), {"points": ProbeEnv.points + 1})
    settings = PPO_SETTINGS | {"normalize_observations": False} | overrides
    model = PPO("MlpPolicy", lambda: env(space, target), **settings).learn(8000)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_allclose(loaded.predict(env.points[0], deterministic=True)[0], target, atol=0.2)
    assert all(map(space.contains, loaded.predict(env.points[[0] * 50], deterministic=False)[0]))


class CueEnv(gym.Env):
    """One step, with reward 1 if the action is twice the image's brightness bit plus the "offset" entry."""

    observation_space = Dict(image=Box(0, 255, (5, 5, 1), np.uint8), offset=Discrete(2))
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, offset = self.np_random.integers(2, size=2)
        self.obs = {"image": np.full((5, 5, 1), 255 * self.bit, np.uint8), "offset": offset}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == 2 * self.bit + self.obs["offset"]), True, False, {}


@pytest.mark.slow
def test_a_dict_with_an_image_is_learned():
    model = PPO("MultiInputPolicy", CueEnv, **PPO_SETTINGS | {"learning_rate": 1e-3}).learn(4000)
    assert evaluate_policy(model, CueEnv, 20, seed=0)[0] == 1


class ManyActionsEnv(ProbeEnv):
    """The reward is the action. Only the multiples of 100 are legal."""

    action_space = Discrete(992)

    def action_masks(self):
        return np.arange(992) % 100 == 0

    def compute_transition(self, action):
        assert action % 100 == 0
        return 0, float(action), True, False


@pytest.mark.parametrize("agent", [MaskablePPO, TRPO])
@pytest.mark.slow
def test_masks_with_many_actions_leave_a_distribution_over_the_legal_ones(agent):
    model = agent("MlpPolicy", ManyActionsEnv, **SMALL_SETTINGS | {"n_steps": 32}).learn(4000)
    mask = ManyActionsEnv().action_masks()
    probabilities = model.action_probabilities(POINTS[0], action_masks=mask)
    assert_allclose(probabilities[mask].sum(), 1, atol=1e-6)
    assert not probabilities[~mask].any() and probabilities.argmax() == 900
    assert model.predict(POINTS[0], deterministic=True)[0] == 900
    assert model.predict(POINTS[0], deterministic=True, action_masks=np.arange(992) == 100)[0] == 100
    assert model.metrics()["entropy_loss"] > -np.log(10)


@pytest.mark.slow
def test_learn_in_parts_equals_one_call():
    def make_agent():
        return PPO("MlpPolicy", TwoStepEnv, **PPO_SETTINGS | {"learning_rate": 1e-2})

    in_parts = make_agent().learn(128).learn(128, reset_num_timesteps=False)
    assert_array_equal(get_weights(in_parts), get_weights(make_agent().learn(256)))


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (PPO, {"use_sde": True}, "use_sde=True does not apply"),
        (PPO, {"squash_output": True}, "needs use_sde=True"),
        (PPO, {"buffer_size": 10}, "buffer_size"),
        (PPO, {"net_arch": {"pi": [8], "qf": [8]}}, "pi and vf"),
        (PPO, {"clip_range": -0.1}, "clip_range"),
        (A2C, {"n_epochs": 2}, "n_epochs"),
        (REINFORCE, {"n_actors": 2}, "does not support n_actors"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(agent, settings, message):
    with pytest.raises(SettingError, match=message):
        agent("MlpPolicy", TwoStepEnv, **settings)
