"""The settings that every agent has, and the conversion of keyword arguments to settings."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from bellmax.errors import SettingError, make_unknown_name_error
from bellmax.file_io import to_absolute_path
from bellmax.frozen import FrozenDataclass
from bellmax.validation import (
    Validator,
    is_sequence,
    make_float_validator,
    make_int_validator,
    make_optional,
    make_setting_error,
    validate_n_envs,
    validate_seed,
)

_SCHEDULE_KNOTS = 201
_ARGUMENTS = "device", "verbose", "env_kwargs"  # the constructor's keywords that are not settings


def validate_schedule(name: str, value: Any, high: float = math.inf) -> float | tuple[float, ...]:
    """Validate a constant, a list of equally spaced knots, or a function of the remaining progress (1 to 0)."""
    if callable(value):  # sampled to knots, which can be compiled and saved
        value = [float(value(1 - knot / (_SCHEDULE_KNOTS - 1))) for knot in range(_SCHEDULE_KNOTS)]
    if not is_sequence(value):
        return make_float_validator(0, high, exclude_low=True)(name, value)
    knots = tuple(make_float_validator(0, high)(name, knot) for knot in value)
    if not any(knots):
        raise make_setting_error(name, "above 0 at some point of the run", value)
    return knots


def validate_learning_rate(name: str, value: Any) -> float | tuple[float, ...]:
    return validate_schedule(name, value, high=1)


def _validate_directory(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise make_setting_error(name, "the path of a directory", value)
    return str(to_absolute_path(value))


def define_setting(default: Any, validator: Validator, *, fixed: bool = False, nested: bool = False) -> Any:
    """Define a field of a frozen settings dataclass.

    Args:
        default: The default value. If it is None, None is also valid.
        validator: A function of `(name, value)` that returns the value, or raises a `SettingError`.
        fixed: Whether the weights depend on the setting, so that `load` may not change it.
        nested: Whether it is also accepted inside `policy_kwargs`.

    Returns:
        A `dataclasses.Field`.
    """
    validator = make_optional(validator) if default is None else validator
    return dataclasses.field(default=default, metadata={"rule": validator, "fixed": fixed, "nested": nested})


class ValidatedSettings(FrozenDataclass):
    """A frozen dataclass of `define_setting` fields. A builder resolves each default of None.

    Attributes:
        family_name: The agents that have these settings, for error messages.
        unsupported_settings: For each Stable-Baselines3 setting without an equivalent, the values that are accepted
            and ignored, and the advice for any other value.
    """

    family_name: ClassVar[str]
    unsupported_settings: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, field.metadata["rule"](field.name, getattr(self, field.name)))
        self.check_conflicts()

    def check_conflicts(self) -> None:
        """Raise a `SettingError` if individually valid settings conflict. An override must call this."""

    @classmethod
    def list_names(cls, flag: str = "rule") -> list[str]:
        """Return the names of all settings, or of those for which `flag` ("fixed" or "nested") is true."""
        return [field.name for field in dataclasses.fields(cls) if field.metadata[flag]]

    def replace_values(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`, which may use the keywords of Stable-Baselines3."""
        return dataclasses.replace(self, **self.flatten_keywords(changes))

    def fill_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which `defaults` replace the settings that are None."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)

    def check_fixed_settings(self, saved: Self) -> None:
        """Raise a `SettingError` if a setting that the weights depend on differs from its value in `saved`."""
        for name in self.list_names("fixed"):
            if getattr(self, name) != (value := getattr(saved, name)):
                raise SettingError(f"{name} cannot change: the weights were trained with {value!r}.")

    @classmethod
    def flatten_keywords(cls, keywords: Mapping[str, Any], extra_names: Iterable[str] = _ARGUMENTS) -> dict[str, Any]:
        """Return `keywords` by field name, with `policy_kwargs` flattened. An unknown name raises a `SettingError`.

        `extra_names` are the caller's other arguments, which the error may suggest.
        """
        flat = dict(keywords)
        nested = flat.pop("policy_kwargs", None) or {}
        if not isinstance(nested, Mapping):
            raise make_setting_error("policy_kwargs", "a dict", nested)
        nested = dict(nested)
        nested |= nested.pop("features_extractor_kwargs", None) or {}  # Stable-Baselines3 nests features_dim here
        if "cnn_output_dim" in nested:  # its name in Stable-Baselines3's MultiInputPolicy
            nested["features_dim"] = nested.pop("cnn_output_dim")
        for name in nested:
            if name not in (*cls.list_names("nested"), *cls.unsupported_settings):
                raise make_unknown_name_error("entry of policy_kwargs", name, cls.list_names("nested"))
        flat = cls._expand_keywords(flat | {name: value for name, value in nested.items() if value is not None})
        for name, (ignored_values, advice) in cls.unsupported_settings.items():
            if name in flat and flat.pop(name) not in ignored_values:
                raise SettingError(f"{name} is not supported. {advice}")
        for name in flat:
            if name not in cls.list_names():
                raise cls._make_unknown_error(name, extra_names)
        return flat

    @classmethod
    def _expand_keywords(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """Replace each keyword that stands for several settings."""
        return keywords

    @classmethod
    def _make_unknown_error(cls, name: str, extra_names: Iterable[str]) -> SettingError:
        families = (family for family in _list_leaf_classes(Settings) if name in family.list_names())
        if owners := dict.fromkeys(family.family_name for family in families):
            return SettingError(f"{name} is a setting of {' and of '.join(owners)}, not of {cls.family_name}.")
        return make_unknown_name_error("setting", name, [*cls.list_names(), "policy_kwargs", *extra_names])


class Settings(ValidatedSettings):
    """The settings of every agent that learns from a Gymnasium env."""

    gamma: float = define_setting(0.99, make_float_validator(0, 1))
    learning_rate: float | tuple[float, ...] | None = define_setting(None, validate_learning_rate)
    n_envs: int | None = define_setting(None, validate_n_envs)
    n_workers: int | None = define_setting(None, make_int_validator(1, 256))
    seed: int | None = define_setting(None, validate_seed)
    stats_window_size: int = define_setting(100, make_int_validator(1))
    tensorboard_log: str | None = define_setting(None, _validate_directory)


def _list_leaf_classes(base: type[Settings]) -> list[type[Settings]]:
    """Return the built-in leaf subclasses of `base`."""
    children = (child for child in base.__subclasses__() if child.__module__.startswith("bellmax."))
    return [family for child in children for family in _list_leaf_classes(child)] or [base]
