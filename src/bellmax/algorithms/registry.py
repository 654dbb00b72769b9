"""Finds an agent class by name. A saved file can select only a built-in, registered or installed algorithm."""

import os
import re
from importlib import import_module, metadata
from typing import Any

from bellmax.agents.agent import Agent
from bellmax.algorithms.actor_critic.agents import DDPG, SAC, TD3, TQC, CrossQ
from bellmax.algorithms.policy_gradient.agents import A2C, A3C, PPO, REINFORCE, TRPO, ActorCritic, MaskablePPO
from bellmax.algorithms.q_learning.dqn import C51, DQN, IQN, QRDQN, Rainbow
from bellmax.algorithms.q_learning.nfq import NFQ
from bellmax.algorithms.q_learning.pqn import PQN
from bellmax.algorithms.tabular.agents import DoubleQLearning, ExpectedSarsa, QLearning, Sarsa
from bellmax.checkpoints import model_file
from bellmax.envs.loading import import_env_module
from bellmax.envs.make import EnvLike
from bellmax.errors import ModelFileError, SettingError, make_unknown_name_error
from bellmax.file_io import PathOrFile
from bellmax.validation import make_setting_error

_NEURAL = DQN, C51, Rainbow, QRDQN, IQN, PQN, NFQ, DDPG, TD3, SAC, TQC, CrossQ
_ON_POLICY = REINFORCE, ActorCritic, A2C, A3C, TRPO, PPO, MaskablePPO
_TABULAR = QLearning, DoubleQLearning, Sarsa, ExpectedSarsa
ALGORITHMS: dict[str, type[Agent]] = {agent.__name__.lower(): agent for agent in _NEURAL + _ON_POLICY + _TABULAR}
USER_ALGORITHMS: dict[str, type[Agent]] = {}
_OPTIONAL_ALGORITHMS = {"tdgammon": ("bellmax.backgammon.agent", "TDGammon")}  # imported lazily: they need an extra


def register_algorithm(name: str, agent_class: type[Agent]) -> None:
    """Make an agent class available by name to `load`, `resume`, `train_seeds` and the command.

    Args:
        name: Letters, digits, "-" and "_", in any case. Saved models store it, and `--algo` takes it.
        agent_class: A subclass of one of Bellmax's agent classes. It replaces an earlier one of the same name.

    Raises:
        SettingError: If `name` is invalid or built in, or `agent_class` is not a user-defined agent class.
    """
    is_identifier = isinstance(name, str) and re.fullmatch(r"[\w-]+", name)
    if not is_identifier or name.lower() in ALGORITHMS | _OPTIONAL_ALGORITHMS:
        raise make_setting_error("name", "letters, digits, '-' and '_', and not a built-in algorithm", name)
    is_agent = isinstance(agent_class, type) and issubclass(agent_class, Agent)
    if not (is_agent and hasattr(agent_class, "builder")) or agent_class.__module__.startswith("bellmax."):
        raise make_setting_error("agent_class", "a user-defined agent class with defaults and a builder", agent_class)
    agent_class.algorithm_name, USER_ALGORITHMS[name.lower()] = name, agent_class


def get_agent_class(name: str) -> type[Agent]:
    """Return a built-in or registered class, or else one from BELLMAX_PLUGINS or from a package's entry point."""
    name = name.lower()
    if name not in ALGORITHMS | USER_ALGORITHMS:
        for plugin in filter(None, os.environ.get("BELLMAX_PLUGINS", "").split(os.pathsep)):
            try:
                import_env_module(plugin)
            except ImportError as error:
                raise SettingError(f"Cannot import the plugin {plugin!r}: {error}") from error
        entry_points = {entry.name.lower(): entry for entry in metadata.entry_points(group="bellmax.algorithms")}
        if name not in USER_ALGORITHMS:
            if name not in entry_points:
                raise make_unknown_name_error("algorithm", name, [*ALGORITHMS, *USER_ALGORITHMS, *entry_points])
            register_algorithm(name, entry_points[name].load())
    return (ALGORITHMS | USER_ALGORITHMS)[name]


def load(path: PathOrFile, env: EnvLike | None = None, **options: Any) -> Any:
    """Load a saved model of any algorithm, or a run directory's final model.

    Args:
        path: The model's file, with or without its suffix; a run directory; or a binary file object.
        env: The env to train on. It is not needed for prediction.
        **options: As for `DQN.load`.

    Returns:
        An instance of the class that saved the model.

    Raises:
        ModelFileError: If the file is missing or corrupted, or its algorithm is not registered.
    """
    return load_saved(model_file.read_file(path), env, **options)


def load_saved(saved: model_file.ModelFile, env: EnvLike | None, **options: Any) -> Any:
    """Create an agent from the parsed file `saved`, with the class that it names."""
    name = saved.description["algorithm"]
    if optional := _OPTIONAL_ALGORITHMS.get(name.lower()):
        return getattr(import_module(optional[0]), optional[1]).from_saved(saved, env, **options)
    try:
        agent_class = get_agent_class(name)
    except SettingError as error:
        advice = "Call register_algorithm first, or pass --plugin to the command."
        raise ModelFileError(f"This model's algorithm, {name!r}, is not registered. {advice} ({error})") from error
    return agent_class.from_saved(saved, env, **options)
