"""The settings of the policy-gradient algorithms. docs/settings.md describes each field."""

from collections.abc import Mapping
from typing import Any, ClassVar

from bellmax.errors import SettingError
from bellmax.settings.base import define_setting, validate_schedule
from bellmax.settings.network import NetworkSettings, validate_activation, validate_widths
from bellmax.validation import (
    make_choice_validator,
    make_float_validator,
    make_int_validator,
    make_optional,
    make_setting_error,
    validate_bool,
)

_validate_size = make_int_validator(1, 2**24)
_validate_positive = make_float_validator(0, exclude_low=True)
_SDE_DEFAULTS = {"sde_sample_freq": -1, "full_std": True, "use_expln": False, "squash_output": False}


def _validate_sample_freq(name: str, value: Any) -> int:
    return make_int_validator(-1)(name, value) or -1


class PolicyGradientSettings(NetworkSettings):
    """The settings of every on-policy agent. `n_steps` is the rollout's length per env, as in Stable-Baselines3."""

    unsupported_settings: ClassVar[dict[str, Any]] = NetworkSettings.unsupported_settings | {
        "rollout_buffer_class": ((None,), "The rollout is stored inside the compiled loop."),
        "rollout_buffer_kwargs": ((None, {}), "The rollout is stored inside the compiled loop."),
    }
    replay: ClassVar[bool] = False
    learning_starts: ClassVar[int] = 0

    n_steps: int | None = define_setting(None, _validate_size)
    gae_lambda: float = define_setting(0.95, make_float_validator(0, 1))
    normalize_advantage: bool = define_setting(True, validate_bool)
    use_action_masks: bool | None = define_setting(None, validate_bool)
    max_grad_norm: float | None = define_setting(0.5, make_optional(_validate_positive))
    adam_epsilon: float = define_setting(1e-5, make_float_validator(0, 1, exclude_low=True))

    layer_norm: bool = define_setting(False, validate_bool, fixed=True)
    activation_fn: str = define_setting("tanh", validate_activation, fixed=True, nested=True)
    critic_net_arch: tuple[int, ...] | None = define_setting(None, validate_widths, fixed=True, nested=True)
    share_features_extractor: bool = define_setting(True, validate_bool, fixed=True, nested=True)
    ortho_init: bool = define_setting(True, validate_bool, nested=True)
    log_std_init: float | None = define_setting(None, make_float_validator(-20, 20), nested=True)

    use_sde: bool = define_setting(False, validate_bool, fixed=True)
    sde_sample_freq: int = define_setting(-1, _validate_sample_freq)
    full_std: bool = define_setting(True, validate_bool, fixed=True, nested=True)
    use_expln: bool = define_setting(False, validate_bool, fixed=True, nested=True)
    squash_output: bool = define_setting(False, validate_bool, fixed=True, nested=True)

    @property
    def train_freq(self) -> Any:
        """The vector steps between update phases."""
        return self.n_steps

    @property
    def batch_size(self) -> Any:
        """The transitions per gradient step: by default, the whole rollout."""
        return self.train_freq * (self.n_envs or 1)

    @property
    def epoch_count(self) -> int:
        return 1

    @property
    def gradient_steps(self) -> int:
        """The gradient steps per rollout."""
        return self.epoch_count * -(-self.train_freq * (self.n_envs or 1) // self.batch_size)

    def check_conflicts(self) -> None:
        super().check_conflicts()
        for name, default in _SDE_DEFAULTS.items():
            if not self.use_sde and getattr(self, name) != default:
                raise SettingError(f"{name}={getattr(self, name)} needs use_sde=True.")

    @classmethod
    def _expand_keywords(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        if isinstance(net_arch := keywords.get("net_arch"), Mapping):
            if not set(net_arch) <= {"pi", "vf"}:
                raise make_setting_error("net_arch", "a list of widths, or a dict with the keys pi and vf", net_arch)
            keywords |= {"net_arch": net_arch.get("pi", ()), "critic_net_arch": net_arch.get("vf", ())}
        return super()._expand_keywords(keywords)


class JointLossSettings(PolicyGradientSettings):
    """The settings of the agents that minimize one sum of the policy's, the entropy's and the critic's losses."""

    ent_coef: float = define_setting(0.0, make_float_validator())
    vf_coef: float = define_setting(0.5, make_float_validator(0))


class PPOSettings(JointLossSettings):
    family_name = "PPO"

    batch_size: int | None = define_setting(None, _validate_size)
    n_epochs: int = define_setting(10, make_int_validator(1, 1000))
    clip_range: float | tuple[float, ...] = define_setting(0.2, validate_schedule)
    clip_range_vf: float | tuple[float, ...] | None = define_setting(None, validate_schedule)
    target_kl: float | None = define_setting(None, _validate_positive)

    @property
    def epoch_count(self) -> int:
        return self.n_epochs


class A2CSettings(JointLossSettings):
    family_name = "A2C, A3C and ActorCritic"

    gae_lambda: float = define_setting(1.0, make_float_validator(0, 1))
    normalize_advantage: bool = define_setting(False, validate_bool)
    optimizer: Any = define_setting(None, make_choice_validator("adam", "rmsprop"), fixed=True)
    rms_prop_eps: float = define_setting(1e-5, make_float_validator(0, 1, exclude_low=True))

    @classmethod
    def _expand_keywords(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        use_rms_prop = keywords.pop("use_rms_prop", None)
        if use_rms_prop is not None and not keywords.get("optimizer_class"):
            keywords["optimizer"] = "rmsprop" if validate_bool("use_rms_prop", use_rms_prop) else "adam"
        return super()._expand_keywords(keywords)


class REINFORCESettings(JointLossSettings):
    family_name = "REINFORCE"

    use_baseline: bool = define_setting(True, validate_bool, fixed=True)
    n_episodes: int | None = define_setting(None, make_int_validator(1))
    gae_lambda: float = define_setting(1.0, make_float_validator(1, 1))
    normalize_advantage: bool = define_setting(False, validate_bool)
    max_grad_norm: float | None = define_setting(None, _validate_positive)

    def check_conflicts(self) -> None:
        super().check_conflicts()
        if self.n_actors:
            raise SettingError(f"REINFORCE does not support n_actors={self.n_actors}. Use n_workers, or PPO.")


class TRPOSettings(PolicyGradientSettings):
    family_name = "TRPO"

    batch_size: int | None = define_setting(None, _validate_size)
    n_critic_updates: int = define_setting(10, make_int_validator(1, 1000))
    target_kl: float = define_setting(0.01, _validate_positive)
    cg_max_steps: int = define_setting(15, make_int_validator(1))
    cg_damping: float = define_setting(0.1, make_float_validator(0))
    line_search_shrinking_factor: float = define_setting(0.8, make_float_validator(0, 1, exclude_low=True))
    line_search_max_iter: int = define_setting(10, make_int_validator(1))
    sub_sampling_factor: int = define_setting(1, make_int_validator(1))
    max_grad_norm: float | None = define_setting(None, _validate_positive)

    @property
    def epoch_count(self) -> int:
        return self.n_critic_updates
