import numpy as np
import pytest
from gymnasium.spaces import Discrete
from probes import TINY_SETTINGS, CounterEnv, ProbeEnv, TwoStepEnv

from bellmax import DQN, QLearning, evaluate_policy, load, resume
from bellmax.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
    LogEveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
    TrackerCallback,
)
from bellmax.common.logger import CSVOutputFormat
from bellmax.errors import EnvError, SettingError
from bellmax.loggers.evaluation_archive import read_evaluations


def make_agent(env=CounterEnv, **settings):
    return DQN("MlpPolicy", env, **TINY_SETTINGS, **settings)


def test_a_plain_function_sees_every_step_and_can_stop_training():
    recorded = []

    def record_step(locals_, _globals):
        recorded.append(
            (locals_["rewards"][0], locals_["dones"][0], locals_["new_obs"][0].tolist(), locals_["infos"][0])
        )
        if len(recorded) == 30:
            return False

    assert make_agent().learn(1000, record_step).num_timesteps == 30
    assert [step[:3] for step in recorded[:3]] == [(1, False, [1, 1]), (2, False, [1, 2]), (3, True, [2, 0])]
    assert recorded[2][3]["episode"] == {"r": 6, "l": 3}
    assert recorded[2][3]["terminal_observation"].tolist() == [1, 3]
    assert [recorded[index][3]["TimeLimit.truncated"] for index in (2, 5)] == [False, True]


class Recorder(BaseCallback):
    def _on_training_start(self):
        self.events = ["start"]

    def _on_step(self):
        self.events.append((self.n_calls, self.num_timesteps))
        return True

    def _on_training_end(self):
        self.events.append("end")


@pytest.mark.slow
def test_an_infrequent_callback_runs_at_its_interval_without_extra_loop_exits():
    first, second = Recorder(every=300), Recorder(every=450)
    model = make_agent(n_envs=2).learn(1900, CallbackList([first, [second]]))
    assert first.events == ["start", (300, 600), (600, 1200), (900, 1800), "end"]
    assert second.events == ["start", (450, 900), (900, 1800), "end"]
    assert model.trainer.loop.version < 20


def test_rollout_hooks_enclose_each_collection_phase():
    class RolloutRecorder(Recorder):
        def _on_rollout_start(self):
            self.events.append("(")

        def _on_rollout_end(self):
            self.events.append(")")

    callback = RolloutRecorder(every=1000)
    make_agent().learn(24, callback)
    assert callback.events == ["start", *"()" * 6, "end"]


def test_checkpoint_callback_saves_at_its_interval(tmp_path):
    make_agent().learn(250, CheckpointCallback(100, tmp_path, "net"))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["net_100_steps", "net_200_steps"]
    assert load(tmp_path / "net_200_steps").num_timesteps == 200


def test_a_tilde_expands_to_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    CSVOutputFormat("~/progress.csv")
    make_agent().learn(10, [CheckpointCallback(10, "~"), EvalCallback(CounterEnv, eval_freq=10, log_path="~")])
    written = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*"))
    assert written == ["home", "home/evaluations.npz", "home/progress.csv", "home/rl_model_10_steps.safetensors"]


def test_evaluation_keeps_the_best_model_not_the_last(tmp_path):
    lengths = iter([2, 4, 3])

    class VaryingLengthEnv(CounterEnv):
        def reset(self, *, seed=None, options=None):
            self.length = self.length if seed is None else next(lengths)
            return super().reset(seed=seed)

    callback = EvalCallback(
        VaryingLengthEnv(), eval_freq=50, n_eval_episodes=2, best_model_save_path=tmp_path, log_path=tmp_path
    )
    make_agent().learn(150, callback)
    assert (callback.best_mean_reward, callback.last_mean_reward) == (10, 6)
    assert load(tmp_path / "best_model").num_timesteps == 100
    assert np.load(tmp_path / "evaluations.npz")["results"].tolist() == [[3, 3], [10, 10], [6, 6]]


def test_training_stops_at_the_reward_threshold():
    stop = EvalCallback(TwoStepEnv(), callback_on_new_best=StopTrainingOnRewardThreshold(3), eval_freq=200)
    model = make_agent(TwoStepEnv).learn(100_000, stop)
    assert model.num_timesteps < 10_000 and evaluate_policy(model, TwoStepEnv())[0] == 3


def test_invalid_callbacks_are_rejected_before_training():
    model = make_agent()
    with pytest.raises(SettingError, match="callback_on_new_best"):
        model.learn(100, StopTrainingOnRewardThreshold(3))
    with pytest.raises(EnvError, match="was built for"):
        model.learn(100, EvalCallback("CartPole-v1"))
    with pytest.raises(SettingError, match="callback must be"):
        model.learn(100, Recorder)
    assert model.num_timesteps == 0


