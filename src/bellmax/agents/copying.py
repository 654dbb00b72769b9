"""Pickling and deep copying of agents, both through the serialized form of a saved model."""

import contextvars
import functools
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from bellmax.checkpoints.model_file import ModelFile, get_named_leaves
from bellmax.settings.policies import AUTO
from bellmax.training import serialization
from bellmax.worker_process import PICKLING_ERRORS

EnvGetter = Callable[[], tuple[Any, dict[str, Any]]]  # returns the `env` and `env_kwargs` arguments

# An env may reference agents, as in self-play. Their envs are omitted, or each pickle would nest the previous one.
_is_pickling_env = contextvars.ContextVar("is_pickling_env", default=False)
_RESTORED_ATTRIBUTES = {
    "action_codec", "action_space", "device", "device_name", "env_source", "is_recurrent", "is_training",
    "observation_space", "stored_settings", "policy_spec", "trainer", "training_logger", "user_settings", "verbose",
}  # fmt: skip


def make_env_getter(model: Any) -> EnvGetter | None:
    """Return a getter for `model`'s env argument itself, or None if it has no env."""
    source = model.env_source
    return model._pending_env or (None if source[0] is None else lambda: source)


def make_pickled_env_getter(model: Any) -> EnvGetter | None:
    """Return a getter for a pickled copy of `model`'s env, or None if it is absent or cannot be pickled."""
    get_env = make_env_getter(model)
    if get_env is None or _is_pickling_env.get():
        return None
    token = _is_pickling_env.set(True)
    try:
        return functools.partial(pickle.loads, cloudpickle.dumps(get_env()))
    except PICKLING_ERRORS:
        return None
    finally:
        _is_pickling_env.reset(token)


def get_restore_args(model: Any, get_env: EnvGetter | None) -> tuple[Any, ...]:
    """Return the arguments of `restore_agent`."""
    metadata, tree = serialization.serialize_agent(model)
    arrays = {name: np.array(leaf) for name, leaf in get_named_leaves(tree).items()}
    options = {"policy": AUTO if isinstance(model.policy_spec, str) else model.policy_spec, "verbose": model.verbose}
    options |= {"device": model.device_name, "tensorboard_log": model.tensorboard_log}
    return type(model), ModelFile(metadata, arrays), options, get_env


def get_user_attributes(model: Any) -> dict[str, Any]:
    """Return the public attributes that the user has set on `model`."""
    return {name: value for name, value in vars(model).items() if name[0] != "_" and name not in _RESTORED_ATTRIBUTES}


def restore_agent(agent_class: Any, saved: ModelFile, options: dict[str, Any], get_env: EnvGetter | None) -> Any:
    """Rebuild an agent from `saved`. `get_env` is called only when the agent first needs its env."""
    model = agent_class.from_saved(saved, None, **options)
    model._pending_env = get_env
    return model
