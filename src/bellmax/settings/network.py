"""The settings of every agent with a network."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

from bellmax.errors import SettingError
from bellmax.networks.torsos import TORSO_SPECS
from bellmax.settings.base import Settings, define_setting
from bellmax.validation import (
    is_sequence,
    make_choice_validator,
    make_float_validator,
    make_int_validator,
    make_optional,
    make_setting_error,
    validate_bool,
    validate_n_threads,
)

_ACTIVATIONS = ("relu", "tanh", "elu", "gelu", "silu", "leaky_relu", "sigmoid")


def validate_widths(name: str, value: Any) -> tuple[int, ...]:
    if is_sequence(value) and any(isinstance(width, Mapping) for width in value):
        raise SettingError(f"{name}={value!r} is not supported. Pass the dict without the list.")
    if not is_sequence(value):
        raise make_setting_error(name, "a list of layer widths, such as [64, 64]", value)
    return tuple(make_int_validator(1, 2**16)(f"Each width in {name}", width) for width in value)


def validate_activation(name: str, value: Any) -> str:
    # Matched by name, so that torch.nn.ReLU and jax.nn.relu both work.
    activation_name = str(getattr(value, "__name__", value)).lower().replace("leakyrelu", "leaky_relu")
    return make_choice_validator(*_ACTIVATIONS)(name, activation_name)


def _validate_optimizer_class(name: str, value: Any) -> str:
    """Return the name of an Optax optimizer. A saved model stores only that name, so it cannot name other code."""
    import optax

    functions = inspect.getmembers(optax, inspect.isfunction)
    optimizers = [key for key, func in functions if [*inspect.signature(func).parameters][:1] == ["learning_rate"]]
    return make_choice_validator(*optimizers)(name, str(getattr(value, "__name__", value)).lower())


def _validate_optimizer_kwargs(name: str, value: Any) -> tuple[tuple[str, Any], ...] | None:
    with contextlib.suppress(TypeError, ValueError):
        if all(isinstance(argument, int | float) for argument in dict(value).values()):
            return tuple(sorted(dict(value).items())) or None
    raise make_setting_error(name, "a dict of numbers and booleans", value)


class NetworkSettings(Settings):
    """The network, its optimizer and its inputs. docs/settings.md describes each field."""

    unsupported_settings: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        "features_extractor_class": ((None,), "Only a constructor and load take it, inside policy_kwargs."),
    }

    net_arch: tuple[int, ...] | None = define_setting(None, validate_widths, fixed=True, nested=True)
    layer_norm: bool = define_setting(True, validate_bool, fixed=True)
    norm_every_layer: bool = define_setting(False, validate_bool, fixed=True)
    activation_fn: str = define_setting("relu", validate_activation, fixed=True, nested=True)
    normalize_observations: bool = define_setting(True, validate_bool, fixed=True)
    normalize_images: bool | None = define_setting(None, validate_bool, fixed=True, nested=True)
    normalize_rewards: bool = define_setting(True, validate_bool, fixed=True)
    clip_rewards: bool | None = define_setting(None, validate_bool)
    terminal_on_life_loss: bool | None = define_setting(None, validate_bool)

    max_grad_norm: float | None = define_setting(10.0, make_optional(make_float_validator(0, exclude_low=True)))
    optimizer: str = define_setting("adam", make_choice_validator("adam", "rmsprop"), fixed=True)
    optimizer_class: str | None = define_setting(None, _validate_optimizer_class, fixed=True, nested=True)
    optimizer_kwargs: tuple | None = define_setting(None, _validate_optimizer_kwargs, fixed=True, nested=True)
    adam_epsilon: float = define_setting(1e-8, make_float_validator(0, 1, exclude_low=True))

    torso: str | None = define_setting(None, make_choice_validator(*TORSO_SPECS), fixed=True, nested=True)
    features_dim: int | None = define_setting(None, make_int_validator(1, 2**16), fixed=True, nested=True)
    channels_first: bool | None = define_setting(None, validate_bool, fixed=True, nested=True)
    downsample: int | None = define_setting(None, make_int_validator(1, 16), fixed=True, nested=True)
    torso_dtype: str = define_setting("float32", make_choice_validator("float32", "bfloat16"), nested=True)

    n_threads: int | None = define_setting(None, validate_n_threads)
    n_actors: int | None = define_setting(None, make_int_validator(1, 1024))

    def check_conflicts(self) -> None:
        if self.optimizer_kwargs and not self.optimizer_class:
            raise SettingError("optimizer_kwargs needs optimizer_class. Otherwise set the optimizer's epsilon setting.")
        if self.optimizer_class and self.optimizer == "rmsprop":
            raise SettingError(f"optimizer={self.optimizer!r} does not combine with optimizer_class.")
        if self.n_actors and self.n_workers:
            raise SettingError(f"n_actors={self.n_actors} and n_workers={self.n_workers} do not combine. Set only one.")
