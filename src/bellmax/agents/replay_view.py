"""The `replay_buffer` attribute of the off-policy agents, with the interface of Stable-Baselines3's `ReplayBuffer`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from bellmax.envs.actions import DiscreteCodec
from bellmax.envs.masks import MASK_KEY, flatten_mask, has_obs_mask
from bellmax.envs.observations import pack_observation, unpack_observation
from bellmax.errors import EnvError, SettingError
from bellmax.timestep import MID, TERMINAL, TRUNCATED
from bellmax.training.manual_updates import sample_transitions
from bellmax.training.transition_writer import VectorTransition
from bellmax.validation import make_int_validator, to_finite_array

_ACTION_TOLERANCE = 1e-4  # for the rounding of a scaled action
validate_batch_size = make_int_validator(1, 2**20)


class ReplayBufferSamples(NamedTuple):
    """A batch from `replay_buffer.sample`, as NumPy arrays. With `n_steps` above 1, a row is a window of steps.

    Attributes:
        observations: Shape (batch, *observation_shape), or a dict of such arrays. A `Discrete` has the shape (1,).
        actions: Shape (batch, action_size): continuous actions scaled to [-1, 1], or the env's discrete actions.
        next_observations: The observations at the end of each window.
        dones: Shape (batch, 1): 1 where the window ends in a terminal state, and 0 otherwise, as after a truncation.
        rewards: The discounted sum of each window's rewards, of shape (batch, 1).
        discounts: Shape (batch, 1): gamma^k for a window of k steps, or 0 where `dones` is 1. None if `n_steps` is 1.
    """

    observations: Any
    actions: np.ndarray
    next_observations: Any
    dones: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray | None = None


class ReplayView:
    """The replay buffer of `agent`. The transitions themselves stay on the agent's device."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent

    @property
    def n_envs(self) -> int:
        """The number of transitions that one call of `add` takes."""
        return self._agent.n_envs

    @property
    def n_steps(self) -> int:
        """The maximum length of a sampled window."""
        return self._agent.n_steps

    @property
    def gamma(self) -> float:
        """The discount factor within a window."""
        return self._agent.gamma

    @property
    def buffer_size(self) -> int:
        """The capacity per env. An episode of n steps takes n + 1 entries."""
        return max(self._agent.buffer_size // self.n_envs, 1)

    @property
    def full(self) -> bool:
        """Whether the capacity has been reached, so that new transitions replace the oldest."""
        return self._count_rows() >= self.buffer_size

    @property
    def pos(self) -> int:
        """`size()` until the buffer is `full`, and afterwards the write position, which wraps at `buffer_size`."""
        return self._count_rows() % self.buffer_size if self.full else self.size()

    def _get_state(self) -> Any:
        trainer = self._agent.trainer
        if trainer.pending_replay:
            trainer.open_buffer()
        return trainer.loop and trainer.get_buffer()[1]

    def _count_rows(self) -> int:
        state = self._get_state()
        return int(np.max(state.write_counts)) if state else 0

    def size(self) -> int:
        """Return the number of stored transitions per env."""
        state = self._get_state()
        count = int(np.count_nonzero(np.asarray(state.step_type))) if state else 0  # FIRST, which is 0, ends none
        return min(count // self.n_envs, self.buffer_size)

    def reset(self) -> None:
        """Remove every transition. The next `learn` starts new episodes.

        Raises:
            SettingError: If it is called during `learn`.
        """
        self._agent._reject_while_training("replay_buffer.reset")
        self._agent.trainer.clear_buffer()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Sequence[Mapping[str, Any]] | None = None,
        *,
        action_masks: Any = None,
        next_action_masks: Any = None,
    ) -> None:
        """Copy one transition of each env into the buffer. With one env, the leading axis is optional.

        A transition extends the n-step window and the frame stack of the one added before it only if that one was not
        `done`, and its `next_obs` equals this `obs`.

        Args:
            obs: The observations as the training env returns them, of shape (n_envs, *observation_shape).
            next_obs: The observations after the step. At the end of an episode, its final observation.
            action: The env's discrete actions, or continuous actions scaled to [-1, 1] as by `scale_action`.
            reward: The rewards, of shape (n_envs,).
            done: Whether each episode has ended, by termination or by truncation.
            infos: One dict per env. A true "TimeLimit.truncated" marks a truncation, from which targets bootstrap.
            action_masks: The legal actions in `obs`. Required if the env has masks outside its observations.
            next_action_masks: The legal actions in `next_obs`.

        Raises:
            EnvError: If an observation, an action or a mask does not match its space.
            SettingError: If another argument is invalid, or the agent does not learn from a replay buffer.
        """
        self._agent._prepare_replay("replay_buffer.add", action_masks is not None)
        writer, buffer = self._agent.trainer.open_writer(), self._agent.trainer.train_step.sampler.buffer
        if buffer.extras_shapes:
            raise SettingError(f"replay_buffer.add cannot supply the actor's extras, {dict(buffer.extras_shapes)}.")
        step_type = _read_step_types(done, infos, buffer.n_envs)
        is_terminal = step_type == TERMINAL
        transition = VectorTransition(
            obs=self._pack_observations("obs", obs, buffer.n_envs),
            mask=self._read_masks("action_masks", action_masks, obs, np.zeros_like(is_terminal)),
            action=self._encode_actions(action, buffer.n_envs),
            reward=_to_env_vector("reward", reward, buffer.n_envs),
            step_type=step_type,
            next_obs=self._pack_observations("next_obs", next_obs, buffer.n_envs),
            next_mask=self._read_masks("next_action_masks", next_action_masks, next_obs, is_terminal),
        )
        if buffer.stack_size > 1:
            is_same_pixel = transition.obs[:, 1:] == transition.next_obs[:, :-1]
            if not is_same_pixel[~is_terminal].all():
                raise EnvError(
                    "The env stacks frames, so next_obs must be obs shifted by one frame. "
                    'At the end of an episode, pass info["terminal_observation"].'
                )
        writer.add_transition(transition)

    def extend(self, *columns: Sequence[Any]) -> None:
        """Call `add` for each row of `columns`, which are sequences of its positional arguments."""
        for arguments in zip(*columns, strict=True):
            self.add(*arguments)

    def _pack_observations(self, name: str, obs: Any, n_envs: int) -> np.ndarray:
        encoding = self._agent.trainer.train_step.learner.encoding
        packed = pack_observation(encoding, obs).reshape(-1, *encoding.shape)
        if len(packed) != n_envs:
            raise EnvError(f"{name} has {len(packed)} observations, but n_envs={n_envs}. Add one vector step per call.")
        return packed

    def _encode_actions(self, action: Any, n_envs: int) -> np.ndarray:
        codec = self._agent.action_codec
        is_discrete = isinstance(codec, DiscreteCodec)
        array, action_size = to_finite_array("action", action), len(codec.ranges if is_discrete else codec.low)
        if array.size != n_envs * action_size:
            raise EnvError(f"action has shape {array.shape}, but {(n_envs, action_size)} is expected.")
        if is_discrete:
            return codec.from_env(array)
        if np.abs(array).max() > 1 + _ACTION_TOLERANCE:
            raise EnvError(f"action must be in [-1, 1], but is {action!r}. Use model.policy.scale_action(action).")
        return array.reshape(n_envs, action_size)

    def _read_masks(self, name: str, masks: Any, obs: Any, is_terminal: np.ndarray) -> np.ndarray | None:
        agent, step = self._agent, self._agent.trainer.train_step
        if not step.sampler.buffer.mask_size:
            if masks is not None:
                raise SettingError(f"{name} was passed, but the agent trains without action masks.")
            return None
        if masks is None:
            adapter = agent.trainer.env_adapter
            if not (adapter.has_obs_mask if adapter else has_obs_mask(agent.observation_space, agent.action_space)):
                raise SettingError(f"The env has action masks, so replay_buffer.add needs {name}.")
            masks = obs[MASK_KEY]
        try:  # a terminal state's mask is arbitrary
            masks = flatten_mask(masks, step.action_layout, is_terminal.shape) | is_terminal[:, None]
        except ValueError as error:
            raise EnvError(f"{name} is invalid: {error}.") from error
        if not step.action_layout.has_legal_action(masks).all():
            raise EnvError(f"{name} allows no action.")
        return masks

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        """Sample transitions uniformly and with replacement, also if `prioritized`. Training is not affected.

        Args:
            batch_size: The number of transitions.
            env: None, or the training env. The buffer holds what that env returned, so it has no effect.

        Returns:
            Copies of the transitions. Images are at the env's size, also with `downsample`.

        Raises:
            SettingError: If the buffer is empty, or the agent does not learn from a replay buffer.
        """
        agent, batch_size = self._agent, validate_batch_size("batch_size", batch_size)
        agent._prepare_replay("replay_buffer.sample")
        batch, is_terminal = sample_transitions(agent.trainer, batch_size)
        codec = agent.action_codec
        actions = codec.to_env(batch.action) if isinstance(codec, DiscreteCodec) else batch.action
        return ReplayBufferSamples(
            observations=self._unpack_observations(batch.obs),
            actions=np.reshape(actions, (batch_size, -1)),
            next_observations=self._unpack_observations(batch.next_obs),
            dones=is_terminal.astype(np.float32)[:, None],
            rewards=np.reshape(batch.reward, (-1, 1)),
            discounts=np.reshape(batch.discount, (-1, 1)) if agent.n_steps > 1 else None,
        )

    def _unpack_observations(self, stored: Any) -> Any:
        space, encoding = self._agent.observation_space, self._agent.trainer.train_step.learner.encoding
        return _expand_scalars(space, unpack_observation(space, encoding, encoding.decode_from_storage(stored)))

    def __reduce__(self) -> Any:
        raise TypeError("replay_buffer cannot be copied or pickled. Use save_replay_buffer, which takes an io.BytesIO.")

    def __getattr__(self, name: str) -> Any:
        advice = "Read transitions with sample, or all of them with save_replay_buffer."
        raise AttributeError(f"replay_buffer has no attribute {name!r}. {advice}")


def _expand_scalars(space: spaces.Space, obs: Any) -> Any:
    """Give each `Discrete` part of the batch `obs` the shape (batch, 1), as Stable-Baselines3 does."""
    if isinstance(space, spaces.Dict):
        return {key: _expand_scalars(space[key], part) for key, part in obs.items()}
    return obs[:, None] if isinstance(space, spaces.Discrete) else obs


def _to_env_vector(name: str, value: Any, n_envs: int) -> np.ndarray:
    vector = to_finite_array(name, value, np.float32).ravel()
    if len(vector) != n_envs:
        raise SettingError(f"{name} has {len(vector)} entries, but n_envs={n_envs}. Add one vector step per call.")
    return vector


def _read_step_types(done: Any, infos: Any, n_envs: int) -> np.ndarray:
    is_done = _to_env_vector("done", done, n_envs)
    if ((is_done != 0) & (is_done != 1)).any():
        raise SettingError(f"done must contain only true and false, but is {done!r}.")
    infos = [{}] * n_envs if infos is None else [infos] if isinstance(infos, Mapping) else infos
    if len(infos) != n_envs:
        raise SettingError(f"infos must be a list of n_envs={n_envs} dicts, but has the length {len(infos)}.")
    is_truncated = [bool(info.get("TimeLimit.truncated")) for info in infos]
    return np.where(is_done, np.where(is_truncated, TRUNCATED, TERMINAL), MID)
