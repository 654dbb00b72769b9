"""The builders of the policy-gradient algorithms."""

import dataclasses
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from bellmax.action_layout import ActionLayout
from bellmax.actors.stochastic import StochasticActor
from bellmax.agents.builder import EnvSpec, SearchDomains, StepBuilder
from bellmax.algorithms import components
from bellmax.algorithms.images import build_encoding
from bellmax.algorithms.search_domains import list_search_choices, make_search_range
from bellmax.buffers.on_policy import EpisodeSampler, OnPolicySampler
from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.buffers.samplers import LatestSampler
from bellmax.envs.actions import make_box_codec
from bellmax.errors import SettingError
from bellmax.learners.optimizer import Optimizer, UncenteredRmsProp
from bellmax.learners.policy_gradient import PolicyGradientLearner
from bellmax.learners.policy_heads import CategoricalPolicy, GaussianPolicy, PolicyHead, SdePolicy
from bellmax.learners.trust_region import TrustRegionLearner
from bellmax.loops.asynchronous_step import AsynchronousStep
from bellmax.loops.policy_gradient_step import PolicyGradientStep
from bellmax.networks.actor_critic import Mlp
from bellmax.networks.policy_value import PolicyValueNetworks
from bellmax.schedules import to_knots

_ROLLOUT_SIZE, _MIN_ROLLOUT_LENGTH = 2048, 32  # transitions over all envs; vector steps
_SDE_LOG_STD = -2.0  # the noise sums over all features, so each needs a smaller deviation
_TRPO_FIELDS = (
    "cg_max_steps",
    "cg_damping",
    "line_search_shrinking_factor",
    "line_search_max_iter",
    "sub_sampling_factor",
)


class PolicyGradientBuilder(StepBuilder):
    """Composes a `PolicyGradientStep`. Each method takes the resolved settings, except the first two."""

    step_class: ClassVar[type[PolicyGradientStep]] = PolicyGradientStep

    def resolve_settings(self, settings: Any, spec: EnvSpec) -> Any:
        settings, is_box = components.resolve_network_settings(settings, spec), isinstance(spec.action_space, Box)
        if getattr(settings, name := "use_action_masks" if is_box else "use_sde"):
            raise SettingError(f"{name}=True does not apply to the actions {spec.action_space}.")
        has_dense_torso = settings.torso and not isinstance(spec.observation_space, Dict | Tuple)
        settings = settings.fill_defaults(net_arch=() if has_dense_torso else (64, 64), use_action_masks=not is_box)
        return self.fill_defaults(settings.fill_defaults(critic_net_arch=settings.net_arch), spec)

    @abstractmethod
    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        """Return `settings` with the algorithm's `n_steps` and `learning_rate`."""

    def build_step(self, settings: Any, spec: EnvSpec) -> PolicyGradientStep:
        learner, buffer = self.build_learner(settings, spec), components.build_buffer(settings, spec, n_steps=1)
        row_count = LatestSampler.compute_row_count(settings.n_steps, 1, buffer.stack_size)
        sampler = self.build_sampler(settings, dataclasses.replace(buffer, capacity=spec.n_envs * row_count))
        sde_period = settings.n_steps if settings.sde_sample_freq == -1 else settings.sde_sample_freq
        is_episodic = isinstance(sampler, EpisodeSampler)
        return self.step_class(
            learner=learner,
            actor=StochasticActor(learner),
            sampler=sampler,
            action_layout=components.get_action_layout(spec),
            update_period=settings.n_episodes if is_episodic else sampler.size,
            is_episodic=is_episodic,
            gradient_steps=sampler.batch_count,
            target_period=None,
            exploration_repeat=sde_period if settings.use_sde else 1,
            clip_rewards=settings.clip_rewards,
            acts_before_update=False,
        )

    def build_sampler(self, settings: Any, buffer: ReplayBuffer) -> OnPolicySampler:
        batch_size = min(settings.batch_size, settings.n_steps * buffer.n_envs)
        return OnPolicySampler(buffer, settings.n_steps, batch_size, settings.epoch_count)

    def build_learner(self, settings: Any, spec: EnvSpec) -> PolicyGradientLearner:
        coefficients = {"ent_coef": settings.ent_coef, "vf_coef": settings.vf_coef}
        return PolicyGradientLearner(**self.get_learner_fields(settings, spec), **coefficients)

    def get_learner_fields(self, settings: Any, spec: EnvSpec) -> dict[str, Any]:
        """Return the constructor arguments of `PolicyGradientLearner` that have no default."""
        if isinstance(spec.action_space, Box):
            masks: dict[str, Any] = {"action_layout": ActionLayout(()), "mask_model": None, "mask_obs_key": None}
            head = _build_gaussian_head(settings, spec)
        else:
            masks = components.get_mask_fields(dataclasses.replace(settings, activation_fn="relu"), spec)
            head = CategoricalPolicy(masks["action_layout"].shape)
        names = "normalize_observations", "normalize_rewards", "normalize_advantage", "gae_lambda"
        return (
            {name: getattr(settings, name) for name in names}
            | masks
            | {
                "encoding": build_encoding(settings, spec),
                "optimizer": self.build_optimizer(settings),
                "networks": _build_networks(settings, spec, head.output_size),
                "head": head,
            }
        )

    def build_optimizer(self, settings: Any) -> Optimizer:
        if settings.optimizer == "rmsprop":
            epsilon = getattr(settings, "rms_prop_eps", settings.adam_epsilon)
            return UncenteredRmsProp(to_knots(settings.learning_rate), settings.max_grad_norm, epsilon)
        return components.build_optimizer(settings, settings.learning_rate)

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains: SearchDomains = {"learning_rate": make_search_range(max(to_knots(settings.learning_rate)))}
        if settings.net_arch:
            domains["net_arch"] = list(zip(*map(list_search_choices, settings.net_arch), strict=True))
        if hasattr(settings, "ent_coef"):
            domains["ent_coef"] = [0.0, 0.001, 0.01, 0.03]
        return domains | super().get_search_space(settings)


