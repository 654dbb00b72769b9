"""Measures the mean reward per step, the only training score of a continuing (non-episodic) task."""

from collections.abc import Sequence

from bellmax.envs.adapter import EnvAdapter


class RewardRateMeter:
    """Reads the running totals of unfinished episodes, so it adds no work to an env step."""

    def __init__(self, env_adapter: EnvAdapter, totals: Sequence[float] | None = None) -> None:
        """`totals` is the attribute of an earlier meter to continue from. By default, measurement starts now."""
        self._env_adapter = env_adapter
        self.totals = list(totals or self._get_totals())

    def _get_totals(self) -> list[float]:
        reward, length = float(sum(self._env_adapter.episode_returns)), int(sum(self._env_adapter.episode_lengths))
        return [self._env_adapter.episode_count, self._env_adapter.step_count, reward, length]

    def measure_rate(self) -> float | None:
        """Return the mean reward per step since the previous call, or None if an episode has ended since then."""
        previous, self.totals = self.totals, self._get_totals()
        episodes, steps, reward, length = (
            current - initial for current, initial in zip(self.totals, previous, strict=True)
        )
        if length != steps:  # the envs were reset, so unfinished episodes contain only new steps
            reward, length = self.totals[2:]
        return reward / length if length and not episodes else None
