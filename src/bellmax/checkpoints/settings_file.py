"""Reads and writes TOML config files, including a run's settings.toml."""

import ast
import dataclasses
import re
import tomllib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from bellmax.checkpoints.model_file import read_description
from bellmax.checkpoints.run_directory import SETTINGS_FILE, list_checkpoint_files
from bellmax.envs.loading import needs_import
from bellmax.envs.make import is_env_factory
from bellmax.errors import SettingError
from bellmax.file_io import expand_path, move_damaged_file, write_atomically
from bellmax.validation import make_setting_error

_DERIVED_LINE = re.compile(r'^(\w+) = "auto" +# (.+)$', re.MULTILINE)
_UNSAVED_KWARGS_KEY = "unsaved_env_kwargs"
ENV_KEYS = "env", "env_kwargs", _UNSAVED_KWARGS_KEY
SETTINGS_TEXT_KEY = "settings_file"  # the entry of a checkpoint's description that holds the text of settings.toml
_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None, "auto": None}


def parse_value(value: Any) -> Any:
    """Parse a string as a Python literal or a key of `_KEYWORD_VALUES`. Other values are not converted."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _KEYWORD_VALUES.get(text.lower(), text)


def read_table(path: Path) -> dict[str, Any]:
    try:
        return parse_table(expand_path(path).read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SettingError(f"{path} is not a TOML file in UTF-8: {error}") from error


def parse_table(text: str) -> dict[str, Any]:
    """Parse TOML, and convert each top-level string with `parse_value`."""
    return {name: parse_value(value) for name, value in tomllib.loads(text).items()}


def read_resolved_table(path: Path) -> dict[str, Any]:
    """Like `read_table`, but replace each "auto" with the resolved value in its trailing comment."""
    return read_table(path) | _parse_derived_values(path.read_text("utf-8-sig"))


def _parse_derived_values(text: str) -> dict[str, Any]:
    return {name: parse_value(value) for name, value in _DERIVED_LINE.findall(text)}


def format_config(model: Any, steps: int, **changes: Any) -> str:
    """Return the TOML config that reproduces the run of `model` for `steps` transitions, with `changes` applied.

    A derived default is written as `name = "auto"  # value`, so that it is derived again if other settings change.
    """
    run = {"algo": model.algorithm_name.lower(), "policy": model.policy_name, "steps": steps}
    lines = [_format_line(name, value) for name, value in run.items()]
    for name, resolved in dataclasses.asdict(model.settings.replace_values(changes)).items():
        is_derived = getattr(model.user_settings, name) is None and resolved is not None and name not in changes
        lines.append(f'{name} = "auto"  # {resolved}' if is_derived else _format_line(name, resolved))
    return replace_env_lines("\n".join(lines), model.env_name, model.env_source[1])


def update_run_settings(file: Path, model: Any, last_step: int) -> None:
    """Update the settings.toml in `file` to describe `model`, which will train up to step `last_step`.

    Comments and unchanged lines are preserved. A damaged file is renamed, and the checkpoint's snapshot is used.
    """
    new_text, old_text = format_config(model, last_step), _read_snapshot(file.parent)
    if file.exists():
        try:
            _read_run_table(file, parse_table(old_text))
            old_text = file.read_text("utf-8-sig")
        except SettingError:
            move_damaged_file(file)
    new_statements = dict(split_statements(new_text))
    new_values = parse_table(new_text) | _parse_derived_values(new_text)
    statements = []
    for name, statement in split_statements(old_text):
        if name is None:
            statements.append(statement)
        elif new_statement := new_statements.pop(name, None):
            old_value = (parse_table(statement) | _parse_derived_values(statement))[name]
            became_auto = _DERIVED_LINE.match(new_statement) and not _DERIVED_LINE.match(statement)
            # A resumed run finds its log directory through this line, even if the model's setting is None.
            is_log_directory = name == "tensorboard_log" and new_values[name] is None
            is_current = is_same_value(old_value, new_values[name]) and not became_auto
            statements.append(statement if is_current or is_log_directory else new_statement)
    # The env comes first, so that a truncated file that has `algo` has all of the env's arguments.
    env_statements = [new_statements.pop(name) for name in ENV_KEYS if name in new_statements]
    text = "".join([*env_statements, *statements, *new_statements.values()])
    if text != old_text or not file.exists():
        write_atomically(file, text.encode())


def split_statements(text: str) -> Iterator[tuple[str | None, str]]:
    """Yield `(key, lines)` for each top-level statement of valid TOML, up to the first `[table]`.

    The key of a comment or a blank line is None.
    """
    statement = ""
    for line in text.removesuffix("\n").split("\n") if text else ():
        statement += line + "\n"
        if statement.lstrip().startswith("["):
            return
        with suppress(tomllib.TOMLDecodeError):  # the value continues on the next line
            name = next(iter(tomllib.loads(statement)), None)
            yield name, statement
            statement = ""


def is_same_value(first: Any, second: Any) -> bool:
    """Compare two setting values, treating a tuple as equal to the corresponding list."""
    first, second = (list(value) if isinstance(value, tuple) else value for value in (first, second))
    return bool(first == second)


def _format_line(name: str, value: Any) -> str:
    return tomli_w.dumps({name: "none" if value is None else value}).strip()


def replace_env_lines(text: str, env: str | None, kwargs: Mapping[str, Any]) -> str:
    """Replace the `ENV_KEYS` lines of `text`. `kwargs` become Python literals, as TOML has no None and no tuples."""
    literals = {name: literal for name, value in kwargs.items() if (literal := _format_literal(value))}
    arguments = "{" + ", ".join(f"{name!r}: {literal}" for name, literal in literals.items()) + "}"
    unsaved = [name for name in kwargs if name not in literals]
    entries = {"env": env, "env_kwargs": literals and arguments, _UNSAVED_KWARGS_KEY: unsaved and repr(unsaved)}
    other_lines = [line for line in text.splitlines() if line.partition(" ")[0] not in entries]
    return "\n".join([*(_format_line(name, value) for name, value in entries.items() if value), *other_lines]) + "\n"


def _format_literal(value: Any) -> str | None:
    """Return `value` as a Python literal, or None if it has no literal form."""
    python_value = value.item() if isinstance(value, np.generic) else value
    text = repr(python_value).replace("inf", "1e999") if isinstance(python_value, float) else repr(python_value)
    return None if parse_value(text) == text else text


def pop_env_kwargs(table: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the env's keyword arguments from `table`, and return them updated with `overrides`."""
    kwargs = table.pop("env_kwargs", None) or {}
    if not isinstance(kwargs, dict):
        raise make_setting_error("env_kwargs", "a table of names and values", kwargs)
    if missing := [name for name in table.pop(_UNSAVED_KWARGS_KEY, None) or () if name not in overrides]:
        raise SettingError(f"env_kwargs {missing} could not be saved. Pass them again with --env-arg or env_kwargs.")
    return kwargs | dict(overrides)


