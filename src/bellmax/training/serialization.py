"""Writes and reads the agent's metadata in a saved model. docs/saving.md lists the entries."""

import dataclasses
from typing import Any

from gymnasium import Space

from bellmax import __version__
from bellmax.checkpoints.model_file import ModelFile, SerializedState
from bellmax.envs import space_serialization
from bellmax.errors import ModelFileError
from bellmax.settings.base import Settings
from bellmax.settings.policies import AUTO

_MACHINE_DEPENDENT = "buffer_size", "prioritized", "n_threads"  # the thread count changes the order of sums


def serialize_agent(model: Any, *, exact: bool = False) -> SerializedState:
    """Return `model`'s metadata and arrays. `exact` also stores the resolved `_MACHINE_DEPENDENT` settings."""
    counts, arrays = model.trainer.serialize_model()
    observations, observation_bounds = space_serialization.serialize_space(model.observation_space)
    actions, action_bounds = space_serialization.serialize_space(model.action_space)
    resolved = ["n_envs", *(name for name in _MACHINE_DEPENDENT if exact and hasattr(model.settings, name))]
    settings = dataclasses.asdict(model.stored_settings) | {name: getattr(model.settings, name) for name in resolved}
    del settings["tensorboard_log"]
    metadata = {
        "bellmax_version": __version__,
        "algorithm": model.algorithm_name,
        "custom_builder": not type(model.builder).__module__.startswith("bellmax."),
        "policy": model.policy_name,
        "settings": settings,
        "observation_space": observations,
        "action_space": actions,
        "env_label": model.env_label,
        "masked": model.trained_with_masks,
        **model.training_wrappers.to_metadata(),
        "seeded": model.trainer.seeds_global_generators,
        **({"log_mark": model.training_logger.log_id} if model.training_logger.log_id else {}),
    }
    bounds = {"observation_space": observation_bounds, "action_space": action_bounds}
    return SerializedState(metadata | counts, arrays | bounds)


def read_policy(saved: ModelFile, requested: Any) -> Any:
    """Return `requested`, or the saved policy's name if it is "auto"."""
    name = saved.description.get("policy")
    policy = name if requested == AUTO else requested
    if name == "custom" and isinstance(policy, str):
        raise ModelFileError(
            "This model has a custom torso, which is not saved. Pass it: load(path, policy=torso), or "
            "load(path, policy_kwargs=...) with its features_extractor_class and features_extractor_kwargs."
        )
    return policy


def read_settings(saved: ModelFile, agent: Any) -> Settings:
    """Return the saved settings. Raise a `ModelFileError` if `saved` is not of `agent`'s algorithm."""
    metadata, algorithm, settings_class = saved.description, saved.description["algorithm"], type(agent.defaults)
    base = next(cls for cls in type(agent).__mro__ if cls.__module__.startswith("bellmax."))
    is_same_algorithm = algorithm.lower() in (agent.algorithm_name.lower(), base.__name__.lower())
    is_loadable = is_same_algorithm or (vars(base).get("loads_variants") and not metadata.get("custom_builder"))
    if not (is_loadable and set(metadata.get("settings", [None])) <= set(settings_class.list_names())):
        raise ModelFileError(f"This is a {algorithm} model, not a {type(agent).__name__}. Use bellmax.load.")
    # A file must not choose an output path.
    return settings_class().replace_values(metadata["settings"] | {"tensorboard_log": None})


def read_space(saved: ModelFile, name: str) -> Space:
    """Return the space `name`: "observation_space" or "action_space"."""
    return space_serialization.deserialize_space(saved.description[name], saved.arrays, name)
