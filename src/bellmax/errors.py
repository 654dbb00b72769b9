"""Exceptions that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class BellmaxError(Exception):
    """The base class of Bellmax's exceptions."""


class SettingError(BellmaxError, ValueError):
    """A setting or argument is unknown, out of range, or incompatible with another."""


class EnvError(BellmaxError, ValueError):
    """An env cannot be created, is incompatible with the agent, or returned an invalid value."""


class ModelFileError(BellmaxError, ValueError):
    """A file is not a model in a format that this version supports."""


class DamagedFileError(ModelFileError):
    """A file is missing, truncated or corrupt. Resuming falls back to an earlier checkpoint."""


class ExportError(BellmaxError):
    """A model cannot be exported to ONNX."""


class DivergenceError(BellmaxError, FloatingPointError):
    """The loss, a weight or a continuous action became NaN or infinite."""


def make_divergence_error(quantity: str, value: float, step: int) -> DivergenceError:
    return DivergenceError(
        f"The {quantity} became {value} by step {step:,}, so the model was restored to its last finite weights. "
        "Lower learning_rate, or keep normalization and max_grad_norm enabled."
    )


def format_missing_extra(feature: str, extra: str) -> str:
    command = f"pip install '.[{extra}]' (or ./dev install {extra})"
    return f"{feature} needs the {extra} extra. From Bellmax's source directory, run: {command}"


def make_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> SettingError:
    """Return the error for a `name` outside `valid_names`, with the closest valid name as a suggestion."""
    names = sorted(valid_names)
    closest = get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {closest[0]!r}?" if closest else f"Choose from: {', '.join(names)}."
    return SettingError(f"Unknown {category} {name!r}. {hint}")
