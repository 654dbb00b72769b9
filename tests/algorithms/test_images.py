"""CnnPolicy, on small envs whose optimal action depends on the image."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose
from probes import TINY_SETTINGS, TwoStepEnv, build_train_step

from bellmax import DQN, PQN, CnnPolicy, load, preset
from bellmax.algorithms.presets import load_presets
from bellmax.algorithms.q_learning.settings import DQNSettings
from bellmax.algorithms.registry import get_agent_class
from bellmax.common.monitor import Monitor
from bellmax.envs.frame_stack import get_stack_size
from bellmax.errors import EnvError, SettingError

ATARI_SPACE = Box(0, 255, (4, 84, 84), np.uint8)
SETTINGS = {
    "batch_size": 8,
    "learning_rate": (3e-3, 0),
    "normalize_rewards": False,
    "exploration_final_eps": 1,
    "seed": 0,
}


class LineImageEnv(gym.Env):
    """One step. The image has a line in its top or bottom half, and the reward is 1 if the action is that half."""

    action_space = Discrete(2)

    def __init__(self, shape, height_axis, dtype=np.uint8, high=255):
        self.observation_space, self.height_axis = Box(0, high, shape, dtype), height_axis

    def render_image(self, half):
        obs = self.observation_space.low.copy()
        rows = np.moveaxis(obs, self.height_axis, 0)
        rows[len(rows) // 4 + half * len(rows) // 2] = self.observation_space.high.max()
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half = int(self.np_random.integers(2))
        return self.render_image(self.half), {}

    def step(self, action):
        return self.render_image(self.half), float(action == self.half), True, False, {}


def build_encoding(space, **settings):
    return build_train_step(DQN.builder, DQNSettings(**settings), CnnPolicy, space, Discrete(2))[1].learner.encoding


def count_weights(agent, settings, n_actions=4):
    actions = Discrete(n_actions) if isinstance(settings, DQNSettings) else Box(-1, 1, (n_actions,))
    learner = build_train_step(agent.builder, settings, CnnPolicy, ATARI_SPACE, actions)[1].learner
    return sum(
        leaf.size for leaf in jax.tree.leaves(jax.eval_shape(learner.init_state, jax.random.key(0)).policy.params)
    )


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        (DQN, LineImageEnv((36, 40, 3), 0), {"features_dim": 32}),
        (DQN, LineImageEnv((10, 10, 4), 0, bool, 1), {"torso_dtype": "bfloat16"}),
        (PQN, LineImageEnv((2, 24, 30), 1), {"torso": "small", "train_freq": 8}),
    ],
    ids=["nature", "grid", "small"],
)
@pytest.mark.slow
def test_each_torso_learns_from_pixels_and_reloads(agent, env, settings, tmp_path):
    model = agent("auto", env, **SETTINGS, **settings)
    model.learn(480).save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").q_values([env.render_image(0), env.render_image(1)]), np.eye(2), atol=0.2)


@pytest.mark.parametrize(
    ("shape", "settings", "feature_shape"),
    [
        ((4, 84, 84), {}, (84, 84, 4)),
        ((210, 160, 3), {}, (210, 160, 3)),
        ((3, 64, 48), {}, (64, 48, 3)),
        ((8, 8, 12), {}, (8, 8, 12)),
        ((12, 8, 8), {}, (8, 8, 12)),
        ((50, 40), {}, (50, 40, 1)),
        ((4, 40, 50, 3), {}, (40, 50, 12)),
        ((4, 3, 40, 50), {}, (40, 50, 12)),
        ((5, 6, 20), {"channels_first": False}, (5, 6, 20)),
        ((4, 84, 84), {"torso": "small"}, (14, 14, 36)),
    ],
)
def test_image_layout_is_inferred_from_shape(shape, settings, feature_shape):
    assert build_encoding(Box(0, 255, shape, np.uint8), **settings).feature_shape == feature_shape


def test_channel_order_and_downsampling_match_numpy():
    first = np.random.default_rng(0).integers(256, size=(2, 3, 41, 44), dtype=np.uint8)
    last = first.transpose(0, 2, 3, 1)
    downsampled = np.floor(last[:, :40].reshape(2, 20, 2, 22, 2, 3).mean(axis=(2, 4)) + 0.5)
    for obs in (first, last):
        for downsample, expected in [(1, last), (2, downsampled)]:
            pixels = build_encoding(Box(0, 255, obs.shape[1:], np.uint8), downsample=downsample)
            assert_allclose(pixels.to_features(pixels.encode_for_storage(obs)), expected / 255, rtol=1e-6)


def test_incompatible_inputs_are_rejected():
    with pytest.raises(EnvError, match="Use MlpPolicy"):
        DQN(CnnPolicy, TwoStepEnv())
    with pytest.raises(SettingError, match=r"at least 36 pixels.*grid, impala"):
        DQN(CnnPolicy, LineImageEnv((10, 10, 4), 0), policy_kwargs={"torso": "nature"})
    with pytest.raises(SettingError, match="setting of CnnPolicy"):
        DQN("MlpPolicy", TwoStepEnv(), torso="small")
    with pytest.raises(EnvError, match="lives"):
        DQN("MlpPolicy", TwoStepEnv(), terminal_on_life_loss=True, **TINY_SETTINGS).learn(100)


@pytest.mark.unoptimized
def test_only_unmodified_frame_stacks_are_stored_per_frame():
    stack = gym.wrappers.FrameStackObservation(TwoStepEnv(), 3, padding_type="zero")
    assert get_stack_size(gym.wrappers.RecordEpisodeStatistics(stack)) == 3
    assert get_stack_size(gym.wrappers.NormalizeObservation(stack)) == 1
    model = DQN("MlpPolicy", stack, net_arch=[16], gamma=0.8, **SETTINGS).learn(4000)
    assert model.trainer.loop.state.collector.buffer.obs.shape[1:] == (2,)
    first, second = stack.reset()[0], stack.step(0)[0]
    assert_allclose(model.q_values([first, second]), TwoStepEnv.get_true_values(0.8), atol=0.1)


def test_paper_presets_have_the_published_parameter_counts():
    def resolve_preset(name):
        algo, _, settings = preset(name)
        agent = get_agent_class(algo)
        return agent, agent.defaults.replace_values(settings)

    convolutions, dense = 8224 + 32_832 + 36_928, 3137 * 512
    assert count_weights(*resolve_preset("nature-dqn")) == convolutions + dense + 513 * 4
    assert count_weights(*resolve_preset("double-dqn")) == convolutions + dense + 512 * 4 + 1
    assert count_weights(*resolve_preset("dueling-dqn")) == convolutions + 2 * dense + 513 * 5
    assert count_weights(*resolve_preset("rainbow")) == convolutions + 2 * (2 * dense + 513 * 5 * 51)
    assert count_weights(*resolve_preset("iqn")) == convolutions + 65 * 3136 + dense + 513 * 4
    impala = 592 + 4 * 2320 + 4640 + 9 * 9248 + (11 * 11 * 32 + 1) * 256 + 257 * 4
    assert count_weights(DQN, DQNSettings(torso="impala", dueling=False, layer_norm=False)) == impala
    for name in load_presets():
        if "-v" not in name:
            assert count_weights(*resolve_preset(name)) > 0
    assert preset("ALE/Qbert-v5") == preset("atari")


def test_frame_stack_is_detected_under_wrappers_that_preserve_observations():
    class ScaledReward(gym.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    class NegatedObservation(ScaledReward):
        def step(self, action):
            obs, *rest = super().step(action)
            return -obs, *rest

    stack = gym.wrappers.FrameStackObservation(TwoStepEnv(), 3)
    assert get_stack_size(Monitor(ScaledReward(gym.ActionWrapper(gym.wrappers.ClipReward(stack, 0, 1))))) == 3
    assert get_stack_size(Monitor(NegatedObservation(stack))) == 1
    patched = Monitor(stack)
    patched.step = NegatedObservation(stack).step
    assert get_stack_size(patched) == 1