def _build_gaussian_head(settings: Any, spec: EnvSpec) -> PolicyHead:
    codec = make_box_codec(spec.action_space)
    radius = (np.array(codec.high) - codec.low) / 2
    if settings.log_std_init is None:
        log_std = np.full(len(radius), _SDE_LOG_STD if settings.use_sde else 0.0)
    else:  # it is in the env's units, as in Stable-Baselines3, unless tanh scales the actions
        log_std = settings.log_std_init - np.log(np.where((radius > 0) & (not settings.squash_output), radius, 1))
    if settings.use_sde:
        return SdePolicy(tuple(log_std.tolist()), settings.full_std, settings.use_expln, settings.squash_output)
    return GaussianPolicy(tuple(log_std.tolist()))


def _build_networks(settings: Any, spec: EnvSpec, output_size: int) -> PolicyValueNetworks:
    # As in Stable-Baselines3, `activation_fn` applies only to the layers after the torso.
    torso, torso_sizes = components.build_torso(dataclasses.replace(settings, activation_fn="relu"), spec)
    norms = settings.layer_norm, settings.norm_every_layer
    actor, critic = (
        Mlp(sizes, None, settings.activation_fn, *norms) for sizes in (settings.net_arch, settings.critic_net_arch)
    )
    return PolicyValueNetworks(
        encoder=Mlp(torso_sizes, None, "relu", *norms, torso=torso),
        actor=actor,
        critic=critic if getattr(settings, "use_baseline", True) else None,
        output_size=output_size,
        shares_encoder=settings.share_features_extractor,
        is_orthogonal=settings.ortho_init,
    )


def _get_rollout_length(spec: EnvSpec) -> int:
    return max(_MIN_ROLLOUT_LENGTH, _ROLLOUT_SIZE // spec.n_envs)


def _get_rollout_domains(settings: Any) -> SearchDomains:
    return {"n_steps": list_search_choices(settings.n_steps), "gae_lambda": [0.8, 0.9, 0.95, 1.0]}


class PPOBuilder(PolicyGradientBuilder):
    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        settings = settings.fill_defaults(n_steps=_get_rollout_length(spec))
        batch_size = max(64, settings.n_steps * spec.n_envs // 32)
        return settings.fill_defaults(batch_size=batch_size, learning_rate=(2.5e-4 if settings.torso else 1e-3, 0.0))

    def build_learner(self, settings: Any, spec: EnvSpec) -> PolicyGradientLearner:
        limits = {"clip_range": to_knots(settings.clip_range), "target_kl": settings.target_kl}
        limits["clip_range_vf"] = settings.clip_range_vf and to_knots(settings.clip_range_vf)
        return dataclasses.replace(super().build_learner(settings, spec), **limits)

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains: SearchDomains = {"batch_size": list_search_choices(settings.batch_size), "n_epochs": [2, 4, 10, 20]}
        return super().get_search_space(settings) | _get_rollout_domains(settings) | domains


class TRPOBuilder(PolicyGradientBuilder):
    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        return settings.fill_defaults(n_steps=_get_rollout_length(spec), batch_size=128, learning_rate=1e-3)

    def build_learner(self, settings: Any, spec: EnvSpec) -> PolicyGradientLearner:
        fields = {name: getattr(settings, name) for name in _TRPO_FIELDS}
        return TrustRegionLearner(**self.get_learner_fields(settings, spec), **fields, max_kl=settings.target_kl)

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains = super().get_search_space(settings) | _get_rollout_domains(settings)
        return domains | {"target_kl": make_search_range(settings.target_kl)}


class A2CBuilder(PolicyGradientBuilder):
    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        optimizer = "adam" if settings.optimizer_class else "rmsprop"
        return settings.fill_defaults(n_steps=5, learning_rate=(7e-4, 0.0), optimizer=optimizer)

    def get_search_space(self, settings: Any) -> SearchDomains:
        return super().get_search_space(settings) | (_get_rollout_domains(settings) if settings.n_steps > 1 else {})


class A3CBuilder(A2CBuilder):
    step_class = AsynchronousStep


class REINFORCEBuilder(PolicyGradientBuilder):
    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        return settings.fill_defaults(n_steps=1000, n_episodes=spec.n_envs, learning_rate=(1e-3, 0.0))

    def build_sampler(self, settings: Any, buffer: ReplayBuffer) -> OnPolicySampler:
        return EpisodeSampler(buffer, settings.n_steps, settings.batch_size, 1, settings.n_episodes)

    def build_learner(self, settings: Any, spec: EnvSpec) -> PolicyGradientLearner:
        return dataclasses.replace(super().build_learner(settings, spec), sums_episodes=True)

    def get_search_space(self, settings: Any) -> SearchDomains:
        return super().get_search_space(settings) | {"n_episodes": list_search_choices(settings.n_episodes)}
