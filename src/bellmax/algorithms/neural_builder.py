"""The defaults and the components that the off-policy neural algorithms share."""

import dataclasses
import math
from abc import abstractmethod
from typing import Any, ClassVar

from bellmax.actors.base import Actor
from bellmax.agents.builder import EnvSpec, SearchDomains, StepBuilder
from bellmax.algorithms.components import build_buffer, build_optimizer, get_action_layout, resolve_network_settings
from bellmax.algorithms.images import build_encoding
from bellmax.algorithms.search_domains import list_search_choices, make_search_range
from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.buffers.samplers import LatestSampler, PrioritizedSampler, Sampler, UniformSampler
from bellmax.learners.base import Learner
from bellmax.loops.train_step import TrainStep
from bellmax.schedules import to_knots
from bellmax.training.resources import count_usable_cores, get_default_buffer_size

_LARGE_TORSOS = "nature", "impala"


class NeuralBuilder(StepBuilder):
    """Composes a `TrainStep` from `build_learner`, `build_actor` and `build_sampler`.

    Each method takes the resolved settings, except `resolve_settings` and `fill_defaults`.
    """

    steps_per_update: ClassVar[int] = 4  # the default ratio of transitions to gradient steps
    uses_net_arch: ClassVar[bool] = False  # whether the network depends on it, so that `bellmax tune` searches it

    @abstractmethod
    def build_learner(self, settings: Any, spec: EnvSpec) -> Learner:
        """Return the learner. `get_learner_fields` has the arguments that its base class needs."""

    @abstractmethod
    def build_actor(self, settings: Any, learner: Any) -> Actor:
        """Return the actor that explores with `learner`'s policy."""

    def build_sampler(self, settings: Any, buffer: ReplayBuffer) -> Sampler:
        """Return the sampler that draws batches from `buffer`."""
        if not settings.replay:
            return LatestSampler(buffer, settings.train_freq)
        if settings.prioritized:
            return PrioritizedSampler(buffer, settings.batch_size, settings.priority_alpha, settings.priority_beta)
        return UniformSampler(buffer, settings.batch_size)

    def build_step(self, settings: Any, spec: EnvSpec) -> TrainStep:
        learner = self.build_learner(settings, spec)
        actor, buffer = self.build_actor(settings, learner), build_buffer(settings, spec, settings.n_steps)
        capacity = settings.buffer_size
        if not settings.replay:
            row_count = LatestSampler.compute_row_count(settings.train_freq, buffer.n_steps, buffer.stack_size)
            capacity = spec.n_envs * row_count
        buffer = dataclasses.replace(buffer, capacity=capacity, extras_shapes=actor.extras_shapes)
        is_episodic = isinstance(settings.train_freq, tuple)
        return TrainStep(
            learner=learner,
            actor=actor,
            sampler=self.build_sampler(settings, buffer),
            action_layout=get_action_layout(spec),
            update_period=settings.train_freq[0] if is_episodic else settings.train_freq * spec.n_envs,
            is_episodic=is_episodic,
            gradient_steps=settings.gradient_steps,
            target_period=self.get_target_period(settings),
            exploration_repeat=settings.exploration_repeat,
            clip_rewards=settings.clip_rewards,
            acts_before_update=spec.supports_step_async,
        )

    def get_target_period(self, settings: Any) -> int | None:
        """Return the transitions between calls of `update_target`, or None if the learner calls it itself."""
        return None

    def get_learner_fields(self, settings: Any, spec: EnvSpec) -> dict[str, Any]:
        """Return the constructor arguments of the learner's base class."""
        return {
            "encoding": build_encoding(settings, spec),
            "normalize_observations": settings.normalize_observations,
            "optimizer": build_optimizer(settings, settings.learning_rate),
            "tau": settings.tau,
        }

    def resolve_settings(self, settings: Any, spec: EnvSpec) -> Any:
        thread_count = self.count_emulator_threads(settings) if spec.supports_step_async else None
        settings = resolve_network_settings(settings, spec, thread_count)
        if settings.torso in _LARGE_TORSOS:
            settings = settings.fill_defaults(learning_rate=(2.5e-4, 0.0), batch_size=32)
        n_steps = 3 if settings.replay else 1
        settings = settings.fill_defaults(
            learning_rate=(1e-3, 0.0), prioritized=bool(settings.n_actors), n_steps=n_steps
        )
        settings = self.fill_defaults(settings, spec)
        slot_bytes = build_buffer(settings, spec, settings.n_steps).slot_bytes
        size = spec.buffer_size or get_default_buffer_size(slot_bytes, self.get_default_capacity(settings))
        return settings.fill_defaults(buffer_size=max(size, settings.n_steps * spec.n_envs))

    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        """Return `settings` with the algorithm's defaults. An override fills its defaults first, then calls this."""
        settings = settings.fill_defaults(net_arch=(128, 128), batch_size=64)
        if not settings.replay:
            return settings.fill_defaults(train_freq=1, gradient_steps=1)
        ratio = self.steps_per_update
        if settings.gradient_steps is None:  # the shortest period with an integer number of updates
            settings = settings.fill_defaults(train_freq=ratio // math.gcd(ratio, spec.n_envs))
        settings = settings.fill_defaults(train_freq=max(1, round(ratio / spec.n_envs)))
        if isinstance(settings.train_freq, tuple):
            return settings.fill_defaults(gradient_steps=-1)
        return settings.fill_defaults(gradient_steps=max(1, round(settings.train_freq * spec.n_envs / ratio)))

    def get_default_capacity(self, settings: Any) -> int:
        """Return the default `buffer_size`, before the memory limit is applied."""
        return 200_000 if settings.torso else 50_000

    def count_emulator_threads(self, settings: Any) -> int | None:
        """Return half of the cores for `torso="small"`, whose updates take as long as the emulation, or else None."""
        return max(1, count_usable_cores() // 2) if settings.replay and settings.torso == "small" else None

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains: SearchDomains = {"learning_rate": make_search_range(max(to_knots(settings.learning_rate)))}
        if settings.replay:  # otherwise a batch is the latest steps
            domains["batch_size"] = list_search_choices(settings.batch_size)
        if settings.net_arch and self.uses_net_arch:
            domains["net_arch"] = list(zip(*map(list_search_choices, settings.net_arch), strict=True))
        return domains | {"exploration_repeat": [1, 4, 16]} | super().get_search_space(settings)
