import copy
import csv
import importlib
import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from probes import TINY_SETTINGS, CounterEnv, get_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import bellmax
from bellmax import DQN, SAC, BaseCallback, EvalCallback, TrackerCallback, evaluate_policy, load, resume, unsupported
from bellmax.checkpoints import model_file
from bellmax.cli.app import app
from bellmax.common.env_checker import check_env
from bellmax.common.env_util import make_atari_env, make_vec_env
from bellmax.common.logger import HParam, Image, configure
from bellmax.common.monitor import Monitor, load_results
from bellmax.common.results_plotter import ts2xy
from bellmax.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack
from bellmax.errors import EnvError, ModelFileError, SettingError
from bellmax.experiments import seeds


class SuccessReportingEnv(CounterEnv):
    """Each episode has 3 steps and a return of 6. Every fourth episode reports `is_success`."""

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"is_success": self.episode % 4 == 0}


def make_agent(env=CounterEnv, **settings):
    return DQN("MlpPolicy", env, **TINY_SETTINGS | settings)


def load_events(directory):
    return EventAccumulator(str(directory), {"scalars": 0}).Reload()


def read_scalars(directory, tag):
    return [(event.step, event.value) for event in load_events(directory).Scalars(tag)]


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_tensorboard_logs_sb3s_tags_without_changing_training(tmp_path):
    tracked = []
    callbacks = [
        EvalCallback(SuccessReportingEnv(), eval_freq=100, n_eval_episodes=4),
        TrackerCallback(lambda v, step: tracked.append((step, v))),
    ]
    model = make_agent(SuccessReportingEnv, tensorboard_log=tmp_path).learn(240, callbacks)
    directory = tmp_path / "DQN_1"
    assert_array_equal(get_weights(model), get_weights(make_agent(SuccessReportingEnv).learn(240)))
    final_values = {
        "rollout/ep_rew_mean": 6,
        "rollout/ep_len_mean": 3,
        "rollout/success_rate": 0.25,
        "rollout/exploration_rate": model.exploration_rate,
        "train/loss": model.metrics()["loss"],
        "train/learning_rate": 0,
    }
    for tag, value in final_values.items():
        assert read_scalars(directory, tag)[-1] == (240, pytest.approx(value)) == (tracked[-1][0], tracked[-1][1][tag])
    for tag, value in {"eval/mean_reward": 6, "eval/mean_ep_length": 3, "eval/success_rate": 0.25}.items():
        assert read_scalars(directory, tag) == [(100, value), (200, value)]
    steps = [step for step, _ in read_scalars(directory, "time/fps")]
    assert len(steps) > 6 and min(np.diff(steps[:-1])) >= 10  # 4 episodes apart
    assert "time/total_timesteps" not in load_events(directory).Tags()["scalars"]


def test_log_directories_are_numbered_and_continued_as_in_sb3(tmp_path):
    model = make_agent(tensorboard_log=tmp_path).learn(30).learn(30).learn(30, reset_num_timesteps=False)
    model.learn(30, tb_log_name="a[1]", reset_num_timesteps=False).learn(30, tb_log_name="a[1]", log_interval=None)
    assert list_names(tmp_path) == ["DQN_1", "DQN_2", "a[1]_0", "a[1]_1"]
    steps = [step for step, _ in read_scalars(tmp_path / "DQN_2", "time/fps")]
    assert steps == sorted(set(steps)) and {30, 60} < set(steps)
    assert load_events(tmp_path / "a[1]_1").Tags()["scalars"] == []


def test_callbacks_record_and_dump(tmp_path):
    class RecordingCallback(BaseCallback):
        def _on_step(self):
            self.logger.record("last", self.n_calls)
            self.logger.record_mean("mean", self.n_calls)
            self.logger.record("hidden", np.float32(1), exclude="tensorboard")
            if self.n_calls % 20 == 0:
                assert self.logger.name_to_value["rollout/ep_rew_mean"] == 6
                self.logger.dump(self.num_timesteps)

        def _on_training_end(self):
            self.logger.record("picture", Image(np.zeros((4, 6, 3), np.uint8), "HWC"))
            self.logger.record("note", "a, b")
            self.logger.record("spread", np.arange(5))
            self.logger.record("hparams", HParam({"gamma": 0.9}, {"last": 0}))
            self.logger.dump(41)

    model = make_agent(tensorboard_log=tmp_path / "unused")
    model.set_logger(configure(tmp_path, ["tensorboard", "csv", "json", "log"]))
    model.learn(40, RecordingCallback(), log_interval=None)
    assert (read_scalars(tmp_path, "last"), read_scalars(tmp_path, "mean")) == (
        [(20, 20), (40, 40)],
        [(20, 10.5), (40, 30.5)],
    )
    accumulator = load_events(tmp_path)
    assert "hidden" not in accumulator.Tags()["scalars"] and not (tmp_path / "unused").exists()
    assert (accumulator.Images("picture")[0].width, accumulator.Histograms("spread")[0].histogram_value.sum) == (6, 10)
    assert accumulator.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"a, b"]
    assert accumulator.PluginTagToContent("hparams")
    rows = list(csv.reader((tmp_path / "progress.csv").read_text().splitlines()))
    assert rows[0] == ["last", "mean", "hidden", "note"]
    assert rows[1:] == [["20", "10.5", "1.0", ""], ["40", "30.5", "1.0", ""], ["", "", "", "a, b"]]
    assert json.loads((tmp_path / "progress.json").read_text().splitlines()[1]) == {
        "last": 40,
        "mean": 30.5,
        "hidden": 1,
    }
    assert "mean    30.5" in (tmp_path / "log.txt").read_text()


