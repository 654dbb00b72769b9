import json
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from numpy.testing import assert_allclose, assert_array_equal

from bellmax import DQN, IQN, PPO, TD3, QLearning, Sarsa, export_onnx, load
from bellmax.errors import ExportError, SettingError
from bellmax.export import translation
from bellmax.export.graph import BATCH, Graph, Tensor
from bellmax.normalization import Moments

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL_SETTINGS = {"net_arch": [8], "buffer_size": 200, "seed": 0}
BATCH_SIZE = 32  # equal to that of export's parity check, so both use one compiled program


class SpacesOnlyEnv(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions


def set_random_moments(model):
    """Randomize the observation moments, whose initial values of 0 and 1 would hide a missing normalization."""
    state, rng = model.trainer.get_snapshot().learner, np.random.default_rng(0)
    moments = jax.tree.map(lambda x: rng.uniform(0.1, 0.9, x.shape).astype(np.float32), state.policy.moments)
    model.trainer.replace_learner(state._replace(policy=state.policy._replace(moments=moments)))
    return model


def sample_batch(space, batch_size=BATCH_SIZE):
    batch = batch_space(space, batch_size)
    batch.seed(1)
    return batch.sample()


def run_onnx(file, obs, masks=None):
    session = onnxruntime.InferenceSession(file)
    feed = {} if masks is None else {"action_masks": masks}
    for name, path in json.loads(session.get_modelmeta().custom_metadata_map["observation_paths"]).items():
        feed[name] = obs
        for key in path:
            feed[name] = feed[name][key]
    return session.run(None, feed)


def assert_export_matches(model, file, obs, masks=None):
    onnx.checker.check_model(file, full_check=True)
    mask_options = {} if masks is None else {"action_masks": masks}
    (actions, values), expected, expected_values = (
        run_onnx(file, obs, masks),
        model.predict(obs, **mask_options)[0],
        model.q_values(obs, **mask_options),
    )
    assert (actions.dtype, actions.shape) == (expected.dtype, expected.shape)
    assert_allclose(actions, expected, atol=1e-5)
    assert_allclose(values, expected_values, atol=1e-4 * np.abs(expected_values[np.isfinite(expected_values)]).max())
    return actions


@pytest.mark.parametrize("fixture", ["format-1", "format-2", "format-3", "format-3-table"])
def test_trained_runs_are_exported_by_the_command(bellmax, fixture):
    assert "Wrote out/a.onnx" in bellmax("export", str(FIXTURES / fixture), "--onnx", "out/a.onnx")
    model = load(FIXTURES / fixture)
    assert_export_matches(model, "out/a.onnx", sample_batch(model.observation_space))
    metadata = onnxruntime.InferenceSession("out/a.onnx").get_modelmeta().custom_metadata_map
    assert f'env = "{metadata["env"]}"' in (FIXTURES / fixture / "settings.toml").read_text()


def test_any_batch_size_runs_without_jax(tmp_path):
    model = load(FIXTURES / "format-1")
    export_onnx(model, tmp_path / "a.onnx")
    np.save(tmp_path / "obs.npy", obs := sample_batch(model.observation_space).clip(-1, 1) / 4)
    code = """if True:
        import sys, numpy, onnxruntime
        session, obs = onnxruntime.InferenceSession("a.onnx"), numpy.load("obs.npy")
        print([session.run(None, {"obs": obs[:rows]})[0].tolist() for rows in (1, 7, 32)])
        assert "jax" not in sys.modules"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert json.loads(output) == [model.predict(obs)[0][:batch_size].tolist() for batch_size in (1, 7, 32)]


def test_nested_observations_are_named_inputs_in_their_own_types(tmp_path):
    parts = Tuple([Box(-1, 1, (2,), np.float64), MultiBinary(2), MultiDiscrete([2, 3], start=[-1, 4])])
    images = {"first": Box(0, 255, (2, 8, 8), np.uint8), "last": Box(0, 255, (8, 8, 3), np.uint8)}
    space = Dict({"action": Discrete(3, start=5), "parts": parts, **images})
    model = set_random_moments(DQN("auto", SpacesOnlyEnv(space, Discrete(4, start=-2)), downsample=2, **SMALL_SETTINGS))
    export_onnx(model, tmp_path / "a.onnx", masks=True)
    assert {
        tensor.name: tensor.type[7:-1] for tensor in onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()
    } == {
        "obs.action": "int64",
        "first": "uint8",
        "last": "uint8",
        "parts.0": "double",
        "parts.1": "int8",
        "parts.2": "int64",
        "action_masks": "bool",
    }
    legal_actions = np.arange(BATCH_SIZE) % 4
    assert_array_equal(
        assert_export_matches(model, tmp_path / "a.onnx", sample_batch(space), np.eye(4, dtype=bool)[legal_actions]),
        legal_actions - 2,
    )


@pytest.mark.parametrize("sizes", [[2, 3], [20, 30]], ids=["flattened", "branched"])
@pytest.mark.slow
def test_actions_with_several_dimensions_obey_their_masks(sizes, tmp_path):
    env = SpacesOnlyEnv(Box(-1, 1, (3,)), MultiDiscrete(sizes, np.int32, start=[1, -4]))
    model = set_random_moments(IQN("auto", env, munchausen=True, **SMALL_SETTINGS))
    export_onnx(model, tmp_path / "a.onnx", masks=True)
    masks = np.tile(np.arange(sum(sizes)) % 2 == 0, (BATCH_SIZE, 1))
    assert (
        (assert_export_matches(model, tmp_path / "a.onnx", sample_batch(env.observation_space), masks) - [1, -4]) % 2
        == 0
    ).all()


@pytest.mark.parametrize("actions", [MultiDiscrete([20, 30], start=[1, -4]), Box(3, 10, (2,))])
def test_a_stochastic_policy_is_exported_as_its_most_likely_action(actions, tmp_path):
    env = SpacesOnlyEnv(Box(-1, 1, (3,)), actions)
    model, obs = set_random_moments(PPO("auto", env, net_arch=[8], seed=0)), sample_batch(env.observation_space)
    export_onnx(model, tmp_path / "a.onnx")
    assert_allclose(run_onnx(tmp_path / "a.onnx", obs), [model.predict(obs, deterministic=True)[0]], atol=1e-5)


def test_continuous_actions_are_scaled_to_asymmetric_bounds(tmp_path):
    env = SpacesOnlyEnv(Box(-1, 1, (3,)), Box(np.array([1.0, -30]), np.array([2.0, 10]), dtype=np.float64))
    model = set_random_moments(TD3("auto", env, **SMALL_SETTINGS))
    export_onnx(model, tmp_path / "a.onnx")
    actions = assert_export_matches(model, tmp_path / "a.onnx", sample_batch(env.observation_space))
    assert_allclose(actions.mean(axis=0), [1.5, -10], atol=0.5)  # an untrained actor's actions are near the midpoint
    with pytest.raises(SettingError, match="discrete"):
        export_onnx(model, tmp_path / "a.onnx", masks=True)


def test_a_saved_table_exports_its_mask_input_and_its_legal_actions(tmp_path):
    QLearning("Taxi-v4", seed=0).learn(3000).save(tmp_path / "taxi")
    model, states = load(tmp_path / "taxi"), np.arange(500)
    export_onnx(model, tmp_path / "a.onnx")
    assert_export_matches(model, tmp_path / "a.onnx", states, np.tri(6, dtype=bool)[states % 6])
    export_onnx(model, tmp_path / "a.onnx", masks=False)
    assert_export_matches(model, tmp_path / "a.onnx", states)
    assert np.isinf(run_onnx(tmp_path / "a.onnx", states)[1]).any()


@pytest.mark.parametrize("env", ["Blackjack-v1", "MountainCar-v0"])
def test_linear_policies_are_exported(env, tmp_path):
    model = Sarsa(env, policy="LinearPolicy", seed=0).learn(500)
    export_onnx(model, tmp_path / "a.onnx")
    assert_export_matches(model, tmp_path / "a.onnx", sample_batch(model.observation_space))


class Torso(nn.Module):
    sorts: bool = False

    @nn.compact
    def __call__(self, obs):
        return jnp.sort(obs) if self.sorts else nn.gelu(nn.Dense(4)(obs.reshape(len(obs), -1)))


def test_a_custom_torso_is_exported_or_its_unsupported_primitive_is_named(tmp_path):
    model = set_random_moments(DQN(Torso(), "MountainCar-v0", **SMALL_SETTINGS))
    export_onnx(model, tmp_path / "a.onnx")
    assert_export_matches(model, tmp_path / "a.onnx", sample_batch(model.observation_space))
    with pytest.raises(ExportError, match="JAX's sort"):
        export_onnx(DQN(Torso(sorts=True), "MountainCar-v0", **SMALL_SETTINGS), tmp_path / "b.onnx")


def test_primitives_match_jax():
    kernel = np.random.default_rng(0).normal(size=(3, 2, 2, 4)).astype(np.float32)

    def apply_primitives(x):
        image, row = x[None], x[0, :, 0]
        return [
            *(getattr(jax.nn, name)(row) for name in ("relu", "elu", "silu", "leaky_relu", "softplus", "log_softmax")),
            jax.nn.gelu(row, approximate=False),
            jax.lax.conv_general_dilated(image, kernel, (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2),
            nn.max_pool(image, (3, 2), (2, 2), "SAME"),
            nn.avg_pool(image, (2, 3), (1, 2), "SAME"),
            jnp.einsum("abc,adc->dab", x, x),
            *(x[::2, -1, ::-1], x[:, np.array([[4, 0], [1, 1]])], *jnp.split(x, [1], 2)),
            *(jnp.pad(x, ((0, 1), (2, 0), (0, 0))), jnp.tile(row, 2), jnp.stack([row, jnp.ones(len(row))], 1)),
            *(jnp.cumsum(x, 1), x.std(0), x.min((0, 2)), (x > 0).all(1), x.argmax(1), jnp.rint(3 * row) != 1),
        ]

    x = np.random.default_rng(1).normal(size=(3, 6, 5, 4)).astype(np.float32)
    inputs = [Tensor("x", (BATCH, *x.shape[1:]), x.dtype)]
    graph = Graph(inputs)
    outputs = {
        f"y{index}": tensor
        for index, tensor in enumerate(translation.translate_function(graph, apply_primitives, inputs))
    }
    onnx_outputs = onnxruntime.InferenceSession(graph.serialize_model(outputs, {})).run(None, {"x": x})
    for actual, expected in zip(onnx_outputs, jax.jit(jax.vmap(apply_primitives))(x), strict=True):
        assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_a_model_that_fails_the_parity_check_is_not_written(tmp_path, monkeypatch):
    model = load(FIXTURES / "format-1")
    export_onnx(model, tmp_path / "a.onnx")  # compiles the predictor for the check's batch size, before the patch
    (tmp_path / "a.onnx").unlink()
    monkeypatch.setattr(Moments, "normalize_features", lambda self, features: features)
    with pytest.raises(ExportError, match="differs from predict or q_values"):
        export_onnx(model, tmp_path / "a.onnx")
    assert list(tmp_path.iterdir()) == []


def test_invalid_arguments_are_reported_and_no_file_is_replaced(bellmax, monkeypatch):
    table_run = str(FIXTURES / "format-3-table")
    Path("notes.txt").write_text("user data")
    Path("seeds/seed-3").mkdir(parents=True)
    assert "not an .onnx file" in bellmax("export", table_run, "--onnx", "notes.txt", status=2)
    assert "seeds/seed-3" in bellmax("export", "seeds", "--onnx", "a.onnx", status=2)
    with pytest.raises(ExportError, match="neural or tabular"):
        export_onnx(table_run, "a.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "bellmax.export.graph")
    assert "pip install '.[onnx]'" in bellmax("export", table_run, "--onnx", "a.onnx", status=2)
    assert Path("notes.txt").read_text() == "user data" and not Path("a.onnx").exists()
