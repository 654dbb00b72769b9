"""The `exclude` and `include` arguments of `save`."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from bellmax.agents.copying import get_user_attributes
from bellmax.errors import SettingError
from bellmax.validation import make_setting_error

_REQUIRED_NAMES = "policy", "policy_kwargs", "observation_space", "action_space", "num_timesteps", "num_updates"
_ADVICE = {
    "replay_buffer": "Use save_replay_buffer.",
    "env": "Pass it to load.",
    "tensorboard_log": "A model file names no path, so pass it to load.",
}
_DEFAULT_ADVICE = "Only verbose and your own attributes can be, with strings, numbers, booleans, lists and dicts."


def _list_names(argument: str, names: Iterable[str] | None) -> list[str]:
    if isinstance(names, str):
        raise make_setting_error(argument, "a list of attribute names", names)
    return list(names or ())


def _is_preserved_by_json(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return bool(json.loads(json.dumps(value)) == value)
    return False


def select_attributes(
    model: Any, metadata: dict[str, Any], exclude: Iterable[str] | None, include: Iterable[str] | None
) -> dict[str, Any]:
    """Return `metadata` with defaults for the settings in `exclude`, and with the attributes in `include`."""
    included, settings = _list_names("include", include), metadata["settings"]
    excluded = [name for name in _list_names("exclude", exclude) if name not in included]
    for name in excluded:
        if name in (*_REQUIRED_NAMES, *model.defaults.list_names("fixed")):
            raise SettingError(f"exclude has {name!r}, without which the model cannot be loaded.")
    defaults = {name: getattr(model.defaults, name) for name in excluded if name in settings}
    model.stored_settings.replace_values(defaults)  # raises if the file's settings would conflict
    metadata = metadata | {"settings": settings | defaults}
    user_attributes = get_user_attributes(model)
    for name in included:
        if name == "verbose":
            metadata["verbose"] = model.verbose
        elif name in user_attributes and _is_preserved_by_json(user_attributes[name]):
            metadata.setdefault("attributes", {})[name] = user_attributes[name]
        elif name not in (*settings, *_REQUIRED_NAMES):
            raise SettingError(f"include has {name!r}, which cannot be saved. {_ADVICE.get(name, _DEFAULT_ADVICE)}")
    return metadata


def restore_attributes(model: Any, metadata: dict[str, Any]) -> None:
    """Set the attributes that `include` saved. A file must not replace one of Bellmax's own."""
    bases = [base for base in type(model).__mro__ if base.__module__.startswith("bellmax.")]
    reserved = {*dir(bases[0]), *vars(model), *model.defaults.list_names()}
    vars(model).update(
        {
            name: value
            for name, value in metadata.get("attributes", {}).items()
            if name not in reserved and name[:1] != "_"
        }
    )