def test_an_actor_critic_has_its_own_tags(tmp_path):
    model = SAC("MlpPolicy", "Pendulum-v1", **TINY_SETTINGS)
    model.set_logger(configure(tmp_path, ["tensorboard"]))
    model.metrics = lambda: SAC.metrics(model) | {"loss": 0.5}
    model.dump_logs()
    assert read_scalars(tmp_path, "train/critic_loss") == [(0, 0.5)]
    assert read_scalars(tmp_path, "train/ent_coef") == [(0, pytest.approx(model.metrics()["ent_coef"]))]


def test_a_model_file_cannot_set_the_log_directory(tmp_path):
    make_agent(tensorboard_log=tmp_path / "private").save(tmp_path / "model")
    assert b"private" not in (tmp_path / "model.safetensors").read_bytes()
    saved = model_file.read_file(tmp_path / "model")
    saved.description["settings"]["tensorboard_log"] = str(tmp_path / "injected")
    model_file.write_file(tmp_path / "model", saved.description, dict(saved.arrays))
    load(tmp_path / "model", CounterEnv).learn(30)
    load(tmp_path / "model", CounterEnv, tensorboard_log=tmp_path / "requested").learn(30)
    assert list_names(tmp_path) == ["model.safetensors", "requested"]


def test_a_resumed_run_continues_its_log_without_duplicate_steps(tmp_path, monkeypatch):
    def run_command(text):
        assert CliRunner().invoke(app, text.split(), catch_exceptions=False).exit_code == 0

    monkeypatch.chdir(tmp_path)
    for out in ("run", "other"):
        run_command(f"train FrozenLake-v1 --algo qlearning --steps 1000 --out {out} --set tensorboard_log=tb")
    shutil.copytree("run", "as_if_killed")
    run_command("resume run --steps 3000")
    monkeypatch.chdir("other")
    run_command("resume ../as_if_killed --steps 2000")
    steps = [step for step, _ in read_scalars(tmp_path / "tb/QLearning_1", "rollout/ep_rew_mean")]
    assert steps == sorted(set(steps)) and 1000 in steps and steps[-1] == 2000
    assert list_names(tmp_path / "tb") == ["QLearning_1", "QLearning_2"]

    shutil.rmtree(tmp_path / "tb")
    with pytest.warns(UserWarning, match="log is not in"):
        resume(tmp_path / "run", total_timesteps=3100)
    assert not (tmp_path / "tb").exists()


def test_each_seed_logs_under_its_name(tmp_path):
    for directory in seeds.prepare_runs(
        bellmax.QLearning, "FrozenLake-v1", 100, [3, 7], tmp_path, False, tensorboard_log=tmp_path / "tb"
    ):
        resume(directory, tensorboard_log=tmp_path / "tb")
    assert list_names(tmp_path / "tb") == ["QLearning_seed-3_1", "QLearning_seed-7_1"]


def test_an_unwritable_log_raises_before_the_model_changes(tmp_path):
    model = make_agent(tensorboard_log=tmp_path / "tb").learn(30)
    shutil.rmtree(tmp_path / "tb")
    (tmp_path / "tb").write_text("user data")
    with pytest.raises(FileExistsError):
        model.learn(60)
    assert model.num_timesteps == 30
    with pytest.raises(SettingError, match="tensorboard_log must be the path of a"):
        make_agent(tensorboard_log=True)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_the_training_env_supports_both_the_gymnasium_and_the_vec_env_interface(n_envs):
    model = make_agent(n_envs=n_envs)
    env = model.get_env()
    assert isinstance(env, gym.Env if n_envs == 1 else gym.vector.VectorEnv) and env.num_envs == n_envs
    for _ in range(2):
        obs, _info = env.reset()
        assert len(env.step(model.predict(obs)[0])) == 5
        obs = env.reset()
        for _ in range(3):
            obs, rewards, dones, infos = model.env.step(model.predict(obs)[0])
        assert (rewards.tolist(), dones.tolist(), obs[:, 1].tolist()) == ([3] * n_envs, [True] * n_envs, [0] * n_envs)
        assert infos[-1]["terminal_observation"][1] == 3 and infos[-1]["episode"] == {"r": 6, "l": 3}
    env.set_attr("length", 5)
    assert env.get_attr("length") in ([5] * n_envs, (5,) * n_envs)


