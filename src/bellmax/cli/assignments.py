"""Parses and formats settings as KEY=VALUE assignments."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bellmax.checkpoints import settings_file
from bellmax.errors import SettingError

_ENV_PREFIX = "env_kwargs."


def parse_assignments(assignments: Sequence[str], env_arguments: Sequence[str]) -> dict[str, Any]:
    """Return the settings from `--set`, with the values from `--env-arg` under the key "env_kwargs"."""
    settings = parse_settings("--set", assignments)
    env_names = [name for name in settings if name.startswith(_ENV_PREFIX)]
    kwargs = {name.removeprefix(_ENV_PREFIX): settings.pop(name) for name in env_names}
    kwargs = settings_file.pop_env_kwargs(settings, kwargs | dict(_parse_pairs("--env-arg", env_arguments)))
    return settings | {"env_kwargs": kwargs}


def parse_settings(option: str, texts: Sequence[str]) -> dict[str, Any]:
    return {key.removeprefix("policy_kwargs.").replace("-", "_"): value for key, value in _parse_pairs(option, texts)}


def _parse_pairs(option: str, texts: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise SettingError(f"{option} takes KEY=VALUE, but got {text!r}.")
        yield name.strip(), settings_file.parse_value(value)


def format_assignments(settings: Mapping[str, Any]) -> str:
    text = " ".join(f"{name}={value}".replace(" ", "") for name, value in settings.items())
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
