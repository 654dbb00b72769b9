"""TD control agents with a Q-table or a linear value function."""

from typing import Any, ClassVar, Final

import numpy as np

from bellmax.agents.agent import Agent
from bellmax.agents.builder import EnvSpec
from bellmax.algorithms.tabular.builder import TabularBuilder
from bellmax.algorithms.tabular.settings import TabularSettings
from bellmax.checkpoints.model_file import ModelFile
from bellmax.envs.actions import DiscreteCodec, make_discrete_codec
from bellmax.envs.make import EnvLike
from bellmax.envs.masks import has_obs_mask
from bellmax.envs.tabular_states import FeatureEncoder, StateIndexer
from bellmax.errors import EnvError, ModelFileError, SettingError
from bellmax.inference.action_values import select_action_values
from bellmax.inference.tabular_prediction import TabularPredictor
from bellmax.learners.tabular import LegalActions, LinearMaskModel, LinearValues, TableValues, TabularLearner
from bellmax.settings.policies import AUTO, LinearPolicy
from bellmax.training.tabular_trainer import TabularTrainer
from bellmax.validation import make_choice_validator

TablePolicy: Final = "TablePolicy"


class TabularAgent(Agent):
    """The base class of the one-step, epsilon-greedy TD control agents. It trains with NumPy, without replay."""

    defaults = TabularSettings()
    builder = TabularBuilder()
    _target_type: ClassVar[str]
    trainer: TabularTrainer
    action_codec: DiscreteCodec

    def __init__(self, env: EnvLike, *args: Any, policy: str = TablePolicy, **settings: Any) -> None:
        if args:
            raise SettingError(f"{type(self).__name__} takes env first, then only keywords, but got {args!r}.")
        super().__init__(policy, env, **settings)

    def _validate_policy(self, policy: Any) -> str:
        return make_choice_validator(TablePolicy, LinearPolicy)("policy", TablePolicy if policy == AUTO else policy)

    def build_trainer(self, spec: EnvSpec, saved: ModelFile | None) -> TabularTrainer:
        self._resolve_settings(spec)
        action_layout = make_discrete_codec(self.action_space).action_layout
        if action_layout.is_branched:
            raise EnvError(f"{self.action_space} has too many action combinations for a Q-table. Use DQN.")
        reads_mask = self.use_action_masks and has_obs_mask(self.observation_space, self.action_space)
        is_table, (n_actions,) = self.policy_spec == TablePolicy, action_layout.shape
        if self.initial_value and not is_table:
            raise SettingError(f"initial_value={self.initial_value} needs TablePolicy. Linear weights start at 0.")
        state_encoder = (StateIndexer if is_table else FeatureEncoder)(self.observation_space, n_actions)
        shape = 2 if self._target_type == "double" else 1, state_encoder.size, n_actions
        values = saved.arrays["learner/values"] if saved else np.full(shape, self.initial_value)
        if saved and (values.shape != shape or saved.description["policy"] != self.policy_spec):
            raise ModelFileError(f"The saved values do not fit {type(self).__name__} with {self.policy_spec}.")
        value_functions = [(TableValues if is_table else LinearValues)(array) for array in values]
        learner = TabularLearner(value_functions, n_actions, self._target_type, self.gamma)
        predictor = TabularPredictor(learner, state_encoder, action_layout, reads_mask)
        if saved is None:
            metadata = {"total_steps": 1, "clock": {"steps": 0, "ticks": 0, "updates": 0}}
            return TabularTrainer(predictor, self._settings, metadata)
        legal_masks = saved.arrays["learner/legal"]
        for state in np.flatnonzero(~legal_masks.all(axis=1) & self.use_action_masks).tolist():
            learner.legal_by_state[state] = LegalActions.from_mask(legal_masks[state])
        if self.use_action_masks and "learner/mask_weights" in saved.arrays:
            learner.mask_model = LinearMaskModel(saved.arrays["learner/mask_weights"])
        return TabularTrainer(predictor, self._settings, saved.description)

    @property
    def exploration_rate(self) -> float:
        """The current epsilon of the epsilon-greedy policy."""
        return self.metrics()["epsilon"] or 0.0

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
        values = self.trainer.get_predictor().compute_q_values(observation, action_masks)
        return select_action_values(values, action, self.action_codec)

    def _select_action(self, obs: Any, state: Any, is_first: Any, deterministic: bool, masks: Any) -> tuple[Any, Any]:
        values = self.q_values(obs, **{} if masks is None else {"action_masks": masks})
        if not deterministic:
            rng = self.trainer.prediction_rng
            is_random = rng.random((*values.shape[:-1], 1)) < self.exploration_rate
            values = np.where(is_random & (values > -np.inf), rng.random(values.shape), values)
        return values.argmax(axis=-1), state


class QLearning(TabularAgent):
    """Q-learning (Watkins 1989), with the target r + gamma max_a Q(s', a).

    Args:
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, or an env factory (class or function).
        policy: "TablePolicy" for a Q-table, or "LinearPolicy" for a linear function of the observation's features.
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    _target_type = "max"


class DoubleQLearning(TabularAgent):
    """Double Q-learning (van Hasselt 2010), with the target r + gamma Q_B(s', argmax_a Q_A(s', a)).

    Each update changes one of the two value functions, Q_A, chosen at random. `q_values` returns their mean.

    Args:
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, or an env factory (class or function).
        policy: "TablePolicy" for a Q-table, or "LinearPolicy" for a linear function of the observation's features.
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    _target_type = "double"


class Sarsa(TabularAgent):
    """Sarsa (Rummery and Niranjan 1994), with the on-policy target r + gamma Q(s', a') for the next action a'.

    Args:
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, or an env factory (class or function).
        policy: "TablePolicy" for a Q-table, or "LinearPolicy" for a linear function of the observation's features.
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    _target_type = "sampled"


class ExpectedSarsa(TabularAgent):
    """Expected Sarsa (van Seijen et al. 2009), with the target r + gamma sum_a pi(a | s') Q(s', a).

    Args:
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, or an env factory (class or function).
        policy: "TablePolicy" for a Q-table, or "LinearPolicy" for a linear function of the observation's features.
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    _target_type = "expected"