def test_the_training_env_proxies_the_users_env():
    user_env = CounterEnv()
    env = make_agent(user_env).get_env()
    env.length = 7
    assert env == user_env and env.unwrapped is user_env and isinstance(env, CounterEnv) and user_env.length == 7
    assert type(copy.deepcopy(env)) is CounterEnv and env.envs == [user_env]
    cartpole = make_agent("CartPole-v1").get_env()
    cartpole.reset()
    assert cartpole.render("rgb_array").shape == (400, 600, 3) and cartpole.render_mode is None


def test_training_on_a_vec_env_equals_training_on_its_envs():
    envs = make_vec_env(CounterEnv, 2)
    model = make_agent(envs).learn(60)
    assert model.get_env() is envs
    assert_array_equal(get_weights(model), get_weights(make_agent(n_envs=2).learn(60)))
    assert model.replay_buffer.size() == 30
    with pytest.raises(EnvError, match="each of its 2 envs"):
        envs.step(0)
    with pytest.raises(EnvError, match="a separate env"):
        DummyVecEnv([lambda env=CounterEnv(): env] * 2)  # noqa: B008


def test_subproc_vec_env_equals_dummy_vec_env():
    def collect_observations(vec_env_class):
        envs = make_vec_env("CartPole-v1", seed=5, vec_env_cls=vec_env_class)
        envs.set_attr("gravity", 3.0)
        observations = [envs.reset(), *(envs.step([1])[0] for _ in range(15))], envs.get_attr("gravity")
        envs.close()
        return observations

    np.testing.assert_equal(observations := collect_observations(SubprocVecEnv), collect_observations(DummyVecEnv))
    assert_array_equal(observations[0][0][0], gym.make("CartPole-v1").reset(seed=5)[0])


def test_frames_are_stacked_so_that_the_replay_stores_each_once():
    envs = VecFrameStack(make_vec_env(CounterEnv), 3)
    envs.reset()
    assert envs.step([0])[0].tolist() == [[[0, 0], [1, 0], [1, 1]]] and envs.make_adapter().stack_size == 3
    games = VecFrameStack(make_atari_env("PongNoFrameskip-v4", wrapper_kwargs={"clip_reward": False}), 4)
    assert games.reset().shape == (1, 4, 84, 84) and games.make_adapter().stack_size == 4
    assert games.agent_settings == {"clip_rewards": False}


def test_a_monitor_reports_the_rewards_beneath_other_wrappers(tmp_path):
    reward_scaling = {
        "wrapper_class": gym.wrappers.TransformReward,
        "wrapper_kwargs": {"func": lambda reward: 10 * reward},
    }
    envs = make_vec_env(CounterEnv, 2, monitor_dir=tmp_path, **reward_scaling)
    assert len(load_results(tmp_path)) == 0
    model = make_agent(envs).learn(30)
    x, y = ts2xy(load_results(tmp_path), "timesteps")
    assert (x.tolist(), y.tolist()) == (list(range(3, 31, 3)), [6] * 10)
    assert model.metrics()["return_mean"] == evaluate_policy(model, envs)[0] == 6
    Monitor(CounterEnv(), tmp_path / "0", override_existing=False)
    assert len(load_results(tmp_path)) == 20


def test_parameters_are_transferred_between_models(tmp_path):
    trained, other, obs = make_agent().learn(60), make_agent(seed=1), [1.0, 2.0]
    other.set_parameters({"policy": trained.get_parameters()["policy"]}, exact_match=False)
    assert_array_equal(other.q_values(obs), trained.q_values(obs))
    assert other.num_updates == 0
    trained.policy.save(tmp_path / "policy")
    other.set_parameters(tmp_path / "policy")
    np.testing.assert_equal(other.get_parameters(), bellmax.MlpPolicy.load(tmp_path / "policy").get_parameters())
    trained.set_parameters(make_agent(seed=2).get_parameters())
    assert_array_equal(trained.q_values(obs), make_agent(seed=2).q_values(obs))
    assert trained.learn(60).num_updates > 0
    with pytest.raises(ModelFileError, match="absent"):
        other.set_parameters({"policy": trained.get_parameters()["policy"]})
    with pytest.raises(SettingError, match="Unknown parameter"):
        other.set_parameters({"policy": {"q_net.0.weight": np.zeros(2)}}, exact_match=False)


