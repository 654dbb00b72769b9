"""The agents for continuous actions."""

from typing import Any

import numpy as np

from bellmax.actors.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from bellmax.agents.neural_agent import NeuralAgent
from bellmax.algorithms.actor_critic.builder import ActorCriticBuilder, CrossQBuilder
from bellmax.algorithms.actor_critic.settings import ActorCriticSettings, CrossQSettings
from bellmax.envs.actions import BoxCodec


class ActorCriticAgent(NeuralAgent):
    """The base class of DDPG, TD3, SAC, TQC and CrossQ. The action space must be a bounded `Box`."""

    builder = ActorCriticBuilder()
    action_codec: BoxCodec

    @property
    def action_noise(self) -> NormalActionNoise | OrnsteinUhlenbeckActionNoise:
        """The exploration noise that the `action_noise_*` settings define."""
        mean, sigma = self.action_noise_mean, self.action_noise_sigma
        theta_and_dt = self.action_noise_theta, self.action_noise_dt
        if theta_and_dt == (1, 1):
            return NormalActionNoise(mean, sigma)
        return OrnsteinUhlenbeckActionNoise(mean, sigma, *theta_and_dt, self.action_noise_initial)

    def scale_action(self, action: Any) -> np.ndarray:
        """Map the env's `action`, one or a batch, to [-1, 1], as `replay_buffer.add` expects. The shape is kept."""
        shape = np.shape(action)
        return self.action_codec.from_env(action, shape[: len(shape) - len(self.action_codec.shape)]).reshape(shape)

    def unscale_action(self, scaled_action: Any) -> np.ndarray:
        """Map `scaled_action`, one or a batch, from [-1, 1] to the env's bounds. The shape is kept."""
        scaled = np.asarray(scaled_action)
        return self.action_codec.to_env(scaled.reshape(-1, len(self.action_codec.low))).reshape(scaled.shape)

    def q_values(self, observation: Any, action: Any = None) -> np.ndarray:
        """Return Q(s, a) in the env's reward units: the minimum over the critics, or in TQC the mean.

        Args:
            observation: One observation, or a batch with a leading batch axis.
            action: An action in the env's action space, or one per observation. None uses the deterministic policy.

        Returns:
            An array of shape (*batch,).
        """
        predictor = self.trainer.get_predictor()
        if action is None:
            return predictor.run_method("compute_q_values", observation)
        scaled_action = self.action_codec.from_env(action, predictor.get_batch_shape(observation))
        return predictor.run_method("compute_q_values", observation, scaled_action)


class DDPG(ActorCriticAgent):
    """Deep deterministic policy gradient (Lillicrap et al. 2016), for continuous actions.

    A deterministic actor is trained by gradient ascent on the critic's Q(s, actor(s)).

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = ActorCriticSettings()


class TD3(ActorCriticAgent):
    """Twin delayed DDPG (Fujimoto et al. 2018), for continuous actions.

    It adds two critics (`n_critics`), delayed actor updates (`policy_delay`) and target policy smoothing
    (`target_policy_noise`) to `DDPG`.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = ActorCriticSettings(n_critics=2, policy_delay=2, target_policy_noise=0.2)


class SAC(ActorCriticAgent):
    """Soft actor-critic (Haarnoja et al. 2018), for continuous actions.

    It trains two critics and a squashed Gaussian actor that maximizes the return plus `ent_coef` times its entropy.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = ActorCriticSettings(n_critics=2, soft=True)


class TQC(ActorCriticAgent):
    """Truncated quantile critics (Kuznetsov et al. 2020): `SAC` whose critics each learn `n_quantiles` quantiles.

    The target pools them and drops the highest, `top_quantiles_to_drop_per_net` for each critic.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = ActorCriticSettings(n_critics=2, soft=True, n_quantiles=25)


class CrossQ(ActorCriticAgent):
    """CrossQ (Bhatt et al. 2024): `SAC` with batch renormalization in the critics, instead of a target network.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = CrossQBuilder()
    defaults = CrossQSettings(n_critics=2, soft=True, policy_delay=3, layer_norm=False)
