import sys

import av
import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from probes import ONE_STEP_SETTINGS, ArrayReusingEnv, CounterEnv, EpisodicLife, get_stored_transitions

from bellmax import DQN, QLearning, evaluate_policy, make_atari
from bellmax.common import logger
from bellmax.common.env_util import is_wrapped, make_atari_env, make_vec_env, unwrap_wrapper
from bellmax.common.maskable.callbacks import MaskableEvalCallback
from bellmax.common.maskable.evaluation import evaluate_policy as evaluate_maskable_policy
from bellmax.common.maskable.utils import get_action_masks, is_masking_supported
from bellmax.common.monitor import Monitor, load_results
from bellmax.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
    is_vecenv_wrapped,
    unwrap_vec_wrapper,
)
from bellmax.common.wrappers import ActionMasker
from bellmax.envs.make import make_env_adapter
from bellmax.errors import EnvError, SettingError
from bellmax.timestep import ABSENT, FIRST, TERMINAL, TRUNCATED


class VecScale(VecEnvWrapper):
    """Multiplies the observations and the rewards by `factor`."""

    def __init__(self, venv, factor=1):
        super().__init__(venv)
        self.factor = factor

    def reset(self):
        return self.factor * self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] *= self.factor
        return self.factor * obs, self.factor * rewards, dones, infos


class CountingVecEnv(VecEnv):
    """Two envs that observe their step count, and terminate after 2 steps with a return of 10."""

    def __init__(self):
        super().__init__(2, gym.spaces.Box(0, 2, (1,)), gym.spaces.Discrete(2))

    def reset(self):
        self.time = 0
        return np.zeros((2, 1))

    def step_async(self, actions):
        self.time = (self.time + 1) % 2

    def step_wait(self):
        return np.full((2, 1), self.time), np.full(2, 5), np.full(2, self.time == 0), [] if self.time else [{}, {}]

    def get_attr(self, attr_name, indices=None):
        return [getattr(self, f"env_{attr_name}")] * 2

    def action_masks(self):
        return [[self.time == 0, self.time == 1]] * 2

    close = env_method = set_attr = env_is_wrapped = None


class RecordingPolicy:
    use_action_masks = True

    def __init__(self):
        self.masks = []

    def predict(self, obs, deterministic, action_masks=None):
        self.masks.append(action_masks if action_masks is None else action_masks.tolist())
        return np.zeros(len(obs), int), None


class OptionsEnv(CounterEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"options": options}


def make_masked_env():
    return ActionMasker(CounterEnv(), lambda env: [env.time % 2 == 0, env.time % 2 == 1])


def test_an_agent_stores_a_wrappers_transitions_and_reports_raw_returns():
    envs = VecScale(make_vec_env(CounterEnv), 10)
    model = DQN("MlpPolicy", envs, **ONE_STEP_SETTINGS).learn(28)
    evaluation_env = envs.unwrapped.envs[0].unwrapped
    expected = [
        (tuple(10 * x for x in obs), action, 10 * reward, terminated, tuple(10 * x for x in next_obs))
        for obs, action, reward, terminated, next_obs in evaluation_env.log
    ]
    assert get_stored_transitions(model) == [expected] and len(expected) == 28
    assert model.metrics()["return_mean"] == evaluate_policy(model, envs)[0] == 6 and model.get_env() is envs
    envs.step([0])  # the agent's own episode cannot continue after this
    model.learn(3, reset_num_timesteps=False)
    assert [entry[0][1] for entry in evaluation_env.log[-3:]] == [0, 1, 2]
    with pytest.warns(UserWarning, match="trained behind VecScale, which this env lacks"):
        evaluate_policy(model, CounterEnv)


def test_a_wrapper_reports_whole_episodes_of_a_monitor():
    envs = VecScale(make_vec_env(CounterEnv, env_kwargs={"length": 4}, wrapper_class=EpisodicLife), 10)
    assert evaluate_policy(RecordingPolicy(), envs, 2, return_episode_rewards=True) == ([10, 10], [4, 4])