def test_set_random_seed_seeds_agents_without_a_seed(monkeypatch):
    monkeypatch.setattr("bellmax.agents.base.BaseAgent.seed_source", None)
    drawn_seeds = [bellmax.set_random_seed(seed) or make_agent(seed=None).seed for seed in (1, 1, 2)]
    assert drawn_seeds[0] == drawn_seeds[1] != drawn_seeds[2]


def test_check_env_detects_nan_observations():
    class NanObservationEnv(CounterEnv):
        def step(self, action):
            return np.full(2, np.nan, np.float32), *super().step(action)[1:]

    check_env(CounterEnv())
    with pytest.raises(EnvError, match="NaN"):
        check_env(NanObservationEnv(), warn=False)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("from bellmax import SAC, HerReplayBuffer", "no hindsight"),
        ("from bellmax.common.vec_env.stacked_observations import StackedObservations", "VecFrameStack"),
        ("from bellmax.common.torch_layers import BaseFeaturesExtractor", "Flax"),
        ("from bellmax.dqn.policies import MlpPolicy, DQNPolicy", "Flax"),
        ("make_agent().policy.q_net", "q_values"),
        ("make_agent().replay_buffer.observations", "save_replay_buffer"),
        ("make_agent(net_arch=[{'pi': [8]}])", "without the list"),
        ("make_agent().replay_buffer = None", "load_replay_buffer"),
        ("make_agent(policy_kwargs={'features_extractor_class': object})", "Flax"),
    ],
)
def test_an_unsupported_feature_names_its_alternative(line, hint):
    with pytest.raises((ImportError, AttributeError, SettingError), match=hint):
        exec(line)


def test_the_manual_lists_every_unsupported_name_and_only_importable_ones():
    page = (Path(__file__).parents[2] / "docs/sb3.md").read_text("utf-8")
    assert [name for name in unsupported.IMPORT_HINTS | unsupported.ATTRIBUTE_HINTS if f"`{name}`" not in page] == []
    for module, names in re.findall(r"^\| `(bellmax\.[\w.]+)` \| (.*) \|$", page, re.M):
        assert all(hasattr(importlib.import_module(module), name) for name in re.findall(r"`(\w+)`", names))


def test_adjacent_seeds_give_different_atari_episodes():
    games = make_atari_env("PongNoFrameskip-v4")

    def get_first_frame(seed):
        games.seed(seed)
        games.reset()
        return games.step([0])[3][0]["episode_frame_number"]

    first, *others, repeat = map(get_first_frame, (0, 1, 2, 3, 0))
    assert first == repeat and len({first, *others}) > 2


class SeedOnlyResetEnv(CounterEnv):
    def reset(self, seed=None):
        return super().reset(seed=seed)


def test_reset_needs_no_options_parameter():
    check_env(SeedOnlyResetEnv())
    assert VecFrameStack(DummyVecEnv([SeedOnlyResetEnv]), 2).reset().shape == (1, 2, 2)


def test_a_vec_env_steps_tuple_actions():
    actions = []
    space = gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Box(0, 1, (2,))])
    envs = DummyVecEnv(
        [lambda: gym.wrappers.TransformAction(CounterEnv(), lambda a: actions.append(a) or 0, space)] * 2
    )
    envs.reset()
    expected = [space.sample(), space.sample()]
    envs.step(expected)
    np.testing.assert_equal(actions, expected)


def test_text_in_csv_files_is_not_a_formula(tmp_path):
    texts = ["=1+1", "+a", "-a", "@a", "\ta", "\ra", "'=a", "'a", "NA"]

    class LabelledEnv(CounterEnv):
        def step(self, action):
            return *super().step(action)[:4], {"=label": texts[self.episode - 1], "number": -1}

    env, logger = Monitor(LabelledEnv(1), tmp_path, info_keywords=("=label", "number")), configure(tmp_path, ["csv"])
    for text in texts:
        env.reset()
        env.step(0)
        logger.record("=label", text)
        logger.record("number", -1)
        logger.dump()
    for name, header_index in (("monitor.csv", 1), ("progress.csv", 0)):
        with (tmp_path / name).open(newline="") as stream:
            rows = list(csv.reader(stream))[header_index:]
        assert [row[-2] for row in rows] == ["'=label", *(f"'{text}" for text in texts[:-2]), "'a", "NA"]
        assert {row[-1] for row in rows[1:]} == {"-1"}
    assert load_results(tmp_path).sort_values("index")["=label"].tolist() == texts
