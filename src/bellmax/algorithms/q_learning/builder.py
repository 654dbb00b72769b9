"""The builders of the algorithms with discrete actions."""

from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Dict, Tuple

from bellmax.actors.base import Actor
from bellmax.actors.epsilon_greedy import EpsilonGreedyActor
from bellmax.agents.builder import EnvSpec, SearchDomains
from bellmax.algorithms.components import build_q_network, get_mask_fields
from bellmax.algorithms.neural_builder import NeuralBuilder
from bellmax.algorithms.search_domains import list_search_choices, make_search_range
from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.buffers.rollouts import RolloutSampler
from bellmax.buffers.samplers import Sampler
from bellmax.learners.base import Learner
from bellmax.learners.q_learning import MunchausenConfig, QLearner
from bellmax.learners.value_heads import CategoricalHead, QuantileHead, ScalarHead, ValueHead
from bellmax.loops.train_step import OnPolicyStep, TrainStep

_POLYAK_RATE = 0.02  # per gradient step
_ROLLOUT_STEPS, _MIN_ROLLOUT_LENGTH = 256, 8  # transitions over all envs; vector steps
_STEPS_PER_ITERATION, _UPDATES_PER_ITERATION = 64, 24  # of fitted Q-iteration
_EXTENSIONS = "double", "dueling", "prioritized", "noisy", "munchausen"


