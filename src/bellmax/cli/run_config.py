"""Merges a training configuration from the env's preset, a config file, `--set` and options, in rising priority."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.spaces import Box

from bellmax.algorithms.presets import Preset, load_presets
from bellmax.algorithms.registry import get_agent_class
from bellmax.checkpoints import settings_file
from bellmax.cli.assignments import parse_assignments
from bellmax.envs.atari_ids import is_atari
from bellmax.envs.make import make_env_adapter
from bellmax.errors import make_unknown_name_error
from bellmax.validation import validate_steps

DEFAULT_STEPS = 100_000
_RUN_KEYS = "algo", "policy", "preset", "steps", "device"


class RunConfig(NamedTuple):
    env: str
    algo: str
    policy: str
    steps: int
    device: str
    settings: dict[str, Any]
    preset: str | None
    env_kwargs: dict[str, Any]
    pinned: frozenset[str]  # the settings that came from the command line


def build_run_config(
    env: str, config: Path | None, assignments: Sequence[str], env_arguments: Sequence[str] = (), **options: Any
) -> RunConfig:
    saved = {} if config is None else settings_file.read_table(config)
    saved.pop("env", None)  # informational only
    overrides = parse_assignments(assignments, env_arguments)
    env_kwargs = settings_file.pop_env_kwargs(saved, overrides.pop("env_kwargs"))
    overrides |= {name: settings_file.parse_value(value) for name, value in options.items() if value is not None}
    saved_run = {key: saved.pop(key) for key in _RUN_KEYS if key in saved}
    run = saved_run | {key: overrides.pop(key) for key in _RUN_KEYS if key in overrides}

    presets, name = load_presets(), run.get("preset")
    if name is not None and str(name) not in presets:
        raise make_unknown_name_error("preset", name, presets)
    env_key = "atari" if is_atari(env) else env
    if name is None and (algo_key := f"{env_key}-{str(run.get('algo')).lower()}") in presets:
        name = algo_key
    if (preset := presets.get(name or env_key)) is None:
        preset = Preset(str(run.get("algo") or _select_default_algorithm(env, env_kwargs)), DEFAULT_STEPS, {})
    algo = str(run.get("algo", preset.algo)).lower()
    defaults, builder = get_agent_class(algo).defaults, get_agent_class(algo).builder
    is_shared = builder.shares_presets and type(builder) is type(get_agent_class(preset.algo).builder)
    is_shared |= is_atari(env) and isinstance(defaults, type(get_agent_class(preset.algo).defaults))
    if name is None and preset.algo != algo and not is_shared:
        preset = Preset(algo, max(preset.steps, DEFAULT_STEPS), {})
    pinned = defaults.flatten_keywords(overrides, _RUN_KEYS)
    settings = defaults.flatten_keywords(preset.settings) | _get_default_differences(preset.algo, algo)
    settings |= defaults.flatten_keywords(saved, _RUN_KEYS)
    settings |= _get_default_differences(str(saved_run.get("algo", algo)), algo) | pinned
    steps = validate_steps("steps", run.get("steps", preset.steps))
    preset_name = (name or env_key) if preset.settings else None
    policy, device = (run.get(key) or "auto" for key in ("policy", "device"))
    return RunConfig(env, algo, policy, steps, device, settings, preset_name, env_kwargs, frozenset(pinned))


def _select_default_algorithm(env: str, kwargs: dict[str, Any]) -> str:
    adapter = make_env_adapter(env, kwargs=kwargs)
    adapter.close()
    return "td3" if isinstance(adapter.action_space, Box) else "dqn"


def _get_default_differences(old: str, new: str) -> dict[str, Any]:
    """Return the defaults of the algorithm `new` that differ from those of `old`."""
    old_defaults, new_defaults = (dataclasses.asdict(get_agent_class(name).defaults) for name in (old, new))
    return {name: value for name, value in new_defaults.items() if value != old_defaults.get(name, value)}
