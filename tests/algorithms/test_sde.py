"""Generalized state-dependent exploration in SAC."""

import io

import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, ProbeEnv

from bellmax import SAC, TD3, load
from bellmax.errors import EnvError, SettingError

SETTINGS = TINY_SETTINGS | {"use_sde": True, "sde_sample_freq": 4, "use_sde_at_warmup": True, "n_steps": 1}
SETTINGS |= {"learning_rate": (1e-2, 0), "gamma": 0.0, "batch_size": 32, "ent_coef": 0.01}


class OffsetActionEnv(ProbeEnv):
    """One state, episodes of 10 steps, and bounds that exclude [-1, 1]. The best action is 17."""

    action_space = Box(10, 20, (1,))

    def __init__(self):
        self.actions = []

    def compute_transition(self, action):
        self.actions.append(action.item())
        return 0, -((action.item() - 17) ** 2) / 25, False, self.time == 10


@pytest.mark.slow
def test_noise_is_held_for_sde_sample_freq_steps_and_actions_are_scaled_to_the_box():
    env = OffsetActionEnv()
    model = SAC("MlpPolicy", env, **SETTINGS | {"normalize_observations": False}, policy_kwargs={"log_std_init": -1})
    env.points = env.points + 1  # nonzero features
    model.learn(800)
    assert np.nonzero(np.diff(env.actions[:20]))[0].tolist() == [3, 7, 9, 13, 17]  # the warm-up changes no weights
    assert min(env.actions) >= 10 and max(env.actions) <= 20
    obs = np.tile(env.points[0], (200, 1))
    assert model.predict(obs[0])[0] == pytest.approx(17, abs=0.5)
    assert 0 < model.predict(obs, deterministic=False)[0].std() < np.std(env.actions[:20])
    assert model.get_parameters()["policy"]["params/actor/log_std"].shape == (16, 1)
    model.save(file := io.BytesIO())
    assert_array_equal(load(file).predict(obs)[0], model.predict(obs)[0])

    assert_allclose(model.policy.scale_action([[10], [17.5]]), [[-1], [0.5]])
    assert_allclose(model.policy.unscale_action([0.5]), [17.5])
    with pytest.raises(EnvError, match="scale_action"):
        model.replay_buffer.add(obs[0], obs[0], [17], 0, False)


def test_a_deterministic_actor_rejects_use_sde():
    with pytest.raises(SettingError, match="needs SAC"):
        TD3("MlpPolicy", OffsetActionEnv, use_sde=True)
