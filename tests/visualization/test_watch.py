import sys
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pygame
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete
from numpy.testing import assert_allclose
from PIL import Image, ImageSequence

from bellmax import PPO, REINFORCE, QLearning, evaluate_policy, load, make_atari, watch
from bellmax.errors import EnvError
from bellmax.visualization.canvas import Canvas
from bellmax.visualization.charts import Bar, Chart, ChartBuilder

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAKE_RUN = str(FIXTURES / "format-3-table")


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


class NonRenderingEnv(gym.Env):
    observation_space, action_space = Discrete(6), Discrete(3)
    length = 5

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time % 6, 1.0, self.time == self.length, False, {}


class RenderingEnv(NonRenderingEnv):
    """Renders a uniform frame whose gray level is 40 times the observation."""

    def __init__(self, render_mode=None, fps=30, length=5):
        self.render_mode, self.metadata, self.length = render_mode, {"render_fps": fps}, length

    def render(self):
        return np.full((133, 201, 3), 40 * (self.time % 6), np.uint8)


class FixedValueModel:
    """A stub agent with constant Q-values."""

    def __init__(self, action_space, values):
        self.action_space, self.q_values = action_space, lambda obs: np.array([values], float)


@pytest.fixture(scope="module")
def tabular_model():
    return QLearning(RenderingEnv, seed=0)


@pytest.fixture
def charts(monkeypatch):
    drawn_charts, draw_frame = [], Canvas.draw_frame
    monkeypatch.setattr(Canvas, "draw_frame", lambda *args: drawn_charts.append(args[-1]) or draw_frame(*args))
    return drawn_charts


@pytest.mark.parametrize(("fps", "steps", "expected_fps"), [(30, [0, 1, 2, 3, 4, 5], 30), (100, [0, 2, 4, 5], 50)])
def test_a_gif_has_each_state_and_the_final_one_at_the_envs_frame_rate(
    tabular_model, fps, steps, expected_fps, tmp_path
):
    result = watch(tabular_model, RenderingEnv, tmp_path / "a.gif", 2, env_kwargs={"fps": fps})
    assert result.returns == [5, 5]
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [
            (image.convert("L").getpixel((9, 99)), image.info["duration"]) for image in ImageSequence.Iterator(gif)
        ]
    gray_levels, durations = zip(*frames, strict=True)
    assert_allclose(gray_levels, 40 * np.array(steps * 2), atol=2)
    assert sum(durations) == 1000 * len(frames) / expected_fps


def test_an_mp4_has_each_state_at_the_envs_frame_rate(tabular_model, tmp_path):
    watch(tabular_model, RenderingEnv, tmp_path / "a.MP4", env_kwargs={"fps": 12.5})
    with av.open(tmp_path / "a.MP4") as video:
        assert video.streams.video[0].average_rate == 12.5
        gray_levels = [frame.to_ndarray(format="rgb24")[99, 9, 0] for frame in video.decode(video=0)]
    assert_allclose(gray_levels, 40 * np.arange(6), atol=4)


def test_the_command_plays_the_episode_that_eval_does(bellmax, charts):
    output = bellmax("watch", LAKE_RUN, "--out", "a.gif", "--seed", "3", "--env-arg", "success_rate=0.5")
    result = evaluate_policy(load(LAKE_RUN), "FrozenLake-v1", 1, seed=3, env_kwargs={"success_rate": 0.5})
    assert f"return {result.returns[0]:g} in {result.lengths[0]} steps" in output and "Wrote a.gif" in output
    assert len(charts) == result.lengths[0] + 1
    assert [(bar.name, bar.value) for bar in charts[0].bars] == list(
        zip(["left", "down", "right", "up"], load(LAKE_RUN).q_values(0), strict=True)
    )


def test_masked_actions_are_shown_and_never_chosen(charts, tmp_path):
    model, env = QLearning("Taxi-v4", seed=0), gym.make("Taxi-v4", render_mode="rgb_array")
    watch(model, env, tmp_path / "a.gif", seed=0, max_episode_steps=1)
    (chart,) = charts
    (chosen,) = (bar for bar in chart.bars if bar.is_chosen)
    assert chosen.value == 0 and [bar.value for bar in chart.bars].count(-np.inf) >= 2


def test_a_continuous_agent_shows_its_action_and_the_critics_value():
    model, obs = load(FIXTURES / "format-2"), np.float32([[1, 0, 0.5]])
    value, torque = ChartBuilder(model, gym.make("Pendulum-v1")).make_chart(obs, np.float32([[-1]]), {}).bars
    assert value.value == model.q_values(obs)[0]
    assert (torque.value, torque.span) == (-1, (0.25, 0.5))


