"""The output of a vector step, in the one format that the replay buffer and the loops accept."""

from typing import Any, NamedTuple

ABSENT = -1  # no time step in this row
FIRST = 0  # the first observation of an episode: no action led to it
MID = 1
LIFE_LOST = 2  # the episode continues, but returns end at this step
TRUNCATED = 3  # the final observation of a truncated episode: targets bootstrap from it
TERMINAL = 4  # the final observation of a terminated episode: its value is zero
TRUNCATED_NO_MASK = 5  # truncated without an action mask: its value is unknown, so the transition is not sampled


class TimeStep(NamedTuple):
    """One step of every env. Each field has the leading shape (2, n_envs).

    Row 0 is the result of the action, and row 1 the start of a new episode. Either row's `step_type` can be ABSENT,
    which covers a step without a reset, a reset without a step, and each of Gymnasium's autoreset modes.
    """

    obs: Any
    reward: Any
    step_type: Any
    mask: Any = None  # the legal actions, if the env reports them


def is_truncated(step_type: Any) -> Any:
    return (step_type == TRUNCATED) | (step_type == TRUNCATED_NO_MASK)
