"""The settings of the agents with discrete actions."""

from typing import Any, ClassVar

from bellmax.errors import SettingError
from bellmax.settings.base import define_setting
from bellmax.settings.neural import NeuralSettings
from bellmax.validation import make_choice_validator, make_float_validator, make_int_validator, validate_bool

_DISTRIBUTIONS = "categorical", "quantile", "implicit"


class DiscreteSettings(NeuralSettings):
    """The settings of a neural agent with discrete actions and epsilon-greedy exploration."""

    family_name = "this agent"
    unsupported_settings: ClassVar[dict[str, Any]] = NeuralSettings.unsupported_settings | {
        "action_noise": ((None,), "It needs continuous actions. Use noisy=True or the exploration settings."),
    }

    target_network: bool = define_setting(True, validate_bool, fixed=True)
    use_action_masks: bool = define_setting(True, validate_bool)
    exploration_fraction: float = define_setting(0.1, make_float_validator(0, 1))
    exploration_initial_eps: float = define_setting(1.0, make_float_validator(0, 1))
    exploration_final_eps: float | None = define_setting(None, make_float_validator(0, 1))

    def check_conflicts(self) -> None:
        if not self.target_network and (self.tau, self.target_update_interval) != (None, None):
            raise SettingError("tau and target_update_interval need target_network=True.")
        super().check_conflicts()


class DQNSettings(DiscreteSettings):
    """The settings of the DQN family, PQN and NFQ."""

    family_name = "the DQN family"

    double: bool = define_setting(True, validate_bool)
    dueling: bool = define_setting(True, validate_bool, fixed=True)
    noisy: bool = define_setting(False, validate_bool, fixed=True)
    munchausen: bool = define_setting(False, validate_bool, fixed=True)
    distribution: str | None = define_setting(None, make_choice_validator(*_DISTRIBUTIONS), fixed=True)
    fitted: bool = define_setting(False, validate_bool)
    q_lambda: float | None = define_setting(None, make_float_validator(0, 1))
    n_epochs: int | None = define_setting(None, make_int_validator(1, 1000))

    noise_sigma: float = define_setting(0.5, make_float_validator(0, exclude_low=True))

    n_atoms: int = define_setting(51, make_int_validator(2, 1001), fixed=True)
    v_min: float | None = define_setting(None, make_float_validator(), fixed=True)
    v_max: float | None = define_setting(None, make_float_validator(), fixed=True)
    n_quantiles: int | None = define_setting(None, make_int_validator(1, 1001), fixed=True, nested=True)
    munchausen_alpha: float = define_setting(0.9, make_float_validator(0, 0.999), fixed=True)
    munchausen_tau: float = define_setting(0.03, make_float_validator(0, exclude_low=True), fixed=True)
    separate_streams: bool = define_setting(False, validate_bool, fixed=True)
    shared_bias: bool = define_setting(False, validate_bool, fixed=True)

    def check_conflicts(self) -> None:
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise SettingError(f"v_min must be below v_max, but they are {self.v_min} and {self.v_max}.")
        if self.distribution != "categorical" and (self.v_min, self.v_max) != (None, None):
            raise SettingError(f"v_min and v_max need distribution='categorical', not {self.distribution!r}.")
        if self.distribution not in ("quantile", "implicit") and self.n_quantiles is not None:
            raise SettingError(f"n_quantiles needs distribution='quantile' or 'implicit', not {self.distribution!r}.")
        self._check_lambda_conflicts()
        if self.fitted and not (self.replay and self.target_network):
            raise SettingError("fitted=True needs replay=True and target_network=True.")
        super().check_conflicts()

    def _check_lambda_conflicts(self) -> None:
        if self.q_lambda is None:
            if self.n_epochs is not None:
                raise SettingError(f"n_epochs={self.n_epochs} is a setting of PQN. With replay, use gradient_steps.")
            return
        for name in ("replay", "target_network", "double", "distribution", "munchausen"):
            if getattr(self, name):
                raise SettingError(f"{name}={getattr(self, name)!r} does not combine with PQN's q_lambda. Use DQN.")
        if self.n_steps not in (None, 1):
            raise SettingError(f"PQN uses q_lambda, not n_steps={self.n_steps}. train_freq is its rollout length.")
        if self.gradient_steps == -1:
            raise SettingError("PQN does not support gradient_steps=-1. Set a positive value, or n_epochs.")