def test_a_policy_gradient_agent_shows_the_state_value_and_the_probabilities_of_legal_actions(charts, tmp_path):
    model, env = PPO("LinearPolicy", "Taxi-v4", n_envs=1, seed=0), gym.make("Taxi-v4", render_mode="rgb_array")
    watch(model, env, tmp_path / "a.gif", seed=0, max_episode_steps=1)
    obs = env.unwrapped.s  # the greedy action may have changed the state, so chart the current one
    mask = env.unwrapped.action_mask(obs)[None].astype(bool)
    action, builder = model.predict([obs], action_masks=mask)[0], ChartBuilder(model, env)
    value, *bars = builder.make_chart(np.array([obs]), action, {"action_masks": mask}).bars
    assert (value.name, value.value) == ("V(s)", model.predict_values(obs))
    assert_allclose([bar.value for bar in bars], model.action_probabilities([obs], action_masks=mask)[0], atol=1e-4)
    assert [bar.span[1] > 0 for bar in bars] == mask[0].tolist()
    assert [bar.is_chosen for bar in bars].index(True) == action[0]
    assert len(charts[0].bars) == builder.bar_count == 7 and charts[0].title.startswith("Probabilities; V(s) from")
    assert sum(bar.value == 0 for bar in charts[0].bars) >= 2


@pytest.mark.parametrize(("use_baseline", "names"), [(True, ["V(s)", "action 0"]), (False, ["action 0"])])
def test_a_gaussian_policy_shows_its_mean_action_and_any_state_value(use_baseline, names):
    model, obs = REINFORCE("LinearPolicy", "Pendulum-v1", use_baseline=use_baseline), np.float32([[1, 0, 0.5]])
    chart = ChartBuilder(model, gym.make("Pendulum-v1")).make_chart(obs, np.float32([[-1]]), {})
    assert [bar.name for bar in chart.bars] == names and ("V(s)" in chart.title) == use_baseline
    assert (chart.bars[-1].value, chart.bars[-1].span) == (-1, (0.25, 0.5))


def test_atari_actions_are_named_and_large_action_spaces_show_the_top_values():
    pong = make_atari("pong")
    bars = (
        ChartBuilder(FixedValueModel(pong.action_space, [1, 2, 5, 3, 1, 1]), pong)
        .make_chart(None, np.array([2]), {})
        .bars
    )
    assert bars[1:3] == [Bar("FIRE", 2, (0, 0.25)), Bar("RIGHT", 5, (0, 1), True)]
    values = np.arange(40).reshape(2, 20)
    chart = ChartBuilder(FixedValueModel(MultiDiscrete([20, 20], start=[1, 0]), values), NonRenderingEnv()).make_chart(
        None, np.array([[20, 19]]), {}
    )
    assert [bar.value for bar in chart.bars] == [19, *range(23, 40)] and "18 of 40" in chart.title
    assert [bar.name for bar in chart.bars if bar.is_chosen] == ["action 0 = 20", "action 1 = 19"]


def test_bar_area_is_proportional_to_its_span_and_zero_if_masked():
    def count_bar_pixels(bar):
        pixels = np.asarray(Canvas(None, 1).draw_frame(None, "", Chart("", [bar])), int)
        return (pixels[..., 2] - pixels[..., 0] > 80).sum()

    half, full, masked = map(count_bar_pixels, (Bar("a", 1, (0, 0.5)), Bar("a", 1, (0, 1)), Bar("a", -np.inf, (0, 1))))
    assert full == pytest.approx(2 * half, rel=0.05) and half > masked == 0


def test_an_env_that_cannot_render_shows_the_values_alone(tabular_model, tmp_path):
    with pytest.warns(UserWarning, match="cannot render"):
        watch(tabular_model, NonRenderingEnv, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 6


def test_a_non_terminating_episode_is_truncated(tabular_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Canvas, "draw_frame", lambda *_: Image.new("RGB", (2, 2)))
    result = watch(tabular_model, RenderingEnv, tmp_path / "a.gif", env_kwargs={"length": None})
    assert (result.lengths, result.capped) == ([1000], 1)


def test_closing_the_window_stops_playback(tabular_model, charts, monkeypatch):
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")
    monkeypatch.setattr(pygame.event, "get", lambda: [pygame.Event(pygame.QUIT)] * (len(charts) == 3))
    assert watch(tabular_model, RenderingEnv) is None and len(charts) == 3


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_a_failure_keeps_the_previous_video(tabular_model, name, tmp_path):
    class FailingEnv(RenderingEnv):
        def step(self, action):
            raise KeyError("step failed")

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyError):
        watch(tabular_model, FailingEnv, tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_invalid_arguments_are_reported_and_create_no_file(bellmax, tabular_model, monkeypatch):
    assert "no display" in bellmax("watch", LAKE_RUN, status=2)
    assert ".gif or .mp4" in bellmax("watch", LAKE_RUN, "--out", "a.avi", status=2)
    assert "was built for" in bellmax("watch", LAKE_RUN, "--out", "a.gif", "--env", "Taxi-v4", status=2)
    assert "colour" in bellmax("watch", LAKE_RUN, "--out", "a.gif", "--env-arg", "colour=1", status=2)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install '.[video]'" in bellmax("watch", LAKE_RUN, "--out", "a.mp4", status=2)
    with pytest.raises(EnvError, match="one Gymnasium env"):
        watch(tabular_model, gym.vector.SyncVectorEnv([RenderingEnv] * 2), "a.gif")
    assert list(Path().iterdir()) == []
