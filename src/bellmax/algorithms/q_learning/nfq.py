"""Neural fitted Q-iteration."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from bellmax.agents.q_agent import QAgent
from bellmax.algorithms.q_learning.builder import DQNBuilder
from bellmax.algorithms.q_learning.settings import DQNSettings
from bellmax.callbacks.base import Callbacks, iter_callbacks, run_until_due, start_callbacks
from bellmax.compilation import programs
from bellmax.compilation.fork_guard import reject_forked_child
from bellmax.envs.actions import DiscreteCodec
from bellmax.envs.masks import flatten_mask
from bellmax.envs.observations import pack_observation
from bellmax.errors import SettingError
from bellmax.learners.q_learning import QLearner
from bellmax.loops import offline_loop
from bellmax.training.snapshots import ensure_mask_model
from bellmax.validation import make_int_validator, to_finite_array

_FIT_SETTINGS = {"distribution": None, "munchausen": False, "double": False, "prioritized": False, "n_steps": 1}


class NFQ(QAgent):
    """Neural fitted Q-iteration (Riedmiller 2005).

    Each iteration fixes the targets r + gamma max_a Q(s', a), and regresses on all stored transitions. `learn` collects
    `train_freq` vector steps before each iteration. `fit` trains offline on a dataset.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = DQNBuilder()
    defaults = DQNSettings(fitted=True, double=False, n_steps=1)
    action_codec: DiscreteCodec
    _offline_loop: offline_loop.OfflineLoop | None = None

    @property
    def num_timesteps(self) -> int:
        """The number of transitions taken from the env. During `fit`, the number of its iterations so far."""
        return self._offline_loop.step_count if self._offline_loop else super().num_timesteps

    def fit(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        *,
        next_action_masks: Any = None,
        iterations: int = 400,
        callback: Callbacks = None,
    ) -> Self:
        """Train on a fixed dataset of N transitions in any order, without stepping the env.

        Args:
            observations: Shape (N, *observation_shape).
            actions: N actions in the env's action space.
            rewards: Shape (N,).
            next_observations: Shape (N, *observation_shape).
            terminated: Booleans of shape (N,), true where the next state is terminal. A truncation is not terminal.
            next_action_masks: Booleans of shape (N, actions), true for the legal actions in the next state.
            iterations: The number of iterations. Each recomputes the targets and takes `gradient_steps` updates.
            callback: As in `learn`.

        Returns:
            The agent itself.

        Raises:
            SettingError: If the arrays are empty, non-finite or of unequal length; or if `distribution`, `munchausen`,
                `double`, `prioritized` or `n_steps` > 1 is set.
        """
        self._reject_while_training("fit")
        reject_forked_child("fit")
        count = make_int_validator(1)("iterations", iterations)
        for name, expected in _FIT_SETTINGS.items():
            if (value := getattr(self, name)) != expected:
                raise SettingError(f"NFQ.fit requires {name}={expected!r}, but got {value!r}.")
        columns = observations, actions, rewards, next_observations, terminated
        data = self._validate_transitions(*columns, next_action_masks)
        make_int_validator(1)("gradient_steps", self.gradient_steps)
        learner, state = self.trainer.train_step.learner, self.trainer.get_snapshot().learner
        assert isinstance(learner, QLearner)
        if data.next_mask is not None:
            state, self._had_masks = ensure_mask_model(learner, state, self.seed, has_masks=True), True
        device, callbacks = programs.limit_threads(self.device, self.n_threads), list(iter_callbacks(callback))
        loop = self._offline_loop = offline_loop.OfflineLoop(learner, state, data, self.settings, count, device)

        def run_steps(max_steps: int) -> int:
            try:
                return loop.run_steps(max_steps)
            finally:
                synced = dataclasses.replace(learner, tau=learner.tau and 1.0).update_target(loop.state)
                self.trainer.replace_learner(jax.tree.map(np.array, synced))

        try:
            with start_callbacks(callbacks, self, {"self": self, "total_timesteps": count}):
                while loop.step_count < count and not run_until_due(callbacks, self, run_steps):
                    pass
        finally:
            self._offline_loop = None
        return self

    def _validate_transitions(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, masks: Any) -> Any:
        encoding, action_layout = self.trainer.train_step.learner.encoding, self.action_codec.action_layout
        reward = to_finite_array("rewards", reward, np.float32).ravel()
        terminal = to_finite_array("terminated", done, np.float32).ravel()
        if not np.isin(terminal, (0, 1)).all():
            raise SettingError("terminated must contain only true and false.")
        obs, next_obs = (pack_observation(encoding, array).reshape(-1, *encoding.shape) for array in (obs, next_obs))
        action = self.action_codec.from_env(action)
        lengths = [len(column) for column in (obs, action, reward, next_obs, terminal)]
        if len(set(lengths)) > 1 or not lengths[0]:
            raise SettingError(f"fit needs a row for each transition in all five arrays, but got lengths {lengths}.")
        if masks is not None:
            try:
                masks = flatten_mask(masks, action_layout, reward.shape) | (terminal[:, None] == 1)
            except ValueError as error:
                raise SettingError(f"next_action_masks is invalid: {error}.") from error
            if not (is_valid := action_layout.has_legal_action(masks)).all():
                raise SettingError(f"next_action_masks allows no action in non-terminal row {is_valid.argmin()}.")
        reward = np.clip(reward, -1, 1) if self.clip_rewards else reward
        return offline_loop.Transitions(obs, action, reward, np.float32(self.gamma) * (1 - terminal), next_obs, masks)
