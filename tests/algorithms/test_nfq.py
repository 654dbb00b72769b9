"""Neural fitted Q iteration, online and on logged transitions."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import DelayedChoiceEnv, ProbeEnv, TruncatedEnv

from bellmax import NFQ, CheckpointCallback, ProgressBarCallback, load, policy_evaluation, value_iteration
from bellmax.errors import BellmaxError

pytestmark = pytest.mark.unoptimized

SETTINGS = {"net_arch": [32], "batch_size": 32, "learning_rate": (1e-2, 0), "seed": 0}


@pytest.mark.parametrize("probe", [TruncatedEnv, DelayedChoiceEnv])
@pytest.mark.slow
def test_growing_batch_learns_true_values(probe):
    model = NFQ("MlpPolicy", probe(), gamma=0.8, **SETTINGS).learn(8000)
    assert_allclose(model.q_values(ProbeEnv.points[:2]), probe.get_true_values(0.8), atol=0.1)


def collect_random_transitions(env, steps):
    rows, (obs, _) = [], env.reset(seed=0)
    for action in np.random.default_rng(0).integers(env.action_space.n, size=steps):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return [np.array(column) for column in zip(*rows, strict=True)]


def test_fit_on_random_transitions_learns_the_optimal_policy(tmp_path):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    NFQ("MlpPolicy", env, gamma=0.9, **SETTINGS).fit(*collect_random_transitions(env, 10_000), iterations=100).save(
        tmp_path / "model"
    )
    model, optimal = load(tmp_path / "model"), value_iteration(env, 0.9)
    assert_allclose(policy_evaluation(env, model, 0.9), optimal.values, atol=1e-9)
    assert_allclose(model.q_values(0), optimal.q_values[0], atol=0.02)


def test_logged_masks_constrain_targets():
    data = ProbeEnv.points[[0, 1, 1]], [0, 0, 1], [0, -1, 3], ProbeEnv.points[[1, 2, 2]], [False, True, True]
    model = NFQ("MlpPolicy", DelayedChoiceEnv(), gamma=0.8, **SETTINGS).fit(
        *data, next_action_masks=[1, 0], iterations=20
    )
    assert model.q_values(ProbeEnv.points[0])[0] == pytest.approx(-0.8, abs=0.05)


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [(1, [0, 2], "row 1"), (2, [0, np.nan], "row 1"), (2, [0], "a row for each"), (4, [0, 2], "true and false")],
)
def test_invalid_transitions_are_rejected(column, values, message):
    data = [ProbeEnv.points[:2], [0, 1], [0, 1], ProbeEnv.points[1:], [0, 1]]
    data[column] = values
    with pytest.raises(BellmaxError, match=message):
        NFQ("MlpPolicy", DelayedChoiceEnv(), gamma=0.8, **SETTINGS).fit(*data)


def test_repeated_fit_calls_continue_training():
    model = NFQ("MlpPolicy", DelayedChoiceEnv(), gamma=0.8, **SETTINGS)
    for _ in range(20):
        model.fit(
            ProbeEnv.points[[0, 0]],
            [0, 1],
            [1, 1],
            ProbeEnv.points[[0, 0]],
            [0, 0],
            next_action_masks=[1, 1],
            iterations=3,
        )
    assert_allclose(model.q_values(ProbeEnv.points[0]), 5, atol=0.3)


def test_callbacks_of_a_fit_count_iterations_and_cannot_start_training(tmp_path, capsys):
    model, points = NFQ("MlpPolicy", TruncatedEnv(), **SETTINGS), ProbeEnv.points
    model.save(tmp_path / "without_env")
    model, data = load(tmp_path / "without_env"), (points, [0, 1, 0], [1, 0, 0], points, [1, 0, 0])
    model.fit(*data, iterations=4, callback=[CheckpointCallback(2, tmp_path / "saved", "m"), ProgressBarCallback()])
    assert sorted(file.stem for file in (tmp_path / "saved").iterdir()) == ["m_2_steps", "m_4_steps"]
    assert "step 4/4" in capsys.readouterr().out and model.num_timesteps == 0
    with pytest.raises(BellmaxError, match="cannot be called during"):
        model.fit(*data, callback=lambda *_: model.fit(*data))
