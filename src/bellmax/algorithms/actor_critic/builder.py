"""The builders of the agents for continuous actions."""

import dataclasses
from typing import Any

from bellmax.actors.base import Actor
from bellmax.actors.noise_actor import ActionNoiseActor, SdeActor
from bellmax.agents.builder import EnvSpec, SearchDomains
from bellmax.algorithms.components import build_optimizer, build_torso
from bellmax.algorithms.neural_builder import NeuralBuilder
from bellmax.algorithms.search_domains import make_search_range
from bellmax.envs.actions import make_box_codec
from bellmax.errors import SettingError
from bellmax.learners.actor_critic import ActorCriticLearner, EntropyConfig
from bellmax.learners.critic_variants import CrossQLearner, TruncatedQuantileLearner
from bellmax.learners.optimizer import Adam, LowMomentumAdam
from bellmax.learners.value_heads import PooledQuantileHead, ScalarHead, ValueHead
from bellmax.networks.actor_critic import ActorCriticNetworks, Mlp, SdeConfig
from bellmax.networks.batch_renorm import RenormConfig
from bellmax.settings.policies import LinearPolicy
from bellmax.validation import MAX_COUNT


class ActorCriticBuilder(NeuralBuilder):
    """Builds DDPG, TD3, SAC and TQC from `ActorCriticSettings`."""

    shares_presets = uses_net_arch = has_target_network = True
    steps_per_update = 1

    def build_learner(self, settings: Any, spec: EnvSpec) -> ActorCriticLearner:
        layer_options = settings.activation_fn, settings.layer_norm, settings.norm_every_layer
        torso, torso_sizes = build_torso(settings, spec)
        action_size = len(make_box_codec(spec.action_space).low)
        fields = self.get_learner_fields(settings, spec)
        fields["optimizer"] = dataclasses.replace(fields["optimizer"], weight_decay=settings.critic_weight_decay)
        sde = SdeConfig(settings.log_std_init, settings.use_expln, settings.clip_mean) if settings.use_sde else None
        head = _build_value_head(settings)
        return (TruncatedQuantileLearner if settings.n_quantiles else ActorCriticLearner)(
            **fields,
            value_head=head,
            actor_optimizer=build_optimizer(settings, settings.actor_learning_rate),
            networks=ActorCriticNetworks(
                encoder=Mlp(torso_sizes, None, *layer_options, torso=torso),
                actor=Mlp(settings.net_arch, action_size * (2 if settings.soft and not sde else 1), *layer_options),
                critic=Mlp(
                    settings.critic_net_arch,
                    head.outputs_per_action,
                    *layer_options,
                    action_layer=settings.action_layer,
                ),
                n_critics=settings.n_critics,
                sde=sde,
            ),
            action_size=action_size,
            policy_delay=settings.policy_delay,
            target_period=settings.target_update_interval or 1,
            target_noise=(settings.target_policy_noise, settings.target_noise_clip),
            entropy=_build_entropy_config(settings) if settings.soft else None,
        )

    def build_actor(self, settings: Any, learner: Any) -> Actor:
        def broadcast_setting(name: str) -> tuple[float, ...]:
            value, size = getattr(settings, f"action_noise_{name}"), learner.action_size
            if isinstance(value, tuple) and len(value) != size:
                raise SettingError(f"action_noise_{name} has {len(value)} entries, but an action has {size}.")
            return value if isinstance(value, tuple) else (value,) * size

        mean, sigma, initial = map(broadcast_setting, ("mean", "sigma", "initial"))
        fields = learner, mean, sigma, initial, settings.action_noise_theta, settings.action_noise_dt
        if not settings.use_sde:
            return ActionNoiseActor(*fields)
        rollout_length = MAX_COUNT if isinstance(settings.train_freq, tuple) else settings.train_freq
        period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else rollout_length
        return SdeActor(*fields, period, settings.use_sde_at_warmup)

    def fill_defaults(self, settings: Any, spec: EnvSpec) -> Any:
        settings = super().fill_defaults(settings.fill_defaults(batch_size=128), spec)
        action_size = len(make_box_codec(spec.action_space).low)
        if self.has_target_network:
            interval = 1 if settings.soft else settings.policy_delay
            settings = settings.fill_defaults(tau=0.01, target_update_interval=interval)
        return settings.fill_defaults(
            critic_net_arch=(128, 128) if spec.policy == LinearPolicy else settings.net_arch,
            actor_learning_rate=settings.learning_rate,
            action_noise_sigma=0.0 if settings.soft else 0.2,
            target_entropy=-float(action_size) if settings.soft else None,
        )

    def get_default_capacity(self, settings: Any) -> int:
        return 1_000_000

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains = super().get_search_space(settings)
        domains["n_steps"] = [1, 3, 5, 8]
        if self.has_target_network:
            domains["tau"] = make_search_range(settings.tau)
        if not settings.soft and isinstance(settings.action_noise_sigma, float):
            domains["action_noise_sigma"] = 0.05, 0.5
        if settings.soft and isinstance(settings.ent_coef, str):
            domains["target_entropy"] = [settings.target_entropy * factor for factor in (0.5, 1, 2)]
        return domains


class CrossQBuilder(ActorCriticBuilder):
    shares_presets = has_target_network = False

    def build_learner(self, settings: Any, spec: EnvSpec) -> ActorCriticLearner:
        learner = super().build_learner(settings, spec)
        config = RenormConfig(settings.batch_norm_momentum, settings.batch_norm_eps, settings.renorm_warmup_steps)
        critic = learner.networks.critic.clone(renorm=config if settings.batch_norm else None)
        fields: dict[str, Any] = {"networks": dataclasses.replace(learner.networks, critic=critic)}
        for name in ("optimizer", "actor_optimizer"):
            if isinstance(optimizer := getattr(learner, name), Adam):
                fields[name] = LowMomentumAdam(**vars(optimizer))
        return CrossQLearner.from_learner(learner, **fields)


def _build_value_head(settings: Any) -> ValueHead:
    if not settings.n_quantiles:
        return ScalarHead(1, settings.normalize_rewards, huber=settings.loss == "huber")
    kept_count = settings.n_critics * (settings.n_quantiles - settings.top_quantiles_to_drop_per_net)
    return PooledQuantileHead(settings.n_quantiles, settings.normalize_rewards, implicit=False, kept_count=kept_count)


def _build_entropy_config(settings: Any) -> EntropyConfig:
    if not isinstance(settings.ent_coef, str):
        return EntropyConfig(settings.ent_coef, None)
    _, _, initial_value = settings.ent_coef.partition("_")
    return EntropyConfig(float(initial_value) if initial_value else None, settings.target_entropy)