def test_every_n_timesteps_counts_transitions_of_all_envs():
    child = Recorder()
    make_agent(n_envs=2).learn(100, EveryNTimesteps(39, [child]))
    assert child.events == ["start", (1, 40), (2, 80)]
    steps = []
    make_agent().learn(
        100, [LogEveryNTimesteps(40), TrackerCallback(lambda _, step: steps.append(step))], log_interval=None
    )
    assert steps == [40, 80]


def test_training_stops_after_max_episodes_or_without_improvement():
    assert make_agent(n_envs=2).learn(1000, StopTrainingOnMaxEpisodes(5)).num_timesteps == 2 * 5 * 3
    early_stopping = EvalCallback(
        CounterEnv(), callback_after_eval=StopTrainingOnNoModelImprovement(2, min_evals=3), eval_freq=10
    )
    assert make_agent().learn(1000, early_stopping).num_timesteps == (3 + 2 + 1) * 10


class FixedRewardEnv(ProbeEnv):
    """An episode is one step with a fixed reward."""

    observation_space = Discrete(1)
    points = (0,)

    def __init__(self, reward=1.0):
        self.reward = reward

    def compute_transition(self, action):
        return 0, self.reward, True, False


def test_nested_callbacks_keep_their_own_frequency(tmp_path):
    evaluation, recorder = EvalCallback(FixedRewardEnv(), eval_freq=10), Recorder()
    children = [evaluation, CheckpointCallback(25, tmp_path), EveryNTimesteps(150, recorder)]
    QLearning(FixedRewardEnv).learn(500, EveryNTimesteps(10, children))
    assert (evaluation.n_calls, evaluation.evaluations_timesteps) == (50, [100, 200, 300, 400, 500])
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["rl_model_250_steps", "rl_model_500_steps"]
    assert recorder.events == ["start", (1, 150), (2, 300), (3, 450)]


def make_evaluation(directory, reward, episode_count=2):
    paths = {"log_path": directory, "best_model_save_path": directory}
    return EvalCallback(FixedRewardEnv(reward), n_eval_episodes=episode_count, eval_freq=50, **paths)


def test_a_resumed_evaluation_keeps_the_best_model_and_the_earlier_rows(tmp_path):
    QLearning(FixedRewardEnv).learn(100, make_evaluation(tmp_path, 500), checkpoint_dir=tmp_path / "run")
    resume(
        tmp_path / "run", FixedRewardEnv, total_timesteps=150, callback=make_evaluation(tmp_path, 5, episode_count=1)
    )
    assert load(tmp_path / "best_model").num_timesteps == 50
    load(tmp_path / "run", FixedRewardEnv).learn(50, make_evaluation(tmp_path, 600), reset_num_timesteps=False)
    assert load(tmp_path / "best_model").num_timesteps == 200
    with np.load(tmp_path / "evaluations.npz") as archive:
        assert archive["timesteps"].tolist() == [50, 100, 150, 200]
        np.testing.assert_equal(archive["results"], [[500, 500], [500, 500], [5, np.nan], [600, 600]])


def test_a_resume_from_step_zero_keeps_the_best_model_and_repeats_no_row(tmp_path):
    QLearning(FixedRewardEnv).learn(100, make_evaluation(tmp_path, 500), checkpoint_dir=tmp_path / "run")
    for file in tmp_path.glob("run/**/*.safetensors"):
        file.unlink()
    callback = make_evaluation(tmp_path, 5)
    resume(tmp_path / "run", FixedRewardEnv, callback=callback)
    assert (callback.best_mean_reward, callback.evaluations_timesteps) == (500, [50, 100])


def test_a_best_model_without_a_stored_score_is_evaluated_again(tmp_path):
    model = QLearning(FixedRewardEnv).learn(10)
    model.save(tmp_path / "best_model")
    (tmp_path / "evaluations.npz").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="kept as evaluations.npz.damaged"):
        model.learn(50, make_evaluation(tmp_path, 7), reset_num_timesteps=False)
    assert load(tmp_path / "best_model").num_timesteps == 10


def test_a_top_level_event_records_its_last_trigger():
    QLearning("FrozenLake-v1").learn(25, event := EveryNTimesteps(10, None))
    assert event.last_time_trigger == 20


def test_each_damaged_archive_keeps_its_own_backup(tmp_path):
    for content in (b"first", b"second"):
        (tmp_path / "evaluations.npz").write_bytes(content)
        with pytest.warns(UserWarning, match="is kept as"):
            assert read_evaluations(tmp_path / "evaluations.npz") == ([], [], [])
    assert {file.read_bytes() for file in tmp_path.iterdir()} == {b"first", b"second"}
