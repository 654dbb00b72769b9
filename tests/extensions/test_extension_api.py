"""The examples of docs/extending.md, and the interfaces that no built-in algorithm uses in full."""

import re
import sys
from importlib import metadata
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, CounterEnv, ProbeEnv, TwoStepEnv

from bellmax import DQN, NFQ, BaseCallback, evaluate_policy, export_onnx, load, register_algorithm, resume
from bellmax.algorithms import registry
from bellmax.errors import ExportError, ModelFileError, SettingError
from bellmax.extensions import Actor, DQNBuilder

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
EXAMPLES = dict(
    zip(("advantage", "combined", "dqnreg"), re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), strict=True)
)


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setenv("BELLMAX_PLUGINS", "")
    yield
    registry.USER_ALGORITHMS.clear()
    sys.modules.pop("my_algorithm", None)


def register_example(name):
    exec(EXAMPLES[name], {"__name__": __name__})
    return registry.get_agent_class(name)


@pytest.mark.slow
def test_a_custom_target_has_values_and_rewards_in_one_unit():
    settings = TINY_SETTINGS | {"gamma": 0.5, "n_steps": 1, "learning_rate": (1e-2, 0), "exploration_final_eps": 1.0}
    model = register_example("advantage")("MlpPolicy", TwoStepEnv, **settings).learn(6000)
    assert_allclose(model.q_values(ProbeEnv.points[:2]), [[2, 0], [2, 2]], atol=0.1)  # a gap of 1 / (1 - 0.5)


@pytest.mark.parametrize("name", ["combined", "dqnreg"])
@pytest.mark.slow
def test_an_example_resumes_exactly_and_exports(name, tmp_path):
    class StopMidway(BaseCallback):
        def _on_step(self):
            return False

    agent = register_example(name)
    agent("MlpPolicy", "CartPole-v1", **TINY_SETTINGS).learn(400, StopMidway(every=150), checkpoint_dir=tmp_path)
    resumed, uninterrupted = resume(tmp_path), agent("MlpPolicy", "CartPole-v1", **TINY_SETTINGS).learn(400)
    assert type(load(tmp_path)) is agent and resumed.num_updates == 95
    for key, array in uninterrupted.get_parameters()["policy"].items():
        assert_array_equal(resumed.get_parameters()["policy"][key], array)
    export_onnx(resumed, tmp_path / "model.onnx")  # it checks the result against `predict`
    registry.USER_ALGORITHMS.clear()
    with pytest.raises(ModelFileError, match="register_algorithm"):
        load(tmp_path)
    with pytest.raises(ModelFileError, match=f"{name} model, not a DQN"):
        DQN.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "correct", "mistake", "message"),
    [
        ("advantage", "q_t.max(axis=1))", "q_t)", r"compute_target returned value_t of shape \(8, 2\), but \(8, 1\)"),
        ("advantage", "batch.reward -", "batch.reward[:, None] -", r"reward of shape \(8, 8\), but \(8,\)"),
        ("dqnreg", "0.1 * q_tm1 +", "0.1 * q_tm1[:, None] +", r"compute_loss returned losses of shape \(8, 8\)"),
        ("combined", "), weights", "), weights[:4]", r"sample_indices returned weights of shape \(4,\), but \(8,\)"),
    ],
)
def test_an_override_that_returns_the_wrong_shape_is_reported(name, correct, mistake, message):
    exec(EXAMPLES[name].replace(correct, mistake), {"__name__": __name__})
    with pytest.raises(ValueError, match=message):
        registry.get_agent_class(name)("MlpPolicy", "CartPole-v1", **TINY_SETTINGS).learn(30)


def test_tuning_searches_only_settings_that_a_custom_algorithm_reads():
    models = (register_example(name)("MlpPolicy", "CartPole-v1", **TINY_SETTINGS) for name in ("advantage", "dqnreg"))
    advantage, dqnreg = (model.builder.get_search_space(model.settings).keys() for model in models)
    assert advantage & {"advantage_alpha", "net_arch", "double", "prioritized"} == {"advantage_alpha", "net_arch"}
    assert "net_arch" not in dqnreg


@pytest.mark.slow
def test_the_command_trains_seeds_of_a_plugin(bellmax):
    Path("my_algorithm.py").write_text(EXAMPLES["advantage"])
    arguments = "CartPole-v1", "--algo", "advantage", "--steps", 60, "--set", "net_arch=[8]", "--out", "run"
    output = bellmax("--plugin", "my_algorithm.py", "train", *arguments, "--set", "advantage_alpha=0.25", "--seeds", 1)
    assert "bellmax --plugin=my_algorithm.py eval run/seed-0" in output
    model = load("run/seed-0")
    assert (type(model).__name__, model.advantage_alpha, model.num_timesteps) == ("AdvantageDQN", 0.25, 60)


class PackagedDQN(DQN):
    builder = DQNBuilder()


