"""The settings of the off-policy agents with a network."""

from typing import Any, ClassVar

from bellmax.errors import SettingError
from bellmax.settings.base import define_setting
from bellmax.settings.network import NetworkSettings
from bellmax.validation import (
    is_sequence,
    make_choice_validator,
    make_float_validator,
    make_int_validator,
    make_setting_error,
    validate_bool,
)


def _validate_train_freq(name: str, value: Any) -> int | tuple[int, str]:
    if not is_sequence(value):
        return make_int_validator(1, 2**20)(name, value)
    if len(value) != 2:
        raise make_setting_error(name, "a number of steps, (n, 'step') or (n, 'episode')", value)
    count = make_int_validator(1, 2**20)(name, value[0])
    unit = make_choice_validator("step", "episode")(f"{name} unit", value[1])
    return count if unit == "step" else (count, unit)


def _validate_gradient_steps(name: str, value: Any) -> int:
    if value == 0:
        raise make_setting_error(name, "at least 1, or -1 for one update per transition", value)
    return make_int_validator(-1)(name, value)


class NeuralSettings(NetworkSettings):
    """The settings of every off-policy agent with a network. docs/settings.md describes each field."""

    unsupported_settings: ClassVar[dict[str, Any]] = NetworkSettings.unsupported_settings | {
        "optimize_memory_usage": ((False, True), ""),
        "replay_buffer_class": ((None,), "Use prioritized=True or n_steps for another sampling method."),
        "replay_buffer_kwargs": ((None, {}), "Use prioritized=True or n_steps for another sampling method."),
    }

    prioritized: bool | None = define_setting(None, validate_bool)
    n_steps: int | None = define_setting(None, make_int_validator(1, 256))
    replay: bool = define_setting(True, validate_bool)

    batch_size: int | None = define_setting(None, make_int_validator(1, 2**20))
    buffer_size: int | None = define_setting(None, make_int_validator(1))
    learning_starts: int | None = define_setting(None, make_int_validator(0))
    train_freq: int | tuple[int, str] | None = define_setting(None, _validate_train_freq)
    gradient_steps: int | None = define_setting(None, _validate_gradient_steps)
    tau: float | None = define_setting(None, make_float_validator(0, 1, exclude_low=True))
    target_update_interval: int | None = define_setting(None, make_int_validator(1))
    loss: str = define_setting("squared", make_choice_validator("squared", "huber"))
    rmsprop_epsilon: float = define_setting(0.01 / 32**2, make_float_validator(0, 1, exclude_low=True))
    exploration_repeat: int = define_setting(1, make_int_validator(1))
    priority_alpha: float = define_setting(0.5, make_float_validator(0, 1))
    priority_beta: float = define_setting(0.4, make_float_validator(0, 1))

    def check_conflicts(self) -> None:
        super().check_conflicts()
        if self.prioritized and not self.replay:
            raise SettingError("prioritized=True needs replay=True.")
        if self.n_actors and not self.replay:
            raise SettingError(f"n_actors={self.n_actors} needs a replay buffer, but replay=False. Use n_workers.")
        if not self.replay and isinstance(self.train_freq, tuple):
            raise SettingError(f"With replay=False, train_freq must count steps, but is {self.train_freq}.")
        if self.replay and self.buffer_size is not None and self.buffer_size < (self.n_steps or 1) * (self.n_envs or 1):
            raise make_setting_error("buffer_size", "at least n_steps times n_envs", self.buffer_size)
