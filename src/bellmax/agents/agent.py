"""The Stable-Baselines3 interface of the agents that train on a Gymnasium env."""

import copy
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NoReturn, Self

from bellmax.agents import copying, saved_attributes
from bellmax.agents.base import BaseAgent
from bellmax.agents.builder import AlgorithmBuilder, EnvSpec
from bellmax.callbacks.base import BaseCallback, Callbacks, iter_callbacks
from bellmax.callbacks.progress import ProgressCallback
from bellmax.checkpoints import model_file
from bellmax.checkpoints.model_file import ModelFile
from bellmax.envs import spaces
from bellmax.envs.actions import make_action_codec
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.make import EnvLike, is_env_factory, make_env_adapter
from bellmax.envs.training_env import ResetResult, TrainingEnv
from bellmax.envs.training_wrappers import TrainingWrappers
from bellmax.envs.vec_env import VecEnv
from bellmax.envs.vec_normalize import VecNormalize
from bellmax.errors import SettingError
from bellmax.file_io import PathLike, PathOrFile
from bellmax.global_generators import seed_global_generators
from bellmax.loggers.logger import Logger
from bellmax.settings.base import Settings
from bellmax.settings.policies import AUTO, validate_policy
from bellmax.training import serialization
from bellmax.training.devices import find_device, format_device
from bellmax.training.learn_call import run_training
from bellmax.training.run import RunRecorder
from bellmax.training.trainer import Trainer
from bellmax.training.training_logger import DEFAULT_LOG_INTERVAL, TrainingLogger
from bellmax.validation import MAX_STEPS, make_int_validator, make_optional, validate_bool

# Scripts replace these to avoid unpickling them. Stable-Baselines3 then rebuilds them from the settings.
_DERIVED_OBJECTS = "lr_schedule", "exploration_schedule"


