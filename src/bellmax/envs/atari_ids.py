"""Parses the ids of Atari games."""

import re
from typing import Any

import gymnasium as gym

from bellmax.envs.atari_scores import load_baseline_scores
from bellmax.errors import EnvError, format_missing_extra, make_unknown_name_error

_ID_PATTERN = re.compile(r"(?:ale_py:)?(?:ALE/(?P<new>\w+)(?:-v5)?|(?P<old>\w+?)(?:NoFrameskip)?-v(?P<version>[04]))")
_DEFAULT_STICKY_PROBABILITY = 0.25
_TWO_PLAYER_ROMS = "combat", "joust", "maze_craze", "warlords"  # loading one of these terminates the process


def _normalize_name(name: str) -> str:
    return name.replace("_", "").lower()


def is_atari(env_id: str) -> bool:
    """Return whether `env_id` is an Atari game, without importing ale-py. A user-registered id takes precedence."""
    if env_id in gym.registry:
        return str(gym.registry[env_id].entry_point).startswith("ale_py.")
    if re.match(r"(ale_py:)?(ALE/|\w+NoFrameskip-v)", env_id):
        return True
    if any(spec.name == env_id and "ale_py" not in str(spec.entry_point) for spec in gym.registry.values()):
        return False
    match = _ID_PATTERN.fullmatch(env_id)
    return _normalize_name(match["old"] if match else env_id) in map(_normalize_name, load_baseline_scores())


def import_ale() -> Any:
    try:
        import ale_py
    except ModuleNotFoundError as error:
        raise EnvError(format_missing_extra("An Atari game", "atari")) from error
    return ale_py


def parse_atari_id(env_id: str) -> tuple[str, float]:
    """Return the ROM name of `env_id`, and Gymnasium's `repeat_action_probability` for that id."""
    roms = {_normalize_name(rom): rom for rom in import_ale().roms.get_all_rom_ids() if rom not in _TWO_PLAYER_ROMS}
    match = _ID_PATTERN.fullmatch(str(env_id))
    name = _normalize_name(match["new"] or match["old"] if match else str(env_id))
    if name not in roms:
        hint = str(make_unknown_name_error("game", name, roms.values())).partition(". ")[2]
        formats = "BreakoutNoFrameskip-v4, ALE/Breakout-v5 or breakout"
        raise EnvError(f"{env_id!r} is not an Atari game. Use an id such as {formats}. {hint}")
    return roms[name], _DEFAULT_STICKY_PROBABILITY if match and match["version"] != "4" else 0.0
