"""DQN and its named variants, which differ only in their default settings."""

from typing import Any

import numpy as np

from bellmax.agents.q_agent import QAgent
from bellmax.algorithms.q_learning.builder import DQNBuilder
from bellmax.algorithms.q_learning.settings import DQNSettings
from bellmax.errors import SettingError
from bellmax.learners.value_heads import CategoricalHead, QuantileHead


class DQN(QAgent):
    """Deep Q-network (Mnih et al. 2015), for discrete actions.

    The extensions are settings that can be combined: `double`, `dueling`, `prioritized`, `noisy`, `munchausen`,
    `layer_norm`, `n_steps`, `distribution`, `replay` and `target_network`. The defaults are a double, dueling DQN with
    3-step returns and layer normalization. `DQN.load` also loads the other agents that use `DQNSettings`.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = DQNSettings()
    builder = DQNBuilder(searches_extensions=True)
    loads_variants = True  # read by `serialization.read_settings`

    def return_distribution(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the categorical distribution of each action's discounted return.

        Args:
            observation: One observation, or a batch with a leading batch axis.

        Returns:
            `(atoms, probabilities)`, of shapes (n_atoms,) and (*batch, actions, n_atoms). The atoms are in the env's
            reward units.

        Raises:
            SettingError: If `distribution` is not "categorical".
        """
        head = getattr(self.trainer.train_step.learner, "value_head", None)
        if not isinstance(head, CategoricalHead):
            raise SettingError("return_distribution needs distribution='categorical', as in C51 and Rainbow.")
        atoms = np.array(head.get_atoms(self.trainer.get_snapshot().learner.policy.returns))
        return atoms, self.trainer.get_predictor().run_method("compute_probabilities", observation)

    def return_quantiles(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the quantiles of each action's discounted return.

        Args:
            observation: One observation, or a batch with a leading batch axis.

        Returns:
            `(levels, quantiles)`, of shapes (levels,) and (*batch, actions, levels). The levels are in (0, 1), and the
            quantiles are in the env's reward units.

        Raises:
            SettingError: If `distribution` is neither "quantile" nor "implicit".
        """
        head = getattr(self.trainer.train_step.learner, "value_head", None)
        if not isinstance(head, QuantileHead):
            raise SettingError("return_quantiles needs distribution='quantile' or 'implicit', as in QRDQN and IQN.")
        levels = np.array(head.get_quantile_levels()[0])
        return levels, self.trainer.get_predictor().run_method("compute_quantiles", observation)


class C51(DQN):
    """`DQN` with a categorical return distribution on `n_atoms` atoms (Bellemare et al. 2017).

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = DQNSettings(distribution="categorical")


class Rainbow(DQN):
    """`DQN` with all six extensions of Hessel et al. 2018.

    They are double Q-learning, a dueling head, n-step returns, prioritized replay, noisy layers, and a categorical
    return distribution.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = DQNSettings(distribution="categorical", prioritized=True, noisy=True)
    builder = DQNBuilder()


class QRDQN(DQN):
    """`DQN` with quantile regression at `n_quantiles` fixed levels (Dabney et al. 2018a).

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = DQNSettings(distribution="quantile")


class IQN(DQN):
    """`DQN` with an implicit quantile network, which takes the quantile level as an input (Dabney et al. 2018b).

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    defaults = DQNSettings(distribution="implicit")