class DiscreteBuilder(NeuralBuilder):
    """Builds an epsilon-greedy algorithm from `DiscreteSettings`. A subclass implements `build_learner`."""

    def get_learner_fields(self, settings: Any, spec: EnvSpec) -> dict[str, Any]:
        """Return every constructor argument of `DiscreteLearner` except `network`."""
        return super().get_learner_fields(settings, spec) | get_mask_fields(settings, spec)

    def build_actor(self, settings: Any, learner: Any) -> Actor:
        schedule = settings.exploration_initial_eps, settings.exploration_final_eps, settings.exploration_fraction
        return EpsilonGreedyActor(learner, *schedule)

    def get_target_period(self, settings: Any) -> int:
        # Stable-Baselines3 rounds the interval down to whole vector steps.
        return max((settings.target_update_interval or 0) // settings.n_envs, 1) * settings.n_envs

    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        if settings.torso and not isinstance(spec.observation_space, Dict | Tuple):  # torsos end in a dense layer
            settings = settings.fill_defaults(net_arch=())
        settings = super().fill_defaults(settings, spec)
        settings = settings.fill_defaults(exploration_final_eps=min(0.05, settings.exploration_initial_eps))
        if not settings.target_network:
            return settings
        if settings.target_update_interval is not None:
            return settings.fill_defaults(tau=1.0)
        is_episodic = isinstance(settings.train_freq, tuple)
        interval = spec.n_envs * (1 if is_episodic else settings.train_freq)
        updates = interval if settings.gradient_steps == -1 or is_episodic else settings.gradient_steps
        return settings.fill_defaults(target_update_interval=interval, tau=round(1 - (1 - _POLYAK_RATE) ** updates, 6))

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains = super().get_search_space(settings)
        return domains | {"exploration_fraction": (0.02, 0.5), "exploration_final_eps": [0.0, 0.01, 0.05, 0.1]}


@dataclass(frozen=True)
class DQNBuilder(DiscreteBuilder):
    """Builds the DQN family, PQN and NFQ from `DQNSettings`.

    Attributes:
        searches_extensions: Whether `bellmax tune` also searches the boolean extensions, such as `double`.
    """

    uses_net_arch = True
    searches_extensions: bool = False

    def build_learner(self, settings: Any, spec: EnvSpec) -> Learner:
        head, plain_network = self.build_value_head(settings), build_q_network(settings, spec)
        has_shared_layer = len(plain_network.hidden_sizes) > (plain_network.torso is None)
        network = plain_network.clone(
            outputs_per_action=head.outputs_per_action,
            dueling=settings.dueling,
            separate_streams=settings.dueling and settings.separate_streams and has_shared_layer,
            shared_bias=settings.shared_bias,
            implicit=settings.distribution == "implicit",
            noise_sigma=settings.noise_sigma if settings.noisy else None,
        )
        config = MunchausenConfig(settings.munchausen_alpha, settings.munchausen_tau) if settings.munchausen else None
        fields = self.get_learner_fields(settings, spec)
        return QLearner(**fields, network=network, value_head=head, double=settings.double, munchausen=config)

    def build_value_head(self, settings: Any) -> ValueHead:
        """Return the `ValueHead` that defines the network's outputs and their loss."""
        if settings.distribution is None:
            return ScalarHead(1, settings.normalize_rewards, huber=settings.loss == "huber")
        if settings.distribution == "categorical":
            margin = settings.munchausen_alpha if settings.munchausen else 0.0
            return CategoricalHead(settings.n_atoms, settings.normalize_rewards, settings.v_min, settings.v_max, margin)
        return QuantileHead(settings.n_quantiles, settings.normalize_rewards, settings.distribution == "implicit")

    def build_sampler(self, settings: Any, buffer: ReplayBuffer) -> Sampler:
        if settings.q_lambda is None:
            return super().build_sampler(settings, buffer)
        sizes = settings.train_freq, settings.batch_size, settings.gradient_steps
        return RolloutSampler(buffer, *sizes, settings.q_lambda)

    def build_step(self, settings: Any, spec: EnvSpec) -> TrainStep:
        step = super().build_step(settings, spec)
        return step if settings.q_lambda is None else OnPolicyStep(**vars(step))

    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        n_quantiles = {"quantile": 32, "implicit": 8}.get(settings.distribution)
        final_epsilon = 0.0 if settings.noisy else None
        settings = settings.fill_defaults(batch_size=64, n_quantiles=n_quantiles, exploration_final_eps=final_epsilon)
        if settings.fitted:  # each update phase is one iteration, whose targets are fixed before it
            train_freq = settings.train_freq or max(1, _STEPS_PER_ITERATION // spec.n_envs)
            period = _STEPS_PER_ITERATION if isinstance(train_freq, tuple) else train_freq * spec.n_envs
            updates = round(_UPDATES_PER_ITERATION * (1 if settings.train_freq else period / _STEPS_PER_ITERATION))
            defaults = {"train_freq": train_freq, "gradient_steps": updates, "target_update_interval": period}
            settings = settings.fill_defaults(**defaults)
        if settings.q_lambda is not None:
            n_epochs = None if settings.gradient_steps else 2 if settings.torso else 4
            rollout_length = max(_MIN_ROLLOUT_LENGTH, _ROLLOUT_STEPS // spec.n_envs)
            settings = settings.fill_defaults(n_epochs=n_epochs, train_freq=rollout_length)
            sample_count = (settings.n_epochs or 1) * settings.train_freq * spec.n_envs
            settings = settings.fill_defaults(gradient_steps=-(-sample_count // settings.batch_size))
        return super().fill_defaults(settings, spec)

    def get_default_capacity(self, settings: Any) -> int:
        return 1_000_000 if settings.fitted else super().get_default_capacity(settings)

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains = super().get_search_space(settings)
        if settings.q_lambda is not None:
            domains |= {name: list_search_choices(getattr(settings, name)) for name in ("batch_size", "train_freq")}
            return domains | {"q_lambda": (0.3, 0.95)} | ({"n_epochs": [1, 2, 4, 8]} if settings.n_epochs else {})
        if settings.fitted:
            return domains | {"gradient_steps": list_search_choices(settings.gradient_steps)}
        domains["n_steps"] = [1, 3, 5, 8]
        if settings.tau == 1:
            domains["target_update_interval"] = list_search_choices(settings.target_update_interval)
        elif settings.tau:
            domains["tau"] = make_search_range(settings.tau)
        if settings.noisy:
            domains["noise_sigma"] = 0.1, 1.0
        names = _EXTENSIONS if self.searches_extensions else ()
        return domains | {name: [False, True] for name in names if settings.replay or name != "prioritized"}
