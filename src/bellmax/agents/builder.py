"""The interface between an agent and its algorithm."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from gymnasium import Space

from bellmax.envs.actions import make_discrete_codec
from bellmax.envs.adapter import EnvAdapter
from bellmax.loops.train_step import TrainStep
from bellmax.settings.base import Settings

SearchDomains = dict[str, tuple[float, float] | list[Any]]  # for each setting, a (low, high) range or a list of values


class EnvSpec(NamedTuple):
    """The properties of the envs and the policy that a builder needs.

    Attributes:
        observation_space: The observation space of one env.
        action_space: The action space of one env.
        policy: A policy name such as "MlpPolicy", or the user's Flax torso.
        n_envs: The number of envs that are stepped together.
        stack_size: The frames along an observation's first axis that the replay buffer may store once each.
        is_atari: Whether the envs are Atari games.
        supports_step_async: Whether the envs can step on their own threads during an update.
        buffer_size: The capacity of the agent's existing replay buffer, if it has one.
    """

    observation_space: Space
    action_space: Space
    policy: Any
    n_envs: int = 1
    stack_size: int = 1
    is_atari: bool = False
    supports_step_async: bool = False
    buffer_size: int | None = None

    @property
    def action_count(self) -> int:
        """The number of values that a network needs for a discrete action space."""
        return math.prod(make_discrete_codec(self.action_space).action_layout.shape)

    def with_adapter(self, adapter: EnvAdapter) -> "EnvSpec":
        """Return a copy with the env count and the capabilities of `adapter`."""
        spec = self._replace(n_envs=adapter.n_envs, stack_size=adapter.stack_size, is_atari=bool(adapter.game))
        return spec._replace(supports_step_async=adapter.supports_step_async)


class AlgorithmBuilder(ABC):
    """The stateless, algorithm-specific part of an agent.

    Attributes:
        shares_presets: Whether `bellmax train` keeps an env's preset when `--algo` has the same type of builder as it.
    """

    shares_presets: ClassVar[bool] = False

    @abstractmethod
    def resolve_settings(self, settings: Any, spec: EnvSpec) -> Settings:
        """Return `settings` with its defaults of None computed from the other settings and from `spec`."""

    def get_search_space(self, settings: Any) -> SearchDomains:
        """Return the domains that `bellmax tune` searches by default, around the resolved `settings`."""
        return {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]}

    def count_emulator_threads(self, settings: Any) -> int | None:
        """Return the thread count for Atari emulators, or None for one per core."""
        return None


class StepBuilder(AlgorithmBuilder):
    """The builder of an algorithm that trains in a compiled loop."""

    @abstractmethod
    def build_step(self, settings: Any, spec: EnvSpec) -> TrainStep:
        """Return the training step for the resolved `settings`. Equal steps share their compiled programs."""