def test_an_entry_point_is_loaded_by_its_name(monkeypatch):
    entry_point = metadata.EntryPoint("packaged", f"{__name__}:PackagedDQN", "bellmax.algorithms")
    monkeypatch.setattr(metadata, "entry_points", lambda group: [entry_point] * (group == entry_point.group))
    assert registry.get_agent_class("Packaged") is PackagedDQN
    with pytest.raises(SettingError, match="Did you mean 'packaged'"):
        registry.get_agent_class("packagd")


@pytest.mark.parametrize(
    ("name", "agent"), [("dqn", PackagedDQN), ("a:b", PackagedDQN), ("mine", DQN), ("mine", object)]
)
def test_invalid_registrations_are_rejected(name, agent):
    with pytest.raises(SettingError):
        register_algorithm(name, agent)


def test_a_subclass_with_the_removed_hook_is_rejected():
    with pytest.raises(TypeError, match="builder"):
        type("Old", (DQN,), {"_assemble": None})


class AlternatingActor(Actor):
    """Its state is the step within the episode. It takes action 0 on even steps, and reports the step as an extra."""

    is_recurrent = True
    extras_shapes = (("step", ()), ("obs", (2,)))

    def init_state(self, env_count):
        return jnp.zeros(env_count, jnp.int32)

    def select_greedy_action(self, policy, state, obs, mask):
        return state % 2, state + 1

    def select_action(self, policy, state, obs, mask, key, progress, is_warmup):
        return *self.select_greedy_action(policy, state, obs, mask), {"step": state, "obs": obs}


class AlternatingBuilder(DQNBuilder):
    def build_actor(self, settings, learner):
        return AlternatingActor()


class AlternatingAgent(DQN):
    builder = AlternatingBuilder()


@pytest.fixture(scope="module")
def alternating_model():
    return AlternatingAgent("MlpPolicy", CounterEnv, n_envs=2, **TINY_SETTINGS).learn(60)


@pytest.mark.slow
def test_sequences_hold_the_actors_extras_and_stop_at_the_episodes_end(alternating_model):
    buffer, state = alternating_model.trainer.get_buffer()
    state = state._replace(**{name: jnp.asarray(x) for name, x in state._asdict().items() if x is not None})
    batch = buffer.get_sequences(state, jnp.array([8, 11]), 4)  # step 0 and step 1 of a second episode
    assert batch.weight.tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]
    is_valid = np.asarray(batch.weight) == 1
    assert batch.extras["step"][is_valid].tolist() == [0, 1, 2, 1, 2]
    assert batch.action[is_valid].tolist() == [0, 1, 0, 1, 0]
    assert_array_equal(batch.extras["obs"][is_valid], batch.obs[is_valid])
    first_final_and_empty = jnp.array([8, 14, buffer.size - 9])
    assert buffer.get_transitions(state, first_final_and_empty, jnp.ones(3)).weight.tolist() == [1, 0, 0]


def test_predict_and_evaluation_carry_a_recurrent_actors_state(alternating_model, tmp_path):
    action, state = alternating_model.predict(ProbeEnv.points[:2])
    assert (action.tolist(), state.tolist()) == ([0, 0], [1, 1])
    action, state = alternating_model.predict(ProbeEnv.points[:2], state, episode_start=[False, True])
    assert (action.tolist(), state.tolist()) == ([1, 0], [2, 1])
    evaluate_policy(alternating_model, env := CounterEnv(), 2)
    assert [action for _, action, *_ in env.log] == [0, 1, 0] * 2
    with pytest.raises(ExportError, match="ecurrent"):
        export_onnx(alternating_model, tmp_path / "model.onnx")


@pytest.mark.slow
def test_an_optax_optimizer_trains_and_is_saved_by_name(tmp_path):
    options = {"optimizer_class": optax.adamw, "optimizer_kwargs": {"weight_decay": 0.0}}
    model, default = (
        DQN("MlpPolicy", CounterEnv, policy_kwargs=each, **TINY_SETTINGS).learn(100) for each in (options, None)
    )
    assert_allclose(model.q_values(ProbeEnv.points), default.q_values(ProbeEnv.points), atol=1e-3)
    model.learn(20, checkpoint_dir=tmp_path, reset_num_timesteps=False)
    resumed = resume(tmp_path, CounterEnv, total_timesteps=140)
    assert (resumed.optimizer_class, resumed.optimizer_kwargs) == ("adamw", (("weight_decay", 0.0),))
    for bad in ({"optimizer_class": "apply_updates"}, {"optimizer_class": "sgd", "optimizer_kwargs": {"beta": 1}}):
        with pytest.raises(SettingError, match="optimizer_"):
            DQN("MlpPolicy", CounterEnv, **TINY_SETTINGS, **bad)


def test_a_callback_sees_and_stops_the_iterations_of_a_fit():
    updates = []

    class Recorder(BaseCallback):
        def _on_step(self):
            updates.append(self.model.num_updates)
            return len(updates) < 2

    points = ProbeEnv.points
    NFQ("MlpPolicy", CounterEnv, **TINY_SETTINGS).fit(
        points, [0, 1, 0], [1, 0, 0], points, [1, 0, 0], callback=Recorder(every=5)
    )
    assert updates == [5 * 24, 10 * 24]
