"""Validators for settings and arguments.

A validator is a function `(name, value) -> value`. It returns the value in its canonical type, or raises a
`SettingError` that contains `name` and `value`.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bellmax.errors import SettingError, make_unknown_name_error

Validator = Callable[[str, Any], Any]
MAX_COUNT = 2**30  # buffer indices and update intervals are int32
MAX_STEPS = 10**15


def make_setting_error(name: str, expected: str, value: Any) -> SettingError:
    """Return the error "`name` must be `expected`, but is `value`", for a validator to raise.

    Args:
        name: The name of the setting or argument.
        expected: A description of the valid values, such as "a positive number".
        value: The invalid value.
    """
    return SettingError(f"{name} must be {expected}, but is {value!r}.")


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def is_sequence(value: Any) -> bool:
    """Return whether `value` is a sequence other than a string."""
    return isinstance(value, Sequence) and not isinstance(value, str)


def make_int_validator(low: int, high: int = MAX_COUNT) -> Validator:
    """Create a validator for integers in [`low`, `high`].

    Args:
        low: The minimum, inclusive.
        high: The maximum, inclusive.

    Returns:
        A validator that returns an `int`. It accepts integral floats such as `1e5`, and rejects booleans.
    """

    def validate_value(name: str, value: Any) -> int:
        if not (_is_finite_number(value) and value == int(value) and low <= value <= high):
            raise make_setting_error(name, f"an integer from {low} to {high:,}", value)
        return int(value)

    return validate_value


def make_float_validator(low: float = -math.inf, high: float = math.inf, *, exclude_low: bool = False) -> Validator:
    """Create a validator for finite numbers in [`low`, `high`].

    Args:
        low: The lower bound.
        high: The upper bound, inclusive.
        exclude_low: Whether the lower bound is exclusive.

    Returns:
        A validator that returns a `float`. It rejects booleans, NaN and infinities.
    """
    opening = "(" if exclude_low or math.isinf(low) else "["
    closing = ")" if math.isinf(high) else "]"

    def validate_value(name: str, value: Any) -> float:
        if not (_is_finite_number(value) and low <= value <= high) or (exclude_low and value == low):
            raise make_setting_error(name, f"a number in {opening}{low:g}, {high:g}{closing}", value)
        return float(value)

    return validate_value


def validate_bool(name: str, value: Any) -> bool:
    """Return `value` as a `bool`.

    Args:
        name: The name of the setting or argument, for the error message.
        value: The value to validate.

    Raises:
        SettingError: If `value` is not a Python or NumPy boolean.
    """
    if not isinstance(value, bool | np.bool_):
        raise make_setting_error(name, "True or False", value)
    return bool(value)


def make_choice_validator(*options: str) -> Validator:
    """Create a validator for one of several strings.

    Args:
        *options: The valid strings.

    Returns:
        A validator that returns a `str`. Its error suggests the closest option.
    """

    def validate_value(name: str, value: Any) -> str:
        if value not in options:
            raise make_unknown_name_error(name, value, options)
        return str(value)

    return validate_value


def make_optional(validator: Validator) -> Validator:
    """Extend a validator to accept None.

    Args:
        validator: The validator for every other value.

    Returns:
        A validator that returns None unchanged.
    """
    return lambda name, value: None if value is None else validator(name, value)


validate_steps = make_int_validator(1, MAX_STEPS)
validate_seed = make_int_validator(0, 2**63 - 1)
validate_n_envs = make_int_validator(1, 2**14)
validate_n_threads = make_int_validator(1, 1024)


def check_shapes(source: str, expected: tuple[int, ...], **arrays: Any) -> None:
    """Raise a ValueError unless `arrays`, the results of the method `source`, all have the shape `expected`.

    Broadcasting would otherwise turn a mistake in a user's override into a plausible loss.
    """
    for name, array in arrays.items():
        if np.shape(array) != expected:
            raise ValueError(f"{source} returned {name} of shape {np.shape(array)}, but {expected} is expected.")


def to_finite_array(name: str, value: Any, dtype: type = float) -> np.ndarray:
    """Convert the argument `name` to an array. Raise a SettingError unless all its entries are finite numbers."""
    try:
        array: np.ndarray = np.asarray(value, dtype)
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} must be an array of numbers: {error}") from error
    if not (is_finite := np.isfinite(np.atleast_1d(array))).all():
        raise SettingError(
            f"{name} must be finite, but has a NaN or an infinity in row {np.argwhere(~is_finite)[0, 0]}."
        )
    return array
