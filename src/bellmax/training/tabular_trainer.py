"""The mutable state of a tabular agent."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bellmax import schedules
from bellmax.buffers.transfer import Chunk
from bellmax.checkpoints.model_file import ModelFile, SerializedState
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.tabular_states import FeatureEncoder
from bellmax.errors import ModelFileError
from bellmax.inference.tabular_prediction import TabularPredictor
from bellmax.learners.tabular import LinearMaskModel
from bellmax.loops.tabular_loop import TabularLoop
from bellmax.prng import BufferedRandom, Stream, derive_seed
from bellmax.training.trainer import Trainer

_MIN_SCHEDULE_INTERVALS = 200  # the schedules are piecewise constant, with at least this many intervals
_MAX_SCHEDULE_INTERVAL = 5000


class TabularTrainer(Trainer):
    divergence_check_interval = 100_000
    loop: TabularLoop | None = None

    def __init__(self, predictor: TabularPredictor, settings: Any, metadata: dict[str, Any]) -> None:
        super().__init__(settings, metadata["total_steps"])
        self._predictor, self.learner, self.state_encoder = predictor, predictor.learner, predictor.state_encoder
        self._initial_counts: dict[str, int] = metadata["clock"]  # the counters before the current loop

    def get_predictor(self) -> TabularPredictor:
        return self._predictor

    @property
    def step_count(self) -> int:
        return self.loop.env_adapter.step_count if self.loop else self._initial_counts["steps"]

    @property
    def vector_step_count(self) -> int:
        return self._initial_counts["ticks"] + (self.loop.vector_steps if self.loop else 0)

    @property
    def update_count(self) -> int:
        return self._initial_counts["updates"] + (self.loop.updates if self.loop else 0)

    def _get_counts(self) -> dict[str, int]:
        return {"steps": self.step_count, "ticks": self.vector_step_count, "updates": self.update_count}

    def attach_envs(self, env_adapter: EnvAdapter) -> None:
        self._initial_counts, self.loop = self._get_counts(), None
        super().attach_envs(env_adapter)

    def set_seed(self, settings: Any) -> None:
        self._initial_counts, self.loop = self._get_counts(), None  # the loop holds the generator
        super().set_seed(settings)

    def _get_schedule(self, step: int) -> tuple[float, float, int]:
        """Return epsilon and the learning rate at `step`, and the step at which they next change."""
        settings, total, start = self._settings, self._total_steps, self.annealing_from
        interval = max(1, min((total - start) // _MIN_SCHEDULE_INTERVALS, _MAX_SCHEDULE_INTERVAL))
        step = min(step - (step - start) % interval, total)
        epsilon_bounds = settings.exploration_initial_eps, settings.exploration_final_eps
        rates = schedules.to_knots(settings.learning_rate)
        rate = schedules.interpolate_knots(rates, (step - start) / max(total - start, 1)) if rates[1:] else rates[0]
        epsilon = schedules.interpolate_linear(*epsilon_bounds, settings.exploration_fraction, np.float64(step / total))
        return float(epsilon), float(rate), step + interval

    def _get_learner_metrics(self) -> dict[str, float | None]:
        return dict(zip(("epsilon", "learning_rate"), self._get_schedule(self.step_count), strict=False))

    def _ensure_loop(self) -> TabularLoop:
        assert self.env_adapter is not None
        if self.loop is None:
            self.env_adapter.require_reset()
            rng = np.random.default_rng(derive_seed(self._settings.seed, Stream.ACTING, 2, self.vector_step_count))
            self.loop = TabularLoop(self.learner, self.state_encoder, self.env_adapter, BufferedRandom(rng))
            self.loop.schedule = self._get_schedule
        self.reset_envs_if_needed()
        if self.env_adapter.masks is None:
            self.learner.legal_by_state.clear()
            self.learner.mask_model = None
        elif isinstance(self.state_encoder, FeatureEncoder) and self.learner.mask_model is None:
            self.learner.mask_model = LinearMaskModel(np.zeros_like(self.learner.value_functions[0].to_array()))
        return self.loop

    def prepare_loop(self, restart: bool, last_step: int) -> TabularLoop:
        assert self.env_adapter is not None
        if restart:
            self.env_adapter.step_count = 0
            self.reset_episode_stats()
        self._total_steps = last_step
        return self._ensure_loop()

    def serialize_model(self) -> SerializedState:
        arrays = self.learner.to_arrays(self.state_encoder.size)
        return SerializedState({"clock": self._get_counts(), "total_steps": self._total_steps}, {"learner": arrays})

    def _serialize_loop(self) -> SerializedState:
        assert self.loop is not None
        self.loop.random.rewind_unused()
        states = [np.asarray(state).tolist() for state in self.loop.states]
        generator = self.loop.random.generator.bit_generator.state
        return SerializedState({"states": states, "actions": list(self.loop.actions), "generator": generator}, {})

    def _restore_loop(self, saved: ModelFile, chunks: Iterable[Chunk | None]) -> TabularLoop:
        metadata, loop = saved.description["run"], self._ensure_loop()
        if (saved_count := len(metadata["states"])) != loop.env_adapter.n_envs:
            raise ModelFileError(f"The run has n_envs={saved_count}, but the env has n_envs={loop.env_adapter.n_envs}.")
        loop.states = [np.array(state) if isinstance(state, list) else state for state in metadata["states"]]
        loop.actions, loop.random.generator.bit_generator.state = metadata["actions"], metadata["generator"]
        return loop
