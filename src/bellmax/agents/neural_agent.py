"""The base class of the agents with a network and a replay buffer."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from bellmax.agents.agent import Agent
from bellmax.agents.builder import EnvSpec, StepBuilder
from bellmax.agents.replay_view import ReplayView, validate_batch_size
from bellmax.checkpoints import model_file, parameters, replay_file
from bellmax.distributed.adapter import DistributedEnvAdapter
from bellmax.envs.actions import DiscreteCodec
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.make import EnvLike
from bellmax.envs.masks import validate_masks
from bellmax.envs.spaces import make_encoding
from bellmax.errors import SettingError
from bellmax.file_io import PathLike, PathOrFile
from bellmax.settings.policies import extract_torso, resolve_policy
from bellmax.training import snapshots
from bellmax.training.devices import select_device
from bellmax.training.manual_updates import run_gradient_steps
from bellmax.training.neural_trainer import NeuralTrainer
from bellmax.validation import make_int_validator


class NeuralAgent(Agent):
    """An agent whose `builder` creates a compiled training step. A subclass sets `defaults` and `builder`.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder: ClassVar[StepBuilder]
    trainer: NeuralTrainer

    def __init__(self, policy: Any, env: EnvLike, **settings: Any) -> None:
        torso, settings = extract_torso(settings)
        if torso is not None:
            if not isinstance(policy, str):
                raise SettingError(f"features_extractor_class needs a policy name, but policy={policy!r}.")
            self._validate_policy(policy)
            settings = {"normalize_images": True} | settings
        super().__init__(policy if torso is None else torso, env, **settings)

    @classmethod
    def from_saved(cls, saved: model_file.ModelFile, env: EnvLike | None, **options: Any) -> Self:
        torso, options = extract_torso(options)
        if torso is None:
            torso, options["custom_objects"] = extract_torso(options.get("custom_objects") or {})
        return super().from_saved(saved, env, **options if torso is None else options | {"policy": torso})

    def _make_env_adapter(self, env: EnvLike, kwargs: Any, settings: Any, default_count: int) -> EnvAdapter:
        if n_actors := settings.n_actors:
            return DistributedEnvAdapter(env, kwargs, max(settings.n_envs or default_count, n_actors), n_actors)
        return super()._make_env_adapter(env, kwargs, settings, default_count)

    def _resolve_settings(self, spec: EnvSpec) -> None:
        super()._resolve_settings(spec)
        # Pin the settings that the weights depend on, as another env or a later version may have other defaults.
        names = *self.defaults.list_names("fixed"), "clip_rewards", "terminal_on_life_loss"
        self.stored_settings = self.stored_settings.fill_defaults(**{name: getattr(self, name) for name in names})

    def build_trainer(self, spec: EnvSpec, saved: model_file.ModelFile | None) -> NeuralTrainer:
        self.policy_spec = resolve_policy(spec.policy, make_encoding(spec.observation_space), self.user_settings.torso)
        self._resolve_settings(spec := spec._replace(policy=self.policy_spec))
        step, settings = self.builder.build_step(self._settings, spec), self._settings
        snapshot = snapshots.load_snapshot(step, settings, saved) if saved else snapshots.init_snapshot(step, settings)
        if self.device_name == "auto":
            self.device = select_device(settings, snapshot.learner.policy.params, step.learner.passes_per_sample)
        self.is_recurrent = step.actor.is_recurrent
        return NeuralTrainer(step, snapshot, settings, self.device)

    def _configure_for_envs(self, spec: EnvSpec) -> None:
        if (
            self.trainer.loop and self._settings.replay
        ):  # keep the stored transitions; stack_size=1 is valid for any env
            buffer = self.trainer.train_step.sampler.buffer
            stack_size = spec.stack_size if spec.stack_size == buffer.stack_size else 1
            spec = spec._replace(buffer_size=buffer.capacity, stack_size=stack_size)
        self._resolve_settings(spec)
        self.trainer.set_train_step(self.builder.build_step(self._settings, spec), self._settings)

    def _select_action(self, obs: Any, state: Any, is_first: Any, deterministic: bool, masks: Any) -> tuple[Any, Any]:
        if deterministic and not self.is_recurrent:
            return self._select_greedy_action(obs, masks), state
        (actor, progress), rng = self._get_exploration(), self.trainer.prediction_rng
        masks, predictor = self._validate_masks(obs, masks), self.trainer.get_predictor(actor)
        if self.is_recurrent:
            return predictor.run_recurrent(obs, state, is_first, None if deterministic else rng, progress, *masks)
        return predictor.run_stochastic(obs, rng, progress, *masks), state

    def _get_exploration(self) -> tuple[Any, Any]:
        """Return the actor with which `predict` explores, and the position in its schedule."""
        return self.trainer.train_step.actor, self.trainer.compute_progress()

    def _select_greedy_action(self, observation: Any, action_masks: Any) -> np.ndarray:
        return self.trainer.get_predictor().run_greedy(observation, *self._validate_masks(observation, action_masks))

    def _validate_masks(self, observation: Any, action_masks: Any) -> tuple[np.ndarray, ...]:
        """Return the learner's optional mask argument, as a tuple of length 0 or 1."""
        if action_masks is None:
            return ()
        if not isinstance(self.action_codec, DiscreteCodec):
            raise SettingError(f"action_masks needs discrete actions, but the action space is {self.action_space}.")
        batch_shape = self.trainer.get_predictor().get_batch_shape(observation)
        return (validate_masks(action_masks, self.action_codec.action_layout, batch_shape),)

    def get_parameters(self) -> parameters.Parameters:
        """Return copies of the learner's arrays.

        Returns:
            `{group: {name: array}}`. `predict` uses only the group "policy".
        """
        return parameters.to_parameters(self.trainer.get_snapshot().learner)

    def set_parameters(
        self, load_path_or_dict: parameters.Parameters | PathLike, exact_match: bool = True, device: str = "auto"
    ) -> None:
        """Replace the learner's arrays.

        Args:
            load_path_or_dict: A dict in the format of `get_parameters`, or the path of a saved model.
            exact_match: Whether a dict must contain every array. If false, missing arrays keep their values.
            device: Ignored. The agent stays on its device.

        Raises:
            SettingError: If a name is unknown or a value is non-finite, or if it is called during `learn`.
            ModelFileError: If a required array is missing or has the wrong shape.
        """
        self._reject_while_training("set_parameters")
        learner, template = self.trainer.train_step.learner, self.trainer.get_snapshot().learner
        if isinstance(load_path_or_dict, Mapping):
            has_masks = any(snapshots.MASK_PARAMS in name for name in model_file.get_named_leaves(load_path_or_dict))
            if has_masks or exact_match:
                template = snapshots.ensure_mask_model(learner, template, self.seed, has_masks)
            saved = parameters.validate_parameters(load_path_or_dict, template, exact_match)
        else:
            saved = model_file.read_file(load_path_or_dict)
        self.trainer.replace_learner(snapshots.restore_learner(learner, template, self._settings, saved))

    @property
    def replay_buffer(self) -> ReplayView:
        """The replay buffer, with `add`, `sample`, `size` and `reset`. On-policy agents lack this attribute."""
        if "replay" not in self.defaults.list_names():
            raise AttributeError  # `__getattr__` then raises it with a message
        return ReplayView(self)

    @replay_buffer.setter
    def replay_buffer(self, _: Any) -> None:
        raise AttributeError(
            "replay_buffer cannot be assigned. Copy one with save_replay_buffer and load_replay_buffer."
        )

    def _prepare_replay(self, method: str, has_masks: bool = False) -> None:
        """Create the replay buffer for `method` if necessary. `has_masks` says that the caller has action masks."""
        if not self._settings.replay:
            advice = "Use learn(steps, reset_num_timesteps=False)."
            raise SettingError(f"{method} needs a replay buffer, but this {type(self).__name__} has none. {advice}")
        self._attach_pending_env()
        adapter = self.trainer.env_adapter
        has_masks = has_masks or self._had_masks or bool(adapter and adapter.has_obs_mask)
        self.trainer.open_buffer(has_masks and getattr(self._settings, "use_action_masks", False))

    def train(self, gradient_steps: int = 1, batch_size: int | None = None) -> None:
        """Update the networks and their targets from the replay buffer, without stepping the env.

        A `learning_rate` schedule stays at its current value. The default rate, which falls to 0 within each call of
        `learn`, has its initial value outside those calls.

        Args:
            gradient_steps: The number of updates.
            batch_size: The transitions per update. None uses the setting; each other value compiles once.

        Raises:
            SettingError: If the replay buffer is empty, or the agent does not learn from one.
            DivergenceError: If the loss or the weights become non-finite.
        """
        self._prepare_replay("train")
        count = make_int_validator(0)("gradient_steps", gradient_steps)
        batch_size = None if batch_size in (None, self.batch_size) else validate_batch_size("batch_size", batch_size)
        learning_rate = self.learning_rate if self.is_training else self.stored_settings.learning_rate
        run_gradient_steps(self.trainer, count, batch_size, learning_rate)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Write the replay buffer's transitions atomically.

        Args:
            path: The output file, or a binary file object. The suffix `.safetensors` is appended if it is missing.

        Raises:
            SettingError: If the agent has not trained, and no transition was added or loaded.
        """
        model_file.check_content_type(path, "replay")
        if pending := self.trainer.pending_replay:
            model_file.write_file(path, pending.description, dict(pending.arrays))
        else:
            replay_file.write_replay(path, *self.trainer.get_buffer())

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Replace the replay buffer's contents by the transitions of a file. The next `learn` starts new episodes.

        Args:
            path: A file from `save_replay_buffer`, or a binary file object with its contents.
            truncate_last_traj: Ignored. Unfinished episodes are always truncated.

        Raises:
            ModelFileError: If the file is not a replay buffer, or its layout does not match the agent's.
        """
        self._reject_while_training("load_replay_buffer")
        self.trainer.load_replay(model_file.read_file(path, "replay"))