def test_an_unconverted_final_observation_raises_only_after_a_truncation():
    class VecFirstEntry(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()[:, :1]

        def step_wait(self):
            obs, *rest = self.venv.step_wait()
            return obs[:, :1], *rest

    envs = VecFirstEntry(make_vec_env(CounterEnv), gym.spaces.Box(0, 9, (1,)))
    with pytest.raises(EnvError, match=r"at step 5\. .*terminal_observation"):
        evaluate_policy(RecordingPolicy(), envs)


def test_a_users_vec_env_is_evaluated_with_its_masks_and_raw_rewards():
    policy = RecordingPolicy()
    assert evaluate_policy(policy, VecNormalize(CountingVecEnv()), 4) == (10, 0)
    assert policy.masks[:3] == [[[True, False]] * 2, [[False, True]] * 2, [[True, False]] * 2]
    assert CountingVecEnv().render_mode is None and is_masking_supported(CountingVecEnv())


def test_an_override_in_a_subclass_of_dummy_vec_env_is_not_bypassed():
    class ShiftedVecEnv(DummyVecEnv):
        def reset(self):
            return super().reset() + 100

    adapter = make_env_adapter(ShiftedVecEnv([CounterEnv]))
    adapter.reset(None)
    assert adapter.get_current_obs().tolist() == [[101, 100]]


@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, SubprocVecEnv])
def test_masks_pass_through_wrappers_and_processes(vec_env_class):
    def make_env():  # local, so that a worker need not import this module
        return ActionMasker(CounterEnv(), lambda env: [env.time % 2 == 0, env.time % 2 == 1])

    envs = VecScale(make_vec_env(make_env, vec_env_cls=vec_env_class))
    envs.reset()
    assert is_masking_supported(envs) and get_action_masks(envs).tolist() == [[True, False]]
    assert envs.env_is_wrapped(ActionMasker) == envs.env_is_wrapped(Monitor) == [True]
    adapter = make_env_adapter(envs)
    adapter.reads_masks = True
    adapter.reset(None)
    for _ in range(3):  # the second episode is truncated
        adapter.step([0])
    assert adapter.step_type[:, 0].tolist() == [TRUNCATED, FIRST] and adapter.masks[:, 0].tolist() == [[0, 1], [1, 0]]
    envs.close()


def test_use_masking_disables_masks_in_evaluations():
    policy = RecordingPolicy()
    evaluate_maskable_policy(policy, make_masked_env, 1)
    evaluate_maskable_policy(policy, make_masked_env, 1, use_masking=False)
    assert policy.masks == [[[True, False]], [[False, True]], [[True, False]], None, None, None]
    model = QLearning("Taxi-v4", seed=0)
    model.predict = lambda obs, deterministic: (np.zeros(len(obs), int), None)  # it accepts no masks
    callback = MaskableEvalCallback("Taxi-v4", eval_freq=5, n_eval_episodes=1, verbose=0, use_masking=False)
    model.learn(5, callback)
    assert callback.last_mean_reward == -200


def test_action_masker_accepts_a_method_name():
    class LegalActionsEnv(CounterEnv):
        def get_legal_actions(self):
            return [False, True]

    assert get_action_masks(Monitor(ActionMasker(LegalActionsEnv(), "get_legal_actions"))) == [False, True]
    with pytest.raises(SettingError, match="action_mask_fn"):
        ActionMasker(LegalActionsEnv(), "length")
    with pytest.raises(EnvError, match="ActionMasker"):
        get_action_masks(make_vec_env(CounterEnv))


def test_options_apply_to_one_reset_and_wrappers_forward_the_interface():
    base = make_vec_env(OptionsEnv, 2)
    envs = VecCheckNan(VecScale(base, 2))
    envs.set_options([{"level": 1}, {}])
    envs.reset()
    assert envs.reset_infos == [{"options": {"level": 1}}, {"options": None}]
    envs.step_async([0, 0])
    assert envs.step_wait()[3] == [{"TimeLimit.truncated": False}] * 2
    envs.set_options({"level": 2})
    base.make_adapter().reset(None)  # as in training
    assert envs.reset_infos == [{"options": {"level": 2}}] * 2
    envs.reset()
    assert envs.reset_infos == [{"options": None}] * 2
    assert envs.unwrapped is base and envs.factor == 2 and unwrap_vec_wrapper(envs, VecScale) is envs.venv
    assert not is_vecenv_wrapped(envs, VecNormalize)
    envs.set_attr("new_attribute", 3, indices=1)
    assert base.envs[1].unwrapped.new_attribute == 3 and not envs.has_attr("new_attribute")
    with pytest.raises(EnvError, match="step_async"):
        envs.step_wait()
    with pytest.raises(SettingError, match="a list of 2 dicts"):
        envs.set_options([{}])


def test_the_monitor_of_make_vec_env_keeps_the_fast_paths():
    envs = make_vec_env("CartPole-v1")
    assert is_wrapped(envs.envs[0], gym.wrappers.TimeLimit) and unwrap_wrapper(envs.envs[0], Monitor) is envs.envs[0]
    adapter = make_env_adapter(VecMonitor(envs))
    adapter.reset([0])
    adapter.step([0])
    assert adapter.is_thread_agnostic and adapter.monitor_type is None
    restored = make_env_adapter(make_vec_env("CartPole-v1"))
    restored.reset([1])
    assert restored.restore_state(adapter.get_state(with_envs=True)) and restored.envs[0].current_episode_return == 1
    assert evaluate_policy(RecordingPolicy(), make_vec_env(ArrayReusingEnv))[0] == 6


def test_monitor_records_reset_keywords(tmp_path):
    env = Monitor(OptionsEnv(1), tmp_path, False, ("options",))
    with pytest.raises(EnvError, match="'options'"):
        env.reset()
    env.reset(options="easy")
    with pytest.raises(EnvError, match="allow_early_resets"):
        env.reset(options="easy")
    assert env.step(0)[4]["episode"]["options"] == load_results(tmp_path)["options"][0] == "easy"