def _read_snapshot(run_directory: Path) -> str:
    """Return the text of settings.toml from the newest checkpoint that has a valid copy, or an empty string."""
    for file in list_checkpoint_files(run_directory):
        with suppress(KeyError, tomllib.TOMLDecodeError):
            tomllib.loads(text := read_description(file)[SETTINGS_TEXT_KEY])
            return text
    return ""


def _read_run_table(file: Path, snapshot: Mapping[str, Any]) -> dict[str, Any]:
    """Read a run's settings.toml, of which `snapshot` is an earlier copy.

    Raise a SettingError if it is truncated, as a number without its last digits would be mistaken for an edit.
    """
    table = read_table(file)
    is_truncated = snapshot and [*snapshot][-1] not in table and not file.read_bytes().endswith(b"\n")
    if "algo" not in table or is_truncated:
        raise SettingError(f"{file} is truncated")
    return table


def read_run_settings(run: Path, env_option: str | None = None) -> dict[str, Any]:
    """Return the settings of `run`, a run directory or a model file in one.

    A missing or damaged settings.toml falls back to the checkpoint's snapshot, and then to {}. If the env must come
    from the file, pass `env_option`, the option that names an env: a damaged file with no snapshot then raises.
    """
    file = (run if run.is_dir() else run.parent) / SETTINGS_FILE
    snapshot = parse_table(_read_snapshot(file.parent))
    if not file.is_file():
        return snapshot
    try:
        return _read_run_table(file, snapshot) if run.is_dir() or snapshot else read_table(file)
    except SettingError as error:
        if snapshot:
            warnings.warn(f"{error}. Using the settings of the last checkpoint.", stacklevel=3)
        elif env_option:
            advice = f"A trained run does not need it: name the env with {env_option}, and pass its arguments again."
            raise SettingError(f"{error}. {advice}") from error
        else:
            warnings.warn(f"{error}. The env receives only the arguments of this call.", stacklevel=3)
        return snapshot


def resolve_env(
    table: dict[str, Any],
    run: Path,
    env: Any,
    kwargs: Mapping[str, Any],
    env_option: str,
    *,
    allow_other_env: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """Return `(env, env_kwargs)`: the values in `table`, overridden by the user's `env` and `kwargs`.

    A saved env id that imports code is rejected unless the user passes it. `env_option` names the option to use, for
    error messages. With `allow_other_env`, an `env` other than the saved one does not inherit the saved arguments.
    """
    if env is not None and not is_env_factory(env):
        return env, dict(kwargs)
    if table.get("algo") == "tdgammon":
        raise SettingError(f"{run} is a backgammon run. Use bellmax backgammon match, play or train --resume.")
    saved = table.get("env")
    if allow_other_env and env and saved and env.rpartition(":")[2] != str(saved).rpartition(":")[2]:
        return env, dict(kwargs)
    if env is None and not isinstance(saved, str):
        raise SettingError(f"{run} does not record its training env. Name it with {env_option}.")
    if env is None and needs_import(str(saved)):
        raise SettingError(f"This run's env, {saved!r}, imports code. If you trust it, name it with {env_option}.")
    return env or saved, pop_env_kwargs(table, kwargs)
