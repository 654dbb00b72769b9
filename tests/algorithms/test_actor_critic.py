"""DDPG, TD3 and SAC on probe envs whose optimal actions and true values are known."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, ProbeEnv, get_weights
from scipy import stats

from bellmax import (
    DDPG,
    DQN,
    SAC,
    TD3,
    TQC,
    CrossQ,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    evaluate_policy,
    load,
)
from bellmax.compilation.programs import compile_unoptimized
from bellmax.envs.actions import make_box_codec
from bellmax.errors import DivergenceError, EnvError, ModelFileError, SettingError

GAMMA = 0.8
PROBE_SETTINGS = {
    "gamma": GAMMA,
    "net_arch": [32, 32],
    "batch_size": 32,
    "learning_rate": (1e-2, 0),
    "tau": 0.05,
    "seed": 0,
}
LOW, HIGH = np.float32([[-1], [100]]), np.float32([[5], [101]])
WIDTH = HIGH - LOW


class TargetActionEnv(ProbeEnv):
    """The reward is 2 - 4 * sum(((action - optimal_actions[state]) / WIDTH) ** 2).

    State 0 leads to state 1, whose step is terminal. If `is_continuing`, state 1 repeats until truncation.
    """

    action_space = Box(LOW, HIGH)
    optimal_actions = LOW + WIDTH * np.float32([[[0.8], [0.3]], [[0.25], [0.6]]])

    def __init__(self, is_continuing=False):
        self.is_continuing, self.actions = is_continuing, []

    def compute_transition(self, action):
        self.actions.append(action)
        reward = 2 - 4 * np.sum(((action - self.optimal_actions[self.state]) / WIDTH) ** 2)
        return 1, reward, self.state == 1 and not self.is_continuing, self.time == 3


@pytest.mark.parametrize(
    ("agent", "settings"),
    [(DDPG, {}), (TD3, {"target_policy_noise": 0.02}), (SAC, {"ent_coef": 0.005, "action_noise_sigma": 0.2})],
)
@pytest.mark.slow
def test_actor_learns_optimal_action_in_asymmetric_bounds_and_critic_learns_its_value(agent, settings):
    for is_continuing, values in [(False, [2 + 2 * GAMMA, 2]), (True, [2 / (1 - GAMMA)] * 2)]:
        env = TargetActionEnv(is_continuing)
        model = agent("MlpPolicy", env, n_steps=1, **PROBE_SETTINGS, **settings).learn(5000)
        assert ((env.actions >= LOW) & (env.actions <= HIGH)).all()
        states = ProbeEnv.points[:2]
        assert_allclose((model.predict(states)[0] - TargetActionEnv.optimal_actions) / WIDTH, 0, atol=0.05)
        assert_allclose(model.q_values(states), values, atol=0.15)
        assert_allclose(
            model.q_values(states, TargetActionEnv.optimal_actions + 0.15 * WIDTH), np.subtract(values, 0.18), atol=0.15
        )
        assert (
            model.q_values(states, TargetActionEnv.optimal_actions + 0.15 * WIDTH)
            < model.q_values(states, TargetActionEnv.optimal_actions) - 0.1
        ).all()


@pytest.mark.unoptimized
@pytest.mark.slow
def test_td3_learns_from_images_with_n_step_returns_and_priorities():
    def render_image(obs):
        image = np.zeros((5, 5, 1), np.uint8)
        image[int(obs[0]) * 3, 2] = 255
        return image

    env = gym.wrappers.TransformObservation(TargetActionEnv(), render_image, Box(0, 255, (5, 5, 1), np.uint8))
    settings = PROBE_SETTINGS | {"learning_rate": (3e-3, 0), "features_dim": 16, "buffer_size": 5000}
    model = TD3("CnnPolicy", env, n_steps=2, prioritized=True, **settings).learn(4000)
    states = np.stack([render_image(point) for point in ProbeEnv.points[:2]])
    assert_allclose((model.predict(states)[0] - TargetActionEnv.optimal_actions) / WIDTH, 0, atol=0.08)
    # The second step of the window is taken with noise of 0.1 widths in two dimensions, which costs 0.08.
    assert_allclose(model.q_values(states), [2 + GAMMA * 1.92, 2], atol=0.1)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_sac_temperature_reaches_target_entropy_and_values_include_entropy():
    model = SAC("MlpPolicy", TargetActionEnv(), n_steps=1, target_entropy=-1, **PROBE_SETTINGS).learn(4000)
    action_stds = [
        (2 * model.predict([point] * 2000, deterministic=False)[0] / WIDTH).std(axis=0) for point in ProbeEnv.points[:2]
    ]
    entropies = stats.norm(scale=action_stds).entropy().sum(axis=(1, 2))
    assert entropies.mean() == pytest.approx(-1, abs=0.2)
    # The reward is -x^2 in each unit dimension, so the optimal policy has a variance of alpha / 2.
    temperature = model.metrics()["ent_coef"]
    assert temperature == pytest.approx(2 * np.mean(np.square(action_stds)), rel=0.3)
    assert model.q_values(ProbeEnv.points[0]) == pytest.approx(2 + GAMMA * (2 - 2 * temperature), abs=0.05)


def sample_action_noise(noise, n_envs=2):
    """Return the noise in the actions of an actor whose output is about 0, as (envs, episodes, steps, dimensions)."""
    envs = [TargetActionEnv(is_continuing=True) for _ in range(n_envs)]
    settings = TINY_SETTINGS | {
        "learning_starts": 0,
        "learning_rate": 1e-12,
        "layer_norm": False,
        "train_freq": 100,
        "gradient_steps": 1,
    }
    DDPG("MlpPolicy", iter(envs).__next__, n_envs=n_envs, action_noise=noise, **settings).learn(3000 * n_envs)
    return np.reshape([2 * (env.actions - LOW) / WIDTH - 1 for env in envs], (n_envs, -1, 3, 2))


@pytest.mark.unoptimized
def test_default_noise_is_independent_across_envs_steps_and_dimensions():
    samples = sample_action_noise(None).swapaxes(0, 1).reshape(1000, -1)
    assert_allclose(np.cov(samples.T) / 0.2**2, np.eye(12), atol=0.15)


@pytest.mark.unoptimized
def test_ornstein_uhlenbeck_noise_follows_its_equation_and_resets_each_episode():
    noise = OrnsteinUhlenbeckActionNoise(np.array([0.5, 0]), np.array([0, 0.1]), 2, 0.25, np.array([-0.3, 0]))
    samples = sample_action_noise(noise).reshape(-1, 3, 2)
    assert_allclose(samples[:, :, 0] - [0.1, 0.3, 0.4], 0, atol=0.01)
    assert_allclose(samples[:, :, 1].var(axis=0) / 0.05**2, [1, 1.25, 1.3125], rtol=0.1)


@pytest.fixture(scope="module")
def model():
    return TD3("MlpPolicy", TargetActionEnv, action_noise=NormalActionNoise(0, [0.1, 0.3]), **TINY_SETTINGS).learn(200)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_td3_updates_actor_and_targets_every_second_update(model):
    def get_kernels(learner):
        online, target = learner.policy.params, learner.target_params
        return [p["hidden_0"]["kernel"] for p in (online["critics"]["q1"], online["actor"], target["critics"]["q0"])]

    states = []
    retrained = TD3("MlpPolicy", TargetActionEnv, action_noise=model.action_noise, **TINY_SETTINGS)
    retrained.learn(200, lambda *_: states.append(get_kernels(retrained.trainer.get_snapshot().learner)))
    has_changed = [[(a != b).any() for a, b in zip(*states[step : step + 2], strict=True)] for step in range(39, 43)]
    assert has_changed == [[True, False, False], [True, True, True]] * 2
    assert_array_equal(get_weights(retrained), get_weights(model))


@pytest.mark.unoptimized
def test_td3_samples_smoothing_noise_per_target(model, monkeypatch):
    learner, state = model.trainer.train_step.learner, model.trainer.get_snapshot().learner
    monkeypatch.setattr(type(learner.networks), "apply_critics", lambda self, critics, features, action: action[:, :1])
    batch = compile_unoptimized(model.trainer.train_step.sampler.buffer.get_transitions)(
        jax.device_put(model.trainer.loop.state.collector.buffer), np.zeros(2000, np.int32), 1.0
    )
    target_policy = state.policy._replace(params=state.target_params)
    target = compile_unoptimized(learner.compute_target)(state.policy, target_policy, batch, jax.random.key(0))
    actions = np.array(target.value_t) / float(learner.value_head.get_value_scale(state.policy.returns))
    assert np.std(actions) == pytest.approx(0.2, abs=0.02)


@pytest.mark.unoptimized
def test_predict_and_q_values_accept_batches_and_the_model_reloads(model, tmp_path):
    action, actions = model.predict(ProbeEnv.points[0])[0], model.predict(ProbeEnv.points, deterministic=False)[0]
    assert action in TargetActionEnv.action_space and actions.shape == (3, 2, 1)
    assert_allclose(model.q_values(ProbeEnv.points[0], action), model.q_values(ProbeEnv.points)[0], rtol=1e-4)
    assert_allclose(model.q_values(ProbeEnv.points, action)[2], model.q_values(ProbeEnv.points[2], action), rtol=1e-4)
    with pytest.raises(EnvError, match=r"actions of shape \(3, 2, 1\)"):
        model.q_values(ProbeEnv.points, np.zeros((3, 2)))

    model.save(tmp_path / "td3")
    loaded = load(tmp_path / "td3", TargetActionEnv)
    assert (
        type(loaded) is TD3
        and loaded.settings == model.settings
        and loaded.action_space == TargetActionEnv.action_space
    )
    assert_array_equal(get_weights(loaded), get_weights(model))
    assert_allclose(
        evaluate_policy(loaded, TargetActionEnv),
        evaluate_policy(model, gym.vector.SyncVectorEnv([TargetActionEnv] * 2)),
        atol=1e-5,
    )
    assert loaded.learn(100, reset_num_timesteps=False).num_updates == model.num_updates + 100
    with pytest.raises(ModelFileError, match="TD3 model, not a DQN"):
        DQN.load(tmp_path / "td3")
    with pytest.raises(EnvError, match="was built for"):
        load(tmp_path / "td3", gym.wrappers.RescaleAction(TargetActionEnv(), 0, 1))


@pytest.mark.unoptimized
def test_nan_action_raises_before_env_step():
    env = gym.wrappers.TransformReward(TargetActionEnv(), lambda reward: 3e38)
    with pytest.raises(DivergenceError, match="action became nan"):
        TD3("MlpPolicy", env, action_noise=NormalActionNoise(0, [0.1, 0.3]), **TINY_SETTINGS).learn(1000)
    assert np.isfinite(env.unwrapped.actions).all()


@pytest.mark.parametrize(
    "space",
    [Box(LOW, HIGH), Box(0.1, 0.7, (), np.float64), Box(np.int32([0, -7]), np.int32([0, 9]), dtype=np.int32)],
)
def test_box_codec_maps_unit_range_to_action_bounds(space):
    codec = make_box_codec(space)
    bounds = codec.to_env(np.float32([[-1], [1]]) * np.ones(len(codec.low), np.float32))
    assert bounds.dtype == space.dtype and all(np.asarray(bound) in space for bound in bounds)
    assert_allclose(bounds, [space.low, space.high])
    assert_allclose(codec.to_env(codec.from_env(bounds, (2,))), bounds)


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (DQN, TargetActionEnv(), "Use DDPG, TD3 or SAC"),
        (SAC, "CartPole-v1", "Use DQN"),
        (TD3, gym.wrappers.TransformAction(TargetActionEnv(), abs, Box(0, np.inf)), "finite bounds.*TransformAction"),
    ],
)
def test_unsupported_action_space_error_suggests_a_fix(agent, env, message):
    with pytest.raises(EnvError, match=message):
        agent("MlpPolicy", env)


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (TD3, {"double": True}, "setting of the DQN family"),
        (TD3, {"ent_coef": 0.1}, "settings of SAC"),
        (TQC, {"n_quantiles": 2}, "below n_quantiles=2"),
        (CrossQ, {"tau": 0.1}, "no target network"),
        (SAC, {"ent_coef": "auto_x"}, "ent_coef must be"),
        (DDPG, {"action_noise": 0.1}, "must be a NormalActionNoise"),
        (DDPG, {"action_noise": NormalActionNoise(np.zeros(3), 1)}, "3 entries, but an action has 2"),
        (DDPG, {"action_noise": NormalActionNoise(0, -1)}, "sigma must be"),
        (DDPG, {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [8]}}}, "pi and qf"),
        (DDPG, {"net_arch": []}, "needs a hidden layer"),
    ],
)
def test_invalid_settings_are_rejected(agent, settings, message):
    with pytest.raises(SettingError, match=message):
        agent("MlpPolicy", TargetActionEnv(), **settings)


def test_target_update_interval_keeps_default_tau():
    assert [
        agent("MlpPolicy", TargetActionEnv, target_update_interval=2, **TINY_SETTINGS).tau for agent in (SAC, TD3)
    ] == [
        0.01,
        0.01,
    ]


@pytest.mark.unoptimized
@pytest.mark.slow
def test_sac_n_step_target_includes_entropy_of_every_step():
    class ZeroRewardEnv(ProbeEnv):
        action_space = Box(-1, 1, (1,), np.float32)

        def compute_transition(self, action):
            return min(self.time, 2), 0.0, self.time == 3, False

    model = SAC("MlpPolicy", ZeroRewardEnv, n_steps=3, ent_coef=1.0, **PROBE_SETTINGS).learn(3000)
    entropy = 0.683  # the maximum for a squashed Gaussian, slightly below ln 2
    assert_allclose(model.q_values(ProbeEnv.points), np.multiply([GAMMA + GAMMA**2, GAMMA, 0], entropy), atol=0.06)
