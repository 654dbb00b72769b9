"""Allows Gymnasium's wrappers, which always pass `options`, to wrap an env whose `reset` does not accept it."""

from typing import Any

import gymnasium as gym


class OptionalResetOptions(gym.Wrapper):
    """Passes `options` to the env's `reset` only if it is not None."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)
