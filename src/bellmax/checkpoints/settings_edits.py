"""Finds a user's edits to a run's settings.toml, by comparing it with the copy in a checkpoint."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.checkpoints.model_file import MODEL_FILE, read_description
from bellmax.checkpoints.run_directory import SETTINGS_FILE
from bellmax.checkpoints.settings_file import ENV_KEYS, SETTINGS_TEXT_KEY, is_same_value, parse_table, split_statements

_LOG_KEY = "tensorboard_log"


def describe_settings(run_directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the description entries that record settings.toml: for the run's model file, and for its checkpoints.

    Neither contains a path. The model's entries also omit the env: model files are shared, and `env_kwargs` can
    contain credentials.
    """
    file = run_directory / SETTINGS_FILE
    file_text = file.read_text("utf-8-sig") if file.is_file() else ""
    statements = {name: text for name, text in split_statements(file_text) if name is not None}
    statements[_LOG_KEY] = f'{_LOG_KEY} = "none"\n'
    model_text = "".join(text for name, text in statements.items() if name not in ENV_KEYS)
    previous = read_description(run_directory / MODEL_FILE)
    old_table, new_table = parse_table(previous.get(SETTINGS_TEXT_KEY, "")), parse_table(model_text)
    changed = {name for name, value in old_table.items() if not is_same_value(value, new_table.get(name, value))}
    entries = {"changed_settings": sorted(changed.union(previous.get("changed_settings", ())))}
    return entries | {SETTINGS_TEXT_KEY: model_text}, entries | {SETTINGS_TEXT_KEY: "".join(statements.values())}


def find_edits(file: Path, table: Mapping[str, Any], description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `table`, read from `file`, that changed since the model with `description` was saved.

    The env keys and `tensorboard_log` are excluded.
    """
    entries = {name: value for name, value in table.items() if name not in (*ENV_KEYS, _LOG_KEY)}
    if SETTINGS_TEXT_KEY in description:
        snapshot = parse_table(description[SETTINGS_TEXT_KEY])
        unchanged = {name for name in entries.keys() & snapshot.keys() if is_same_value(entries[name], snapshot[name])}
        return {name: value for name, value in entries.items() if name not in unchanged}
    # Without a snapshot, an edit is indistinguishable from a stale line left by an earlier `resume --set`.
    saved = description["settings"] | {"steps": description["total_steps"], "algo": description["algorithm"].lower()}
    differences = [
        f"{name}={value!r} (the run has {saved.get(name)!r})"
        for name, value in entries.items()
        if name != "policy" and value is not None and not is_same_value(value, saved.get(name))
    ]
    if differences:
        warnings.warn(
            f"{file} has {', '.join(differences)}. This run was saved without a copy of the file, so it keeps its "
            "saved values and the file is corrected. Edit it again, or use --set, to change them.",
            stacklevel=2,
        )
    return {}
