"""TQC and CrossQ on probe envs whose optimal actions and true values are known."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal
from probes import ProbeEnv, get_weights, learn_until_sigterm

from bellmax import TQC, CrossQ, export_onnx, resume
from bellmax.equations.continuous import truncated_quantiles
from bellmax.networks.batch_renorm import STATISTICS, BatchRenorm, RenormConfig

SETTINGS = {"gamma": 0.8, "net_arch": [32, 32], "batch_size": 32, "learning_rate": (5e-3, 0), "n_steps": 1}
SETTINGS |= {"ent_coef": 0.005, "action_noise_sigma": 0.2, "seed": 0}
STATES = ProbeEnv.points[:2]


class NoisyEndEnv(ProbeEnv):
    """Two steps, whose best actions are 0.5 and -0.5 and earn 2. The second reward has noise of +/- `noise`."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, noise=0.0):
        self.noise = noise

    def compute_transition(self, action):
        noise = self.state * self.noise * self.np_random.choice([-1, 1])
        return self.state + 1, 2 - float(action[0] - 0.5 + self.state) ** 2 + noise, self.state == 1, False


@pytest.mark.parametrize(("agent", "overrides"), [(TQC, {}), (CrossQ, {"renorm_warmup_steps": 1000})])
@pytest.mark.slow
def test_the_best_actions_and_their_values_are_learned_and_exported(agent, overrides, tmp_path):
    model = agent("MlpPolicy", NoisyEndEnv, **SETTINGS, **overrides).learn(5000)
    assert_allclose(model.predict(STATES)[0], [[0.5], [-0.5]], atol=0.1)
    assert_allclose(model.q_values(STATES), [3.6, 2], atol=0.1)
    export_onnx(model, tmp_path / "a.onnx")
    actions, values = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"obs": STATES})
    assert_allclose([actions[:, 0], values], [model.predict(STATES)[0][:, 0], model.q_values(STATES)], atol=1e-4)


@pytest.mark.slow
def test_truncation_lowers_the_value_before_a_noisy_reward():
    settings = {
        "n_quantiles": 4,
        "top_quantiles_to_drop_per_net": 2,
        "normalize_rewards": False,
        "env_kwargs": {"noise": 5},
    }
    first_value, second_value = TQC("MlpPolicy", NoisyEndEnv, **SETTINGS, **settings).learn(5000).q_values(STATES)
    # The lower quantiles of -3 or 7 lie above -3 by the Huber loss's tau / (1 - tau): 1/7 and 3/5.
    assert_allclose([first_value, second_value], [2 + 0.8 * (-3 + (1 / 7 + 3 / 5) / 2), 2], atol=0.5)


def test_the_highest_pooled_quantiles_are_dropped():
    assert truncated_quantiles(jnp.float32([3, 9, 1, 3, 7, 2]), 2).tolist() == [1, 2, 3, 3]


def test_renormalization_moves_from_the_batch_statistics_to_the_running_ones():
    layer, x = BatchRenorm(RenormConfig(0.1, 1e-9, 5)), jnp.float32([[0], [4]])
    params = layer.init(jax.random.key(0), x)
    outputs, variables = layer.apply(params, x, 4, mutable=[STATISTICS])
    assert_allclose(outputs, [[-1], [1]])
    assert_allclose([variables[STATISTICS]["mean"], variables[STATISTICS]["variance"]], [[0.2], [1.3]], rtol=1e-6)
    assert_allclose([layer.apply(params, x, 5, mutable=[STATISTICS])[0], layer.apply(params, x)], [x, x])


@pytest.mark.unoptimized
@pytest.mark.slow
def test_a_resumed_crossq_run_keeps_its_running_statistics(tmp_path):
    def make_agent():
        return CrossQ("MlpPolicy", "Pendulum-v1", net_arch=[8], batch_size=8, learning_starts=20, seed=0)

    learn_until_sigterm(make_agent(), 300, tmp_path, at=150)
    resumed = resume(tmp_path)
    assert_array_equal(get_weights(resumed), get_weights(make_agent().learn(300)))
    critic = resumed.trainer.get_snapshot().learner.policy.params["critics"]["q0"]
    assert np.all(critic["renorm_1"]["variance"] < 0.9)  # it starts at 1