class Agent(BaseAgent[Settings]):
    """An agent that learns from a Gymnasium env. It validates arguments and delegates to its `trainer`.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        verbose: 1 prints a progress line every five seconds; 0 prints nothing.
        device: "auto", "cpu", or a JAX device such as "cuda:0".
        env_kwargs: Keyword arguments for an `env` that is an id or a factory.
        **settings: The algorithm's hyperparameters. See docs/settings.md.

    Attributes:
        defaults: The class's default settings.
        builder: The class's `AlgorithmBuilder`.
        algorithm_name: The name that saved models store.
        user_settings: The settings as specified, with a random `seed` if there was none.
        stored_settings: `user_settings`, plus the resolved values of the settings that the weights depend on.
        env_source: The `env` and `env_kwargs` arguments.

    Raises:
        SettingError: If a setting is unknown, is invalid, or conflicts with another.
        EnvError: If `env` cannot be created, or the algorithm does not support its spaces.
    """

    defaults: ClassVar[Settings]
    builder: ClassVar[AlgorithmBuilder]
    algorithm_name: ClassVar[str]
    default_env_count: ClassVar[int] = 1
    is_recurrent = False
    trainer: Trainer
    action_codec: Any
    user_settings: Any
    stored_settings: Any
    env_source: tuple[EnvLike, dict[str, Any]] = None, {}
    env_label: str | None = None
    _env: VecEnv | TrainingEnv | None = None
    _pending_env: copying.EnvGetter | None = None  # a copied agent creates its envs on first use
    _earlier_wrappers: TrainingWrappers | None = None  # those that the weights were trained behind, if `env` lacks them
    _had_masks = False  # whether training used action masks before the last `load` or `set_env`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_assemble" in vars(cls):
            raise TypeError(f"{cls.__name__}._assemble is never called. Set `builder` instead: see bellmax.extensions.")
        # A subclass that overrides `builder` must never be loaded or resumed as its parent.
        if "builder" in vars(cls) or cls.__module__.startswith("bellmax."):
            cls.algorithm_name = cls.__name__

    def __init__(
        self,
        policy: Any,
        env: EnvLike,
        *,
        verbose: int = 0,
        device: str = "auto",
        env_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        env_settings = env.agent_settings if isinstance(env, VecEnv) else {}
        settings = {name: env_settings[name] for name in self.defaults.list_names() if name in env_settings} | settings
        self._init_attributes(policy, self.defaults.replace_values(settings), verbose, device)
        if is_seeded := settings.get("seed") is not None:
            seed_global_generators(self.user_settings.seed)
        with self._open_envs(env, env_kwargs, self.user_settings, self.default_env_count) as adapter:
            self.observation_space, self.action_space = adapter.observation_space, adapter.action_space
            self._init_trainer(adapter, None)
        self.trainer.seeds_global_generators = is_seeded
        self._attach_envs(adapter, env, env_kwargs)

    def _init_attributes(self, policy: Any, settings: Settings, verbose: int, device: str) -> None:
        self.policy_spec, self.verbose = self._validate_policy(policy), verbose
        self.device, self.device_name = find_device(device), format_device(device)
        self.stored_settings = self.user_settings = self._fill_seed(settings)
        self.training_logger = TrainingLogger()

    def _attach_envs(self, adapter: EnvAdapter, env: EnvLike, kwargs: Mapping[str, Any] | None) -> None:
        self.env_source, self._pending_env = (env, dict(kwargs or {})), None
        self.trainer.attach_envs(adapter)
        self._env, self.env_label = env if isinstance(env, VecEnv) else None, adapter.env_label

    def _init_trainer(self, adapter: EnvAdapter | None, saved: ModelFile | None) -> None:
        self.trainer = self.build_trainer(self._make_env_spec(adapter), saved)
        self.action_codec = make_action_codec(self.action_space)

    def _make_env_spec(self, adapter: EnvAdapter | None) -> EnvSpec:
        spec = EnvSpec(self.observation_space, self.action_space, self.policy_spec, self.stored_settings.n_envs or 1)
        return spec.with_adapter(adapter) if adapter else spec

    def _resolve_settings(self, spec: EnvSpec) -> None:
        self._settings = self.builder.resolve_settings(self.stored_settings, spec)

    @abstractmethod
    def build_trainer(self, spec: EnvSpec, saved: ModelFile | None) -> Trainer:
        """Resolve the settings for `spec`, and return a trainer with new weights or with those of `saved`."""

    def _validate_policy(self, policy: Any) -> Any:
        return validate_policy(policy)

    @abstractmethod
    def _select_action(self, obs: Any, state: Any, is_first: Any, deterministic: bool, masks: Any) -> tuple[Any, Any]:
        """Return the actions before `action_codec` converts them, and the next state."""

    def _configure_for_envs(self, spec: EnvSpec) -> None:
        """Resolve the settings and update the trainer for new envs with the same spaces."""
        self._resolve_settings(spec)

    def _make_env_adapter(self, env: EnvLike, kwargs: Any, settings: Any, default_count: int) -> EnvAdapter:
        thread_count = self.builder.count_emulator_threads(settings)
        options: Any = {"n_workers": settings.n_workers, "emulator_threads": thread_count}
        return make_env_adapter(env, settings.n_envs, kwargs=kwargs, default_env_count=default_count, **options)

    @contextmanager
    def _open_envs(self, env: EnvLike, kwargs: Any, settings: Settings, default_count: int) -> Iterator[EnvAdapter]:
        """Yield an adapter for `env`. If the block raises, close the envs that were created for it."""
        adapter = self._make_env_adapter(env, kwargs, settings, default_count)
        try:
            yield adapter
        except BaseException:
            if is_env_factory(env):
                adapter.close()
            raise

    @property
    def env_name(self) -> str | None:
        """The `env` argument if it is an env id, or else None."""
        return self.env_source[0] if isinstance(self.env_source[0], str) else None

    @property
    def num_timesteps(self) -> int:
        """The number of transitions since the step count was last reset, summed over all envs."""
        return self.trainer.step_count

    @property
    def num_updates(self) -> int:
        """The number of updates (gradient steps, in neural agents) since the agent was created."""
        return self.trainer.update_count

    @property
    def trained_with_masks(self) -> bool:
        """Whether a training env has supplied action masks."""
        adapter = self.trainer.env_adapter
        return self._had_masks or bool(adapter and adapter.mask_size)

    def metrics(self) -> dict[str, float | None]:
        """Return the current training metrics.

        Returns:
            `steps`, `episodes`, `updates`, `return_mean`, `length_mean`, and the algorithm's metrics such as `loss`,
            as defined in docs/settings.md. A value is None until it has been measured.
        """
        return self.trainer.get_metrics()

    @property
    def ep_info_buffer(self) -> deque[dict[str, float]]:
        """A copy of the last `stats_window_size` training episodes, each a dict with its return "r" and length "l"."""
        episodes = self.trainer.env_adapter.recent_episodes if self.trainer.env_adapter else ()
        return deque(({"r": score, "l": length} for score, length in episodes), self.stats_window_size)

    @property
    def ep_success_buffer(self) -> deque[bool]:
        """A copy of `info["is_success"]` at the end of the last `stats_window_size` training episodes that have it."""
        return deque(self.trainer.env_adapter.successes if self.trainer.env_adapter else (), self.stats_window_size)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Replace the `seed` setting, and keep the weights. The next `learn` starts new episodes.

        Args:
            seed: The seed of exploration, sampling, the envs, `action_space` and the global generators. None changes
                nothing.

        Raises:
            SettingError: If `seed` is invalid, or it is called during `learn`.
        """
        self._reject_while_training("set_random_seed")
        if seed is None:
            return
        all_settings = self.user_settings, self.stored_settings, self._settings
        self.user_settings, self.stored_settings, self._settings = (
            settings.replace_values({"seed": seed}) for settings in all_settings
        )
        self.trainer.set_seed(self._settings)
        seed_global_generators(self.seed)
        self.action_space.seed(self.seed)
        if isinstance(self._env, VecEnv):
            self._env.seed(self.seed)

    def get_env(self) -> Any:
        """Return the training env.

        Returns:
            The `env` argument if it is a `VecEnv`; otherwise a Gymnasium env or vector env that also has the `VecEnv`
            interface; or None if the agent has no env.
        """
        self._attach_pending_env()
        if self._env is None and self.trainer.env_adapter:
            self._env = TrainingEnv(self.trainer.env_adapter)
        return self._env

    @property
    def training_wrappers(self) -> TrainingWrappers:
        """The record of the training env's VecEnv wrappers, which `save` stores."""
        return self._earlier_wrappers or TrainingWrappers.from_env(self.env_source[0])

    def get_vec_normalize_env(self) -> VecNormalize | None:
        """Return the training env's `VecNormalize`, or None. Without an env, return the saved one, with no `venv`."""
        return next(iter(self.training_wrappers.normalizers), None)

    env = property(get_env, lambda self, env: self.set_env(env))

    @property
    def policy(self) -> Self:
        """The agent itself, so that `model.policy.predict` and `model.policy.save` work as in SB3."""
        return self

    def __call__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise TypeError("An agent or its policy is not a PyTorch module. Use predict, or export_onnx for ONNX.")

    @property
    def logger(self) -> Logger:
        """The `Logger` that receives the training metrics."""
        return self.training_logger.logger

    def set_logger(self, logger: Logger) -> None:
        """Replace the logger. `tensorboard_log` has no effect afterwards.

        Args:
            logger: The logger, such as one from `bellmax.configure`.
        """
        self.training_logger.logger, self.training_logger.is_user_logger = logger, True

    def dump_logs(self) -> None:
        """Write the current metrics, and all values recorded since the last dump, to `logger`."""
        self.training_logger.dump_metrics(self)

    def set_env(self, env: EnvLike, env_kwargs: Mapping[str, Any] | None = None, *, force_reset: bool = True) -> None:
        """Replace the training env, and keep the weights and the replay buffer. An error leaves the agent unchanged.

        Args:
            env: The new env, in any form that the constructor accepts.
            env_kwargs: Keyword arguments for an `env` that is an id or a factory.
            force_reset: Ignored. The env is always reset before the next step.

        Raises:
            EnvError: If the observation space or the action space differs from the agent's.
            SettingError: If it is called during `learn`.
        """
        self._reject_while_training("set_env")
        changes: dict[str, Any] = {}
        if not is_env_factory(env):  # an env instance cannot be moved to worker processes
            changes = dict.fromkeys({"n_workers", "n_actors"}.intersection(self.defaults.list_names()))
            if getattr(self._settings, "n_actors", None):
                changes |= (
                    {"prioritized": self.prioritized} if self._settings.replay else {}
                )  # n_actors sets its default
                message = f"n_actors={self.n_actors} needs an env id or factory. This env instance runs locally."
                warnings.warn(message, stacklevel=2)
        previous_settings = self.stored_settings, self._settings
        settings = self._settings.replace_values(changes | {"n_envs": None})
        with self._open_envs(env, env_kwargs, settings, self.n_envs) as adapter:
            spaces.require_same_spaces(self, adapter)
            wrappers = self.training_wrappers
            has_wrappers = wrappers.match_env(env)
            try:
                self.stored_settings = self.stored_settings.replace_values(changes)
                self._configure_for_envs(self._make_env_spec(adapter))
            except BaseException:
                self.stored_settings, self._settings = previous_settings
                raise
        self._had_masks, self._earlier_wrappers = self.trained_with_masks, None if has_wrappers else wrappers
        self._attach_envs(adapter, env, env_kwargs)

    def learn(
        self,
        total_timesteps: int,
        callback: Callbacks = None,
        log_interval: int | None = DEFAULT_LOG_INTERVAL,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: PathLike | None = None,
        checkpoint_seconds: float | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Train the agent.

        Args:
            total_timesteps: The number of transitions to collect in this call, summed over all envs.
            callback: A `BaseCallback`, a function of `(locals, globals)`, or a list of them.
            log_interval: The minimum number of episodes between two log entries. None disables the periodic entries.
            tb_log_name: The name of the run's subdirectory in `tensorboard_log`. The default is the class name.
            reset_num_timesteps: Whether to restart the step count and the schedules from 0. False continues them.
            progress_bar: Whether to show a progress bar.
            checkpoint_dir: A run directory for checkpoints, metrics and the final model. `bellmax.resume` continues
                an interrupted run from it.
            checkpoint_seconds: The interval between checkpoints, in seconds. Requires `checkpoint_dir`.
            overwrite: Whether to replace an existing run in `checkpoint_dir`.

        Returns:
            The agent itself.

        Raises:
            SettingError: If an argument is invalid, or the agent has no env.
            EnvError: If the env returns an invalid observation or reward.
            DivergenceError: If the loss or the weights become non-finite.
        """
        self._reject_while_training("learn")
        restart = validate_bool("reset_num_timesteps", reset_num_timesteps)
        first_step = 0 if restart else self.num_timesteps
        last_step = first_step + make_int_validator(0, MAX_STEPS)("total_timesteps", total_timesteps)
        callbacks = list(iter_callbacks(callback))
        self.training_logger.interval = make_optional(make_int_validator(1, MAX_STEPS))("log_interval", log_interval)
        self._attach_pending_env()
        if self.trainer.env_adapter is None:
            raise SettingError("This model has no env. Use load(path, env=...) or set_env(env) before learn.")
        if checkpoint_dir is None and (checkpoint_seconds is not None or overwrite):
            raise SettingError("checkpoint_seconds and overwrite need checkpoint_dir.")
        if last_step == first_step:
            return self
        with nullcontext() if checkpoint_dir is None else RunRecorder(checkpoint_dir, checkpoint_seconds) as run:
            is_new_run = run is not None and (restart or not run.is_at_position(self.trainer.checkpoint_position))
            if run and is_new_run:
                run.start_new_run(validate_bool("overwrite", overwrite))
            self.training_logger.open_log(self.tensorboard_log, tb_log_name or type(self).__name__, restart)
            if restart or is_new_run:
                self.trainer.checkpoint_position = None
            # The default learning rate anneals within each call, or a short continued call would have a rate near 0.
            self.trainer.annealing_from = first_step if self.stored_settings.learning_rate is None else 0
            self.run_training(last_step, callbacks, progress_bar, run, restart)
        return self

    def run_training(
        self, last_step: int, callbacks: list[BaseCallback], progress_bar: bool, run: RunRecorder | None, restart: bool
    ) -> None:
        """Train until `num_timesteps` reaches `last_step`. Unlike `learn`, this does not validate its arguments."""
        self._earlier_wrappers = None
        if getattr(self._settings, "replay", False):
            self.training_wrappers.warn_of_stale_replay()
        loop = self.trainer.prepare_loop(restart, last_step)
        if last_step > self.num_timesteps and (missing_steps := self.trainer.count_missing_steps(last_step)):
            loop = self.trainer.prepare_loop(False, last_step := last_step + missing_steps)
        if (progress_bar or self.verbose) and self.num_timesteps < last_step:
            callbacks.append(ProgressCallback(last_step, progress_bar, loop.env_adapter.game))
        if run:
            run.begin_training(self, last_step, self.trainer.checkpoint_position)
        arguments = {"log_interval": self.training_logger.interval, "progress_bar": progress_bar}
        run_training(self, loop, last_step, callbacks, run, arguments | {"tb_log_name": self.training_logger.run_name})

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Select an action for one observation, or for each observation of a batch.

        Args:
            observation: One observation, or a batch with a leading batch axis.
            state: A recurrent actor's state from the previous call, or None for its initial state.
            episode_start: For a recurrent actor, a boolean per observation that is true where `state` must be reset.
            deterministic: Whether to select the greedy action. False explores at the current point of the schedule.
            action_masks: Booleans of shape (*batch, actions), true for legal actions. Only for discrete actions.

        Returns:
            `(action, state)`. `action` is in the env's action space, with a batch axis if `observation` has one.
            `state` is the recurrent actor's next state, or else the argument unchanged.

        Raises:
            EnvError: If `observation` does not match the observation space.
        """
        observation = observation.as_batch() if isinstance(observation, ResetResult) else observation
        action, state = self._select_action(observation, state, episode_start, deterministic, action_masks)
        return self.action_codec.to_env(action), state

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the weights, optimizer state, settings and counters atomically. The replay buffer and env are omitted.

        Args:
            path: The output file, or a binary file object. The suffix `.safetensors` is appended if it is missing.
            exclude: Settings that `load` resets to their defaults. An attribute that is never saved is accepted too.
            include: Further attributes to save and restore: `verbose`, or your own, with values that JSON preserves.

        Raises:
            SettingError: If the weights depend on a name in `exclude`, or a name in `include` cannot be saved.
        """
        model_file.check_content_type(path, "model")
        metadata, arrays = serialization.serialize_agent(self)
        model_file.write_file(path, saved_attributes.select_attributes(self, metadata, exclude, include), arrays)

    def serialize_model(self, *, exact: bool = False) -> model_file.SerializedState:
        """Return the metadata and arrays that `save` writes. `exact` also pins the machine-dependent defaults."""
        return serialization.serialize_agent(self, exact=exact)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the contents of `save`, and the env if it is picklable. The replay buffer is omitted."""
        arguments = copying.get_restore_args(self, copying.make_pickled_env_getter(self))
        return copying.restore_agent, arguments, copying.get_user_attributes(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return an agent with copied weights and an empty replay buffer. An env instance is shared, not copied."""
        agent = memo[id(self)] = copying.restore_agent(*copying.get_restore_args(self, copying.make_env_getter(self)))
        vars(agent).update(copy.deepcopy(copying.get_user_attributes(self), memo))
        return agent

    def _attach_pending_env(self) -> None:
        if self._pending_env:
            self.set_env(*self._pending_env())

    @property
    def policy_name(self) -> str:
        """The policy's name, such as "MlpPolicy", or "custom" for a user-defined torso."""
        return self.policy_spec if isinstance(self.policy_spec, str) else "custom"

    @classmethod
    def from_saved(
        cls,
        saved: ModelFile,
        env: EnvLike | None,
        *,
        policy: Any = AUTO,
        verbose: int | None = None,
        device: str = "auto",
        env_kwargs: Mapping[str, Any] | None = None,
        custom_objects: dict[str, Any] | None = None,
        force_reset: bool = True,  # this and print_system_info are accepted for Stable-Baselines3, and ignored
        print_system_info: bool = False,
        **changes: Any,
    ) -> Self:
        self, metadata = cls.__new__(cls), saved.description
        policy, saved_settings = serialization.read_policy(saved, policy), serialization.read_settings(saved, self)
        custom_objects = {name: value for name, value in (custom_objects or {}).items() if name not in _DERIVED_OBJECTS}
        settings = saved_settings.replace_values(custom_objects | changes)
        settings.check_fixed_settings(saved_settings)
        self._init_attributes(policy, settings, metadata.get("verbose", 0) if verbose is None else verbose, device)
        if changes.get("tensorboard_log", True) is not None:
            self.training_logger.log_id = metadata.get("log_mark")
        self.observation_space = serialization.read_space(saved, "observation_space")
        self.action_space = serialization.read_space(saved, "action_space")
        self._init_trainer(None, saved)
        self.env_label = metadata.get("env_label")
        self._earlier_wrappers = TrainingWrappers.from_metadata(metadata)
        self._had_masks = metadata.get("masked", False) and getattr(settings, "use_action_masks", False)
        self.trainer.seeds_global_generators = metadata.get("seeded", False) or changes.get("seed") is not None
        if env is not None:
            if not is_env_factory(env) and (changes.get("n_actors") or changes.get("n_workers")):
                raise SettingError(f"n_actors and n_workers need an env id or factory, not an instance: env={env!r}.")
            self.set_env(env, env_kwargs)
        saved_attributes.restore_attributes(self, metadata)
        return self
