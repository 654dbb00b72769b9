"""The base class of the neural agents with discrete actions."""

import dataclasses
from typing import Any

import numpy as np

from bellmax.actors.epsilon_greedy import EpsilonGreedyActor
from bellmax.agents.neural_agent import NeuralAgent
from bellmax.envs.actions import DiscreteCodec
from bellmax.inference.action_values import select_action_values
from bellmax.validation import make_float_validator


class QAgent(NeuralAgent):
    """A neural agent with discrete actions, whose greedy policy maximizes `q_values`.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    action_codec: DiscreteCodec
    _assigned_epsilon: float | None = None

    @property
    def exploration_rate(self) -> float:
        """The current epsilon of the epsilon-greedy policy. An assigned value holds until the next `learn`."""
        if self._assigned_epsilon is not None:
            return self._assigned_epsilon
        return self.trainer.train_step.actor.get_metrics(self.trainer.compute_progress())["epsilon"]

    @exploration_rate.setter
    def exploration_rate(self, value: float) -> None:
        self._reject_while_training("The setter of exploration_rate")
        if not isinstance(self.trainer.train_step.actor, EpsilonGreedyActor):
            raise AttributeError(f"exploration_rate needs an EpsilonGreedyActor, which {type(self).__name__} lacks.")
        self._assigned_epsilon = make_float_validator(0, 1)("exploration_rate", value)

    def run_training(self, *args: Any, **kwargs: Any) -> None:
        self._assigned_epsilon = None
        super().run_training(*args, **kwargs)

    def _get_exploration(self) -> tuple[Any, Any]:
        actor, progress = super()._get_exploration()
        if self._assigned_epsilon is None:
            return actor, progress
        # This actor's epsilon equals the progress, so one compiled program serves every value.
        return dataclasses.replace(actor, initial_epsilon=0.0, final_epsilon=1.0, fraction=1.0), self._assigned_epsilon

    def q_values(self, observation: Any, action: Any = None, *, action_masks: Any = None) -> np.ndarray:
        """Return the estimated discounted return Q(s, a), in the env's reward units.

        Args:
            observation: One observation, or a batch with a leading batch axis.
            action: An action in the env's action space, or one per observation. None selects all actions.
            action_masks: Booleans, true for legal actions. None uses the mask that is in the observation or that the
                agent learned in training, if there is one.

        Returns:
            An array of shape (*batch, actions), or (*batch,) if `action` is specified. Illegal actions are `-inf`.

        Raises:
            EnvError: If `observation` or `action` does not match its space.
        """
        masks = self._validate_masks(observation, action_masks)
        values = self.trainer.get_predictor().run_method("compute_q_values", observation, *masks)
        return select_action_values(values, action, self.action_codec)

    def _select_greedy_action(self, observation: Any, action_masks: Any) -> np.ndarray:
        masks = {} if action_masks is None else {"action_masks": action_masks}  # an override may lack the keyword
        return np.asarray(self.q_values(observation, **masks)).argmax(axis=-1)
