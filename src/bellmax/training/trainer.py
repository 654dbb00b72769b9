"""The base class of an agent's mutable training state."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from bellmax.buffers.replay_buffer import BufferState, ReplayBuffer
from bellmax.buffers.transfer import Chunk
from bellmax.checkpoints.model_file import ModelFile, SerializedState, get_named_leaves
from bellmax.envs.adapter import EnvAdapter
from bellmax.global_generators import seed_global_generators
from bellmax.loops.base import TrainLoop
from bellmax.prng import Stream, derive_seed

_ENV_ARRAYS = "envs"


class Trainer(ABC):
    """Owns an agent's envs, counters and training loop.

    Attributes:
        divergence_check_interval: The transitions between calls of `check_divergence`.
        loop: The training loop, or None before the first `learn`.
        checkpoint_position: The position of the current loop's last checkpoint, or None.
        annealing_from: The step at which the learning rate schedule starts.
        seeds_global_generators: Whether env resets also seed Python's and NumPy's global generators.
    """

    divergence_check_interval: ClassVar[int]
    loop: TrainLoop | None = None

    def __init__(self, settings: Any, total_steps: int) -> None:
        self.env_adapter: EnvAdapter | None = None
        self.checkpoint_position: Any = None
        self.annealing_from = 0
        self.seeds_global_generators = False
        self.prediction_rng = np.random.default_rng(derive_seed(settings.seed, Stream.PREDICTION))
        self._settings, self._total_steps = settings, total_steps

    @property
    @abstractmethod
    def step_count(self) -> int:
        """The transitions since the step count was last reset, summed over all envs."""

    @property
    @abstractmethod
    def vector_step_count(self) -> int:
        """The vector steps since the agent was created."""

    @property
    @abstractmethod
    def update_count(self) -> int:
        """The updates since the agent was created."""

    @abstractmethod
    def prepare_loop(self, restart: bool, last_step: int) -> TrainLoop:
        """Return a loop that trains up to `last_step`, from step 0 if `restart` and from `step_count` otherwise."""

    @abstractmethod
    def serialize_model(self) -> SerializedState: ...

    @abstractmethod
    def _serialize_loop(self) -> SerializedState: ...

    @abstractmethod
    def _restore_loop(self, saved: ModelFile, chunks: Iterable[Chunk | None]) -> TrainLoop: ...

    @abstractmethod
    def _get_learner_metrics(self) -> dict[str, float | None]: ...

    @abstractmethod
    def get_predictor(self) -> Any:
        """Return the object that runs the current policy. Its `trace_policy` serves the ONNX export."""

    def check_divergence(self) -> None:  # noqa: B027
        """Raise a `DivergenceError` if the state is non-finite. Loops that raise it themselves need no override."""

    def restore_finite_state(self) -> None:  # noqa: B027
        """Restore the last finite state after a `DivergenceError`."""

    def count_missing_steps(self, last_step: int) -> int:
        """Return the transitions after `last_step` that complete an on-policy rollout. Call `prepare_loop` first."""
        return 0

    def get_buffer(self) -> tuple[ReplayBuffer, BufferState] | None:
        """Return the replay buffer and its state, or None if the algorithm has none."""
        return None

    def finish_additions(self) -> None:  # noqa: B027
        """Store the transitions that the user has added, so that the envs' own episodes can continue."""

    def set_seed(self, settings: Any) -> None:
        """Derive all further randomness from `settings.seed`, starting with new episodes."""
        self._settings, self.seeds_global_generators = settings, True
        self.prediction_rng = np.random.default_rng(derive_seed(settings.seed, Stream.PREDICTION))
        self._require_reset()

    def _require_reset(self) -> None:
        if self.env_adapter:
            self.env_adapter.require_reset()

    def compute_progress(self, start_step: int = 0) -> Any:
        """Return the elapsed fraction of the steps from `start_step` to the end of the run, as a float32."""
        return np.float32(min((self.step_count - start_step) / max(self._total_steps - start_step, 1), 1))

    def attach_envs(self, env_adapter: EnvAdapter) -> None:
        env_adapter.terminal_on_life_loss = getattr(self._settings, "terminal_on_life_loss", False)
        env_adapter.reads_masks = getattr(self._settings, "use_action_masks", False)
        env_adapter.recent_episodes = deque(maxlen=self._settings.stats_window_size)
        env_adapter.successes = deque(maxlen=self._settings.stats_window_size)
        env_adapter.step_count, self.env_adapter = self.step_count, env_adapter

    def reset_episode_stats(self) -> None:
        """Begin new episodes and new episode statistics, for a call of `learn` that resets the step count."""
        assert self.env_adapter is not None
        self.env_adapter.require_reset()
        self.env_adapter.recent_episodes.clear()
        self.env_adapter.successes.clear()
        self.env_adapter.episode_count = 0

    def reset_envs_if_needed(self) -> None:
        """Reset the envs if they cannot continue, with seeds derived from `seed` and `vector_step_count`."""
        assert self.env_adapter is not None
        if not self.env_adapter.is_state_current:
            seed, seed_count = self._settings.seed, self.env_adapter.n_envs + 1
            *env_seeds, global_seed = derive_seed(seed, Stream.ENVS, seed_count, self.vector_step_count).tolist()
            if self.seeds_global_generators:
                seed_global_generators(global_seed)
            self.env_adapter.reset(env_seeds)
            if self.loop:
                self.loop.has_started = False

    def serialize_training_state(self) -> SerializedState:
        """Return a copy of the state that a checkpoint needs besides the model and the replay buffer's slots."""
        assert self.loop is not None
        self.check_divergence()
        env_adapter = self.loop.env_adapter
        metadata, arrays = self._serialize_loop()
        adapter_state = env_adapter.get_state(with_envs=self.loop.has_started and env_adapter.is_state_current)
        if adapter_state["envs"] and isinstance(adapter_state["envs"][0], np.ndarray):  # too large for the JSON header
            arrays = get_named_leaves(arrays) | {_ENV_ARRAYS: adapter_state.pop("envs")}
        rng_state = self.prediction_rng.bit_generator.state
        metadata |= {"annealing_from": self.annealing_from, "prediction_generator": rng_state, "driver": adapter_state}
        return SerializedState(metadata, arrays)

    def restore_checkpoint(self, saved: ModelFile, chunks: Iterable[Chunk | None]) -> None:
        """Restore the output of `serialize_training_state`. The agent must have been loaded from the same checkpoint.

        An element of `chunks` is None if its replay segment is missing.
        """
        arrays, prefix = dict(saved.arrays), f"run/{_ENV_ARRAYS}"
        env_arrays = [arrays.pop(f"{prefix}/{index}") for index in range(len(saved.get_arrays(prefix)))]
        metadata, loop = saved.description["run"], self._restore_loop(saved._replace(arrays=arrays), chunks)
        adapter_state = {"envs": env_arrays, **metadata["driver"]}
        if not loop.env_adapter.is_state_current:
            adapter_state["envs"] = None
        self.annealing_from = metadata["annealing_from"]
        self.prediction_rng.bit_generator.state = metadata["prediction_generator"]
        if loop.env_adapter.restore_state(adapter_state):
            loop.resume_episodes()

    def get_metrics(self) -> dict[str, float | None]:
        recent = list(self.env_adapter.recent_episodes) if self.env_adapter else []
        score = sum(episode.score for episode in recent) / len(recent) if recent else None
        game = self.env_adapter.game if self.env_adapter else None
        return {
            "steps": self.step_count,
            "episodes": self.env_adapter.episode_count if self.env_adapter else 0,
            "updates": self.update_count,
            "return_mean": score,
            **({"human_normalized": game.normalize_score(score)} if game else {}),
            "length_mean": sum(episode.length for episode in recent) / len(recent) if recent else None,
            **self._get_learner_metrics(),
        }