def test_frame_stack_and_monitor_work_around_other_wrappers(tmp_path):
    fast = VecFrameStack(make_vec_env(CounterEnv, 2), 2)
    general = VecMonitor(VecFrameStack(VecScale(make_vec_env(CounterEnv, 2)), 2), tmp_path)
    assert general.observation_space == fast.observation_space and make_env_adapter(general).stack_size == 1
    assert_array_equal(general.reset(), fast.reset())
    for _ in range(7):
        (obs, *_, infos), (expected_obs, *_, expected_infos) = general.step([0, 0]), fast.step([0, 0])
        assert_array_equal(obs, expected_obs)
        assert_array_equal(infos[1].get("terminal_observation"), expected_infos[1].get("terminal_observation"))
    assert load_results(tmp_path)[["r", "l"]].to_numpy().tolist() == [[6, 3]] * 4


def test_extract_dict_obs_converts_final_observations_and_keeps_the_masks():
    space = gym.spaces.Dict(board=CounterEnv.observation_space, action_mask=gym.spaces.MultiBinary(2))
    wrapper_kwargs = {"func": lambda obs: {"board": obs, "action_mask": [0, 1]}, "observation_space": space}
    envs = make_vec_env(CounterEnv, wrapper_class=gym.wrappers.TransformObservation, wrapper_kwargs=wrapper_kwargs)
    policy = RecordingPolicy()
    assert evaluate_policy(policy, VecExtractDictObs(envs, "board"), 2)[0] == 6 and policy.masks == [[[0, 1]]] * 6
    with pytest.raises(EnvError, match="key='pieces'"):
        VecExtractDictObs(envs, "pieces")


def test_check_nan_names_the_origin():
    envs = VecCheckNan(VecScale(make_vec_env(CounterEnv), np.nan))
    with pytest.warns(UserWarning, match="reset returned nan in observations") as records:
        envs.reset()
        envs.step([0])
    assert len(records) == 1
    with pytest.raises(ValueError, match="policy returned inf in actions"):
        VecCheckNan(make_vec_env(CounterEnv), raise_exception=True).step([np.inf])


def test_videos_are_recorded_in_a_grid_and_completed_by_close(tmp_path, monkeypatch):
    class RenderingEnv(CounterEnv):
        def render(self):
            return np.full((15, 20, 3), 50 * self.time, np.uint8)

    envs = VecVideoRecorder(make_vec_env(RenderingEnv, 3), tmp_path, lambda step: step % 4 == 0, 2, "clip")
    envs.reset()
    for _ in range(5):
        envs.step([0] * 3)
    envs.close()
    for name, brightness in {"clip-step-0-to-step-2.mp4": [0, 50, 100], "clip-step-4-to-step-6.mp4": [50, 100]}.items():
        with av.open(tmp_path / name) as video:
            frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()])
        assert frames.shape[1:] == (30, 40, 3) and frames[:, 5, 5, 0] == pytest.approx(brightness, abs=5)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SettingError, match="video extra"):
        VecVideoRecorder(envs, tmp_path, bool)


def test_atari_has_a_frame_skip_and_one_env_per_emulator():
    games = make_atari_env("Pong", 2, wrapper_kwargs={"frame_skip": 2, "noop_max": 0}, env_kwargs={"max_frames": 6})
    assert games.env_method("get_action_meanings")[1][:2] == ["NOOP", "FIRE"] and len(games.envs) == 2
    assert "frame skip of 2" in games.envs[0].game.protocol and make_atari.__kwdefaults__["frame_skip"] == 4
    adapter, step_types = make_env_adapter(VecCheckNan(games)), []
    adapter.reset(None)
    for _ in range(4):
        adapter.step([0, 0])
        step_types.append(adapter.step_type[:, 0].tolist())
    assert step_types[2][0] in (TRUNCATED, TERMINAL) and step_types[3] == [ABSENT, FIRST] and adapter.step_count == 6


def test_logger_formats_levels_and_videos(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    formats = [logger.make_output_format(name, tmp_path / "log", "-1") for name in ("csv", "tensorboard")]
    model = QLearning("FrozenLake-v1", seed=0)
    model.set_logger(logger.Logger(None, formats))
    model.learn(100)
    assert model.logger.name_to_value["train/n_updates"] == 100 and (tmp_path / "log/progress-1.csv").read_text()
    model.logger.record("clip", logger.Video(np.random.default_rng(0).random((2, 3, 3, 4, 5)), fps=10))
    model.logger.dump()
    (image,) = EventAccumulator(str(tmp_path / "log")).Reload().Images("clip")
    assert (image.height, image.width, image.encoded_image_string[:3]) == (4, 10, b"GIF")
    model.logger.set_level(logger.WARN)
    model.logger.info("hidden")
    model.logger.warn("shown")
    assert capsys.readouterr().out == "shown\n"
