"""Files that Bellmax 0.4.0 wrote. SIGTERM stopped each run midway, and expected.json has that version's results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import TINY_SETTINGS, CounterEnv, get_stored_transitions

from bellmax import DQN, load, resume

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.filterwarnings("error::UserWarning")  # resume warns if it discards a checkpoint or the replay buffer
@pytest.mark.parametrize("name", ["sac-n-step", "masked-prioritized", "pqn", "pure-jax"])
@pytest.mark.unoptimized
def test_interrupted_run_keeps_its_predictions_and_resumes_to_completion(name, tmp_path):
    run_directory = shutil.copytree(FIXTURES / f"format-3-{name}", tmp_path / "run")
    expected = json.loads((run_directory / "expected.json").read_text("utf-8"))
    model = load(run_directory)
    assert (model.num_timesteps, model.num_updates) == (expected["steps"], expected["updates"])
    arguments = [np.array(expected["observations"])]
    if "actions" in expected:
        assert_allclose(model.predict(*arguments, deterministic=True)[0], expected["actions"], rtol=1e-4)
        arguments.append(expected["actions"])
    assert_allclose(model.q_values(*arguments), expected["q_values"], rtol=1e-4)

    resumed = resume(run_directory)
    assert (resumed.num_timesteps, resumed.num_updates) == (expected["final_steps"], expected["final_updates"])
    assert np.isfinite(resumed.q_values(*arguments)).all()
    assert load(run_directory).num_timesteps == expected["final_steps"]


def test_saved_replay_buffer_keeps_its_transitions():
    expected = json.loads((FIXTURES / "format-3-replay/expected.json").read_text("utf-8"))["transitions"]
    env = CounterEnv()
    env.episode = 100  # so that new transitions sort after the loaded ones
    model = DQN("MlpPolicy", env, n_steps=1, **TINY_SETTINGS)
    model.load_replay_buffer(FIXTURES / "format-3-replay/replay")
    assert model.learn(24, reset_num_timesteps=False).num_updates > 0
    loaded = [(tuple(obs), *rest, tuple(next_obs)) for obs, *rest, next_obs in expected]
    assert sorted(get_stored_transitions(model)[0]) == loaded + env.log
