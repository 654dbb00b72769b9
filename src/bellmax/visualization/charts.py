"""Builds the bar chart of values or action probabilities that is shown beside each frame."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from bellmax.envs.actions import BoxCodec, make_action_codec

MAX_BARS = 18  # the size of Atari's full action set
_AXIS_DECAY = 0.05  # the fraction of the unused axis range that is removed per frame
_ACTION_NAMES = {
    "Acrobot": ("torque -1", "torque 0", "torque +1"),
    "Blackjack": ("stick", "hit"),
    "CartPole": ("left", "right"),
    "CliffWalking": ("up", "right", "down", "left"),
    "CliffWalkingSlippery": ("up", "right", "down", "left"),
    "FrozenLake": ("left", "down", "right", "up"),
    "FrozenLake8x8": ("left", "down", "right", "up"),
    "LunarLander": ("nothing", "left engine", "main engine", "right engine"),
    "MountainCar": ("left", "coast", "right"),
    "Taxi": ("south", "north", "east", "west", "pick up", "drop off"),
}


class Bar(NamedTuple):
    name: str
    value: float  # -inf for a masked action
    span: tuple[float, float]  # start and end, as fractions of the full width
    is_chosen: bool = False


class Chart(NamedTuple):
    title: str
    bars: list[Bar]


class ChartBuilder:
    """Builds charts whose axis tracks the range of recent Q-values, because action gaps are small relative to Q.

    For an agent with `predict_values`, that axis is for V(s), and action probabilities have an axis from 0 to 1.
    """

    def __init__(self, model: Any, env: gym.Env) -> None:
        self._model, self._codec = model, make_action_codec(model.action_space)
        self._low, self._high = np.inf, -np.inf
        self._is_policy_gradient = hasattr(model, "predict_values")
        self._has_state_value = self._is_policy_gradient and getattr(model, "use_baseline", True)
        if isinstance(self._codec, BoxCodec):
            self.bar_count = min(len(self._codec.low) + 1, MAX_BARS)
        else:
            self._names = _get_action_names(self._codec, env)
            self.bar_count = min(len(self._names), MAX_BARS) + self._has_state_value

    def make_chart(self, obs: Any, action: np.ndarray, masks: dict[str, Any]) -> Chart:
        """Return the chart for one step. `obs`, `action` and the arrays in `masks` have a batch size of 1."""
        has_values = self._is_policy_gradient or hasattr(self._model, "q_values")
        if not has_values or getattr(self._model, "is_recurrent", False):
            return Chart(f"Action {np.round(action[0], 3)}", [])
        if self._is_policy_gradient:
            return self._make_policy_chart(obs, action, masks)
        values = self._model.q_values(obs, **masks)[0]
        axis = self._update_axis(values)
        if isinstance(self._codec, BoxCodec):
            bars = [self._make_bar("value", values, False), *self._make_action_bars(action)]
            return Chart(f"Critic's value, {axis}", bars[:MAX_BARS])
        title, shown = self._select_actions("Q-values", values, action)
        bars = [self._make_bar(self._names[index], values[index], is_chosen) for index, is_chosen in shown.items()]
        return Chart(f"{title}, {axis}", bars)

    def _make_policy_chart(self, obs: Any, action: np.ndarray, masks: dict[str, Any]) -> Chart:
        bars, suffix = [], ""
        if self._has_state_value:
            value = self._model.predict_values(obs)[0]
            suffix = f"; V(s) {self._update_axis(value)}"
            bars.append(self._make_bar("V(s)", value, False))
        if isinstance(self._codec, BoxCodec):
            return Chart(f"Mean action{suffix}", [*bars, *self._make_action_bars(action)][:MAX_BARS])
        probabilities = self._model.action_probabilities(obs, **masks)[0]
        title, shown = self._select_actions("Probabilities", probabilities, action)
        for index, is_chosen in shown.items():
            probability = float(probabilities[index])
            bars.append(Bar(self._names[index], round(probability, 4), (0, probability), is_chosen))
        return Chart(title + suffix, bars)

    def _make_action_bars(self, action: np.ndarray) -> list[Bar]:
        """Return a bar for each dimension of a continuous `action`, from the middle of its bounds."""
        assert isinstance(self._codec, BoxCodec)
        normalized = self._codec.from_env(action, (1,))[0].tolist()
        return [
            Bar(f"action {index}", value, (min(0.5, (1 + unit) / 2), max(0.5, (1 + unit) / 2)), True)
            for index, (value, unit) in enumerate(zip(action.ravel().tolist(), normalized, strict=True))
        ]

    def _select_actions(self, title: str, scores: np.ndarray, action: np.ndarray) -> tuple[str, dict[Any, bool]]:
        """Return the title, and map the indices of the `MAX_BARS` best `scores` to whether `action` selects them."""
        assert not isinstance(self._codec, BoxCodec)
        indices = self._codec.from_env(action)[0]
        selected = set(enumerate(indices.tolist())) if np.ndim(indices) else {(int(indices),)}
        best = sorted(self._names, key=lambda index: (index not in selected, -scores[index]))[:MAX_BARS]
        title = title if len(best) == len(self._names) else f"Best {len(best)} of {len(self._names)}"
        return title, {index: index in selected for index in sorted(best)}

    def _update_axis(self, values: np.ndarray) -> str:
        """Extend the axis to the finite `values`, and return the text of its limits."""
        if (values := values[np.isfinite(values)]).size:
            low, high = float(values.min()), float(values.max())
            self._low = low - (1 - _AXIS_DECAY) * max(low - self._low, 0)
            self._high = high + (1 - _AXIS_DECAY) * max(self._high - high, 0)
        return f"from {self._low:.4g} to {self._high:.4g}"

    def _make_bar(self, name: str, value: Any, is_chosen: bool) -> Bar:
        length = self._high - self._low
        fraction = (value - self._low) / length if length > 0 and np.isfinite(value) else 0.5
        return Bar(name, float(value), (0, float(fraction)), is_chosen)


def _get_action_names(codec: Any, env: gym.Env) -> dict[tuple[int, ...], str]:
    """Map each index into the output of `q_values` to the action's display name."""
    if codec.action_layout.is_branched:
        return {
            (branch, index): f"action {branch} = {choice}"
            for branch, choices in enumerate(codec.ranges)
            for index, choice in enumerate(choices)
        }
    names = [str(action) for action in codec.to_env(np.arange(*codec.action_layout.shape)).tolist()]
    if env.has_wrapper_attr("get_action_meanings"):
        meanings = env.get_wrapper_attr("get_action_meanings")()
    else:
        meanings = _ACTION_NAMES.get(env.spec.id.partition("-v")[0] if env.spec else "", ())
    return {(index,): str(name) for index, name in enumerate(meanings if len(meanings) == len(names) else names)}
