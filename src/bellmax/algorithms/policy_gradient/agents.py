"""The policy-gradient agents."""

from typing import Any, Self

import numpy as np

from bellmax.agents.neural_agent import NeuralAgent
from bellmax.algorithms.policy_gradient import builders
from bellmax.algorithms.policy_gradient.settings import A2CSettings, PPOSettings, REINFORCESettings, TRPOSettings
from bellmax.envs.actions import DiscreteCodec
from bellmax.errors import SettingError


class PolicyGradientAgent(NeuralAgent):
    """An on-policy agent with a stochastic policy, for discrete or continuous actions.

    `learn` finishes its last rollout, so it may take more steps than requested.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    def predict_values(self, observation: Any) -> np.ndarray:
        """Return the critic's estimate of the discounted return, V(s).

        Args:
            observation: One observation, or a batch with a leading batch axis.

        Returns:
            The values in the env's reward units, of shape () or (batch,).

        Raises:
            SettingError: If the agent has no critic.
        """
        if not getattr(self._settings, "use_baseline", True):
            raise SettingError("predict_values needs a critic, but use_baseline=False.")
        return self.trainer.get_predictor().run_method("compute_values", observation)

    def action_probabilities(self, observation: Any, *, action_masks: Any = None) -> np.ndarray:
        """Return the policy's probability of each discrete action, which is 0 for an illegal one.

        Args:
            observation: One observation, or a batch with a leading batch axis.
            action_masks: True for each legal action, as in `predict`.

        Returns:
            The probabilities, with the shape and order of a DQN's `q_values`.

        Raises:
            SettingError: If the actions are continuous.
        """
        if not isinstance(self.action_codec, DiscreteCodec):
            raise SettingError(f"action_probabilities needs discrete actions, but the space is {self.action_space}.")
        masks = self._validate_masks(observation, action_masks)
        return self.trainer.get_predictor().run_method("compute_probabilities", observation, *masks)


class REINFORCE(PolicyGradientAgent):
    """The Monte Carlo policy gradient (Williams 1992): one update from each `n_episodes` complete episodes.

    `use_baseline`, the default, subtracts a learned V(s) from the returns, which lowers their variance.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = builders.REINFORCEBuilder()
    defaults = REINFORCESettings()


class ActorCritic(PolicyGradientAgent):
    """One-step actor-critic (Sutton and Barto 2018, section 13.5): the TD error is the advantage of each step.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = builders.A2CBuilder()
    defaults = A2CSettings(n_steps=1)


class A2C(PolicyGradientAgent):
    """Advantage actor-critic (Mnih et al. 2016), synchronous: one update from `n_steps` steps of every env.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = builders.A2CBuilder()
    defaults = A2CSettings()


class A3C(PolicyGradientAgent):
    """Asynchronous advantage actor-critic (Mnih et al. 2016), with `n_actors` workers on Ray.

    Each worker computes the gradient of `n_steps` steps on its copy of the weights. The learner applies it with a
    shared optimizer, and returns the new weights to that worker alone. Requires the `ray` extra.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = builders.A3CBuilder()
    defaults = A2CSettings(n_steps=20, n_actors=4)


class TRPO(PolicyGradientAgent):
    """Trust region policy optimization (Schulman et al. 2015): the best step within `target_kl` of the old policy.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = builders.TRPOBuilder()
    defaults = TRPOSettings()


class PPO(PolicyGradientAgent):
    """Proximal policy optimization (Schulman et al. 2017): `n_epochs` passes over each rollout, with a clipped ratio.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = builders.PPOBuilder()
    defaults = PPOSettings()


class MaskablePPO(PPO):
    """`PPO` under its name in sb3-contrib. Every agent with discrete actions uses an env's action masks.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    def learn(self, *args: Any, use_masking: bool | None = None, **kwargs: Any) -> Self:
        """Train as in `Agent.learn`. `use_masking`, if given, must equal the setting `use_action_masks`."""
        if use_masking not in (None, self.use_action_masks):
            raise SettingError(f"Pass use_action_masks={use_masking} to the constructor, instead of use_masking.")
        return super().learn(*args, **kwargs)
