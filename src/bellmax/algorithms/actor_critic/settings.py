"""The settings of the agents with continuous actions."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bellmax.actors.action_noise import get_noise_settings
from bellmax.errors import SettingError
from bellmax.settings.base import define_setting, validate_learning_rate
from bellmax.settings.network import validate_widths
from bellmax.settings.neural import NeuralSettings
from bellmax.validation import Validator, make_float_validator, make_int_validator, make_setting_error, validate_bool


def _make_vector_validator(validator: Validator) -> Validator:
    """Extend `validator` to accept either a scalar or one value per action dimension."""

    def validate_vector(name: str, value: Any) -> float | tuple[float, ...]:
        numbers = tuple(validator(name, number) for number in np.array(value, object).ravel())
        return numbers[0] if len(numbers) == 1 else numbers

    return validate_vector


_validate_sigma = _make_vector_validator(make_float_validator(0))
_validate_offset = _make_vector_validator(make_float_validator())


def _validate_ent_coef(name: str, value: Any) -> float | str:
    if value is None or value == "auto":
        return "auto"
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and value.startswith("auto_"):
            return f"auto_{make_float_validator(0, exclude_low=True)(name, float(value.removeprefix('auto_')))}"
        return make_float_validator(0)(name, value)
    raise make_setting_error(name, "'auto', 'auto_<initial value>', or a non-negative number", value)


def _validate_target_entropy(name: str, value: Any) -> float | None:
    return None if value is None or value == "auto" else make_float_validator()(name, value)


class ActorCriticSettings(NeuralSettings):
    """The settings of DDPG, TD3, SAC and TQC."""

    family_name = "DDPG, TD3 and SAC"
    unsupported_settings: ClassVar[dict[str, Any]] = NeuralSettings.unsupported_settings | {
        "share_features_extractor": ((True,), "The actor always shares the critics' torso."),
    }

    max_grad_norm: float | None = define_setting(None, make_float_validator(0, exclude_low=True))
    n_critics: int = define_setting(1, make_int_validator(1, 16), fixed=True, nested=True)
    policy_delay: int = define_setting(1, make_int_validator(1))
    target_policy_noise: float = define_setting(0.0, make_float_validator(0))
    target_noise_clip: float = define_setting(0.5, make_float_validator(0))
    soft: bool = define_setting(False, validate_bool, fixed=True)
    ent_coef: float | str = define_setting("auto", _validate_ent_coef, fixed=True)
    target_entropy: float | None = define_setting(None, _validate_target_entropy)
    n_quantiles: int | None = define_setting(None, make_int_validator(1, 256), fixed=True, nested=True)
    top_quantiles_to_drop_per_net: int = define_setting(2, make_int_validator(0))

    actor_learning_rate: float | tuple[float, ...] | None = define_setting(None, validate_learning_rate)
    critic_weight_decay: float = define_setting(0.0, make_float_validator(0))
    critic_net_arch: tuple[int, ...] | None = define_setting(None, validate_widths, fixed=True, nested=True)
    action_layer: int = define_setting(0, make_int_validator(0), fixed=True)

    action_noise_sigma: float | tuple[float, ...] | None = define_setting(None, _validate_sigma)
    action_noise_mean: float | tuple[float, ...] = define_setting(0.0, _validate_offset)
    action_noise_theta: float = define_setting(1.0, make_float_validator(0))
    action_noise_dt: float = define_setting(1.0, make_float_validator(0, exclude_low=True))
    action_noise_initial: float | tuple[float, ...] = define_setting(0.0, _validate_offset)

    use_sde: bool = define_setting(False, validate_bool, fixed=True)
    sde_sample_freq: int = define_setting(-1, make_int_validator(-1))
    use_sde_at_warmup: bool = define_setting(False, validate_bool)
    log_std_init: float = define_setting(-3.0, make_float_validator(-20, 20), fixed=True, nested=True)
    use_expln: bool = define_setting(False, validate_bool, fixed=True, nested=True)
    clip_mean: float = define_setting(2.0, make_float_validator(0), fixed=True, nested=True)

    def check_conflicts(self) -> None:
        if self.use_sde and not self.soft:
            raise SettingError(
                "use_sde needs SAC's stochastic actor. In DDPG and TD3, use OrnsteinUhlenbeckActionNoise."
            )
        if not self.soft and (self.ent_coef, self.target_entropy) != ("auto", None):
            raise SettingError("ent_coef and target_entropy are settings of SAC.")
        if self.n_quantiles and (drop_count := self.top_quantiles_to_drop_per_net) >= self.n_quantiles:
            raise make_setting_error(
                "top_quantiles_to_drop_per_net", f"below n_quantiles={self.n_quantiles}", drop_count
            )
        if (decay := self.action_noise_theta * self.action_noise_dt) >= 2:
            raise make_setting_error("action_noise_theta * action_noise_dt", "below 2, or the noise diverges", decay)
        if self.critic_net_arch is not None and self.action_layer >= len(self.critic_net_arch):
            values = f"action_layer={self.action_layer} and critic_net_arch={list(self.critic_net_arch)}"
            raise SettingError(f"The critic needs a hidden layer that takes the action as input, but {values}.")
        super().check_conflicts()

    @classmethod
    def _expand_keywords(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        if isinstance(net_arch := keywords.get("net_arch"), Mapping):
            if set(net_arch) != {"pi", "qf"}:
                raise make_setting_error("net_arch", "a list of widths, or a dict with the keys pi and qf", net_arch)
            keywords |= {"net_arch": net_arch["pi"], "critic_net_arch": net_arch["qf"]}
        noise = keywords.pop("action_noise", None)
        return keywords if noise is None else keywords | get_noise_settings(noise)


class CrossQSettings(ActorCriticSettings):
    family_name = "CrossQ"

    batch_norm: bool = define_setting(True, validate_bool, fixed=True, nested=True)
    batch_norm_momentum: float = define_setting(0.01, make_float_validator(0, 1, exclude_low=True), nested=True)
    batch_norm_eps: float = define_setting(1e-3, make_float_validator(0, 1, exclude_low=True), nested=True)
    renorm_warmup_steps: int = define_setting(100_000, make_int_validator(0, 2**29), nested=True)

    def check_conflicts(self) -> None:
        for name in ("tau", "target_update_interval", "n_quantiles"):
            if getattr(self, name) is not None:
                raise SettingError(f"{name} does not apply to CrossQ, which has scalar critics and no target network.")
        super().check_conflicts()
