"""Tuned settings for common envs, and named settings for Atari games."""

import tomllib
from importlib.resources import files
from typing import Any, NamedTuple

from bellmax.envs.atari_ids import is_atari
from bellmax.errors import make_unknown_name_error


class Preset(NamedTuple):
    """A tuned training configuration.

    Attributes:
        algo: The algorithm's registered name, such as "dqn".
        steps: The `total_timesteps` for `learn`.
        settings: Keyword arguments for the agent's constructor.
    """

    algo: str
    steps: int
    settings: dict[str, Any]


def load_presets() -> dict[str, Preset]:
    """Return every preset by name or env id. In the TOML files, "none" stands for None."""
    tables: dict[str, dict[str, Any]] = {}
    for file in ("presets.toml", "continuous_presets.toml", "atari_presets.toml", "ppo_presets.toml"):
        for name, table in tomllib.loads(files("bellmax.algorithms").joinpath(file).read_text("utf-8")).items():
            inherited = tables[table.pop("base")] if "base" in table else {}
            names = name, *table.pop("envs", ())
            overrides = {key: None if value == "none" else value for key, value in table.items()}
            tables |= dict.fromkeys(names, inherited | overrides)
    return {name: _make_preset(**table) for name, table in tables.items()}


def _make_preset(algo: str, steps: int, **settings: Any) -> Preset:
    return Preset(algo, steps, settings)


def preset(name: str) -> Preset:
    """Return the preset that `bellmax train` uses for an env, or a named preset.

    Args:
        name: An env id such as "CartPole-v1", or a preset name such as "nature-dqn".

    Returns:
        A named tuple of `algo`, `steps` and `settings`. Pass `**settings` to the agent and `steps` to `learn`.

    Raises:
        SettingError: If there is no preset for `name`.
    """
    presets = load_presets()
    if name not in presets and not is_atari(name):
        raise make_unknown_name_error("preset", name, presets)
    return presets.get(name, presets["atari"])
