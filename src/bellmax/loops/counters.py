"""The counters and schedule parameters of a compiled loop. All are 32-bit, so a step count takes two words."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

STEP_RADIX = 2**30  # step count = step_carries * STEP_RADIX + steps
UPDATE_WRAP = 2**29  # subtracted from `LearnerState.updates` when that reaches 2 * UPDATE_WRAP


class StepCounters(NamedTuple):
    """Counts of transitions over all envs, unless a field says otherwise."""

    steps: Any  # modulo STEP_RADIX
    vector_steps: Any  # vector steps since the agent was created, modulo 2^32
    steps_since_learning: Any
    episodes_since_learning: Any
    steps_since_target: Any
    step_carries: Any
    update_wraps: Any

    @classmethod
    def from_counts(cls, counts: Mapping[str, int]) -> "StepCounters":
        """Invert `to_counts`. A missing count is 0."""
        step_carries, steps = divmod(counts.get("steps", 0), STEP_RADIX)
        fields = {**counts, "steps": steps, "step_carries": step_carries, "vector_steps": counts.get("ticks", 0)}
        return cls(*np.array([fields.get(name, 0) for name in cls._fields]).astype(np.int32))

    def to_counts(self) -> dict[str, int]:
        """Return Python ints under their stored names, with the full step count as "steps"."""
        counts = {name: int(count) for name, count in self._asdict().items() if name != "step_carries"}
        vector_steps = counts.pop("vector_steps") % 2**32
        return counts | {"steps": self.step_count, "ticks": vector_steps}

    @property
    def step_count(self) -> int:
        return int(self.step_carries) * STEP_RADIX + int(self.steps)

    def has_more_steps(self, limit: Any) -> Any:
        """Return whether the step count is above `limit`, which is at most STEP_RADIX."""
        return (self.steps > limit) | (self.step_carries > 0)


class StepRange(NamedTuple):
    """The steps over which a schedule runs."""

    start_carries: Any
    start_steps: Any
    length: Any  # float32

    @classmethod
    def from_bounds(cls, first_step: int, last_step: int) -> "StepRange":
        step_carries, steps = divmod(first_step, STEP_RADIX)
        return cls(np.int32(step_carries), np.int32(steps), np.float32(max(last_step - first_step, 1)))

    def compute_progress(self, counters: StepCounters) -> Any:
        """Return the fraction of the range that `counters` has passed, at most 1."""
        elapsed = (counters.step_carries - self.start_carries) * float(STEP_RADIX) + (counters.steps - self.start_steps)
        return (elapsed / self.length).astype("float32").clip(max=1)


class ScheduleParams(NamedTuple):
    """The parameters of one `learn` call. They are traced values, so a new budget needs no recompilation."""

    run_range: StepRange  # of exploration and importance weights
    annealing_range: StepRange  # of the learning rate
    warmup_steps: Any  # actions are random while the step count is below this
    learning_starts: Any  # updates begin once the step count is above this
    acting_seed: Any
    learning_seed: Any
