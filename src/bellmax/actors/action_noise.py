"""Action noise classes with the Stable-Baselines3 constructors. `ActionNoiseActor` samples them."""

from typing import Any

from bellmax.validation import make_setting_error


class OrnsteinUhlenbeckActionNoise:
    """Temporally correlated action noise (Uhlenbeck and Ornstein 1930; Lillicrap et al. 2016).

    Each step computes `x += theta * (mean - x) * dt + sigma * sqrt(dt) * N(0, 1)` and adds `x` to the action. The noise
    is in normalized action units, in which the bounds of the action space are -1 and 1.

    Args:
        mean: The long-run mean: a scalar, or an array with one entry per action dimension.
        sigma: The scale of the random increments, shaped like `mean`.
        theta: The rate of mean reversion, per unit of time.
        dt: The time per env step.
        initial_noise: The value of `x` at the start of each episode, shaped like `mean`. None means 0.
        dtype: Ignored. The noise is float32.
    """

    def __init__(
        self, mean: Any, sigma: Any, theta: float = 0.15, dt: float = 1e-2, initial_noise: Any = None, dtype: Any = None
    ) -> None:
        self._mu, self._sigma, self._theta, self._dt, self.initial_noise = mean, sigma, theta, dt, initial_noise

    def __repr__(self) -> str:
        return f"OrnsteinUhlenbeckActionNoise({self._mu}, {self._sigma}, theta={self._theta}, dt={self._dt})"


class NormalActionNoise:
    """Gaussian action noise, sampled independently at each step.

    The noise is in normalized action units, in which the bounds of the action space are -1 and 1.

    Args:
        mean: The mean: a scalar, or an array with one entry per action dimension.
        sigma: The standard deviation, shaped like `mean`.
        dtype: Ignored. The noise is float32.
    """

    def __init__(self, mean: Any, sigma: Any, dtype: Any = None) -> None:
        self._mu, self._sigma = mean, sigma

    def __repr__(self) -> str:
        return f"NormalActionNoise({self._mu}, {self._sigma})"


def get_noise_settings(noise: Any) -> dict[str, Any]:
    """Return the `action_noise_*` settings for `noise`, which may also be a Stable-Baselines3 instance."""
    if type(noise).__name__ not in (NormalActionNoise.__name__, OrnsteinUhlenbeckActionNoise.__name__):
        expected = "a NormalActionNoise or an OrnsteinUhlenbeckActionNoise (in a command, set action_noise_sigma)"
        raise make_setting_error("action_noise", expected, noise)
    initial_noise = getattr(noise, "initial_noise", None)
    return {
        "action_noise_mean": noise._mu,
        "action_noise_sigma": noise._sigma,
        "action_noise_theta": getattr(noise, "_theta", 1.0),
        "action_noise_dt": getattr(noise, "_dt", 1.0),
        "action_noise_initial": 0.0 if initial_noise is None else initial_noise,
    }
