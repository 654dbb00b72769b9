"""Records the VecEnv wrappers of a model's training env, as its policy is valid only for their observations."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from bellmax.envs.vec_env import VecEnv, VecEnvWrapper, is_builtin_layer, list_vec_layers
from bellmax.envs.vec_normalize import VecNormalize, list_normalizers
from bellmax.errors import EnvError

_METADATA_KEY = "vec_wrappers"


class TrainingWrappers(NamedTuple):
    """Both fields are ordered from the outermost wrapper inwards.

    Attributes:
        names: The class names of the wrappers that may change observations or actions.
        normalizers: The `VecNormalize` wrappers. Those of a loaded model have no `venv`.
    """

    names: tuple[str, ...] = ()
    normalizers: tuple[VecNormalize, ...] = ()

    @classmethod
    def from_env(cls, env: Any) -> Self:
        wrappers = (layer for layer in list_vec_layers(env) if isinstance(layer, VecEnvWrapper))
        names = (_get_wrapper_name(layer) for layer in wrappers if not is_builtin_layer(layer, "_is_passive"))
        return cls(tuple(names), tuple(list_normalizers(env)))

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        saved = metadata.get(_METADATA_KEY, {"names": (), "normalizers": ()})
        return cls(tuple(map(str, saved["names"])), tuple(map(VecNormalize.from_state, saved["normalizers"])))

    def to_metadata(self) -> dict[str, Any]:
        """Return the entries for a model file's description."""
        saved = {"names": self.names, "normalizers": [normalizer.get_state() for normalizer in self.normalizers]}
        return {_METADATA_KEY: saved} if any(self) else {}

    @property
    def is_reproducible(self) -> bool:
        """Whether `normalize_obs` has the effect of all the wrappers."""
        return set(self.names) <= {VecNormalize.__name__}

    def normalize_obs(self, obs: Any) -> Any:
        for normalizer in reversed(self.normalizers):
            obs = normalizer.normalize_obs(obs) if normalizer.norm_obs else obs
        return obs

    def wrap_vec_env(self, env: VecEnv) -> VecEnv:
        """Return `env` inside copies of the `normalizers`, with fixed statistics."""
        for normalizer in reversed(self.normalizers):
            wrapper = VecNormalize.from_state(normalizer.get_state())
            wrapper.set_venv(env)
            wrapper.training, env = False, wrapper
        return env

    def find_mismatch(self, env: Any) -> str | None:
        """Return an error message if `env` lacks one of the wrappers, or else None."""
        present = self.from_env(env).names if self.names else ()
        missing = " and ".join(name for name in self.names if name not in present)
        hint = "Pass a VecEnv with the same wrappers, or the policy gets other observations than in training."
        return f"The model was trained behind {missing}, which this env lacks. {hint}" if missing else None

    def copy_statistics(self, env: Any, *, overwrite: bool) -> None:
        """Copy the statistics to the `VecNormalize` wrappers of `env`; without `overwrite`, only to unused ones."""
        for source, target in zip(self.normalizers, list_normalizers(env), strict=False):
            if source is not target and (overwrite or not target.has_statistics):
                target.copy_statistics(source)

    def match_env(self, env: Any) -> bool:
        """Return whether `env` has the wrappers. Copy the statistics to its unused ones if so, and warn if not."""
        if message := self.find_mismatch(env):
            warnings.warn(message, stacklevel=3)
        else:
            self.copy_statistics(env, overwrite=False)
        return message is None

    def restore_env(self, env: Any) -> None:
        """Copy the statistics to the `VecNormalize` wrappers of `env`, or raise EnvError if it lacks a wrapper."""
        if message := self.find_mismatch(env):
            raise EnvError(message)
        self.copy_statistics(env, overwrite=True)

    def prepare_evaluation(self, env: Any) -> Self:
        """Return the record whose `normalize_obs` converts the observations of `env` for the policy.

        An env that is given by name has no wrappers, so the saved normalization applies. Any other may have its own.
        """
        if self.is_reproducible and isinstance(env, str):
            return self
        self.match_env(env)
        return type(self)()

    def warn_of_stale_replay(self) -> None:
        """Warn if the statistics will change while a replay buffer stores transitions."""
        if any(x.training and (x.norm_obs or x.norm_reward) for x in self.normalizers):
            warnings.warn(
                "The replay buffer stores each transition as VecNormalize returned it, so old ones keep outdated "
                "statistics. Omit VecNormalize, as this agent normalizes each batch itself, or set training=False.",
                stacklevel=4,
            )


def _get_wrapper_name(wrapper: VecEnvWrapper) -> str:
    is_normalizer = isinstance(wrapper, VecNormalize) and is_builtin_layer(wrapper)
    is_unmodified = is_normalizer and type(wrapper).normalize_obs is VecNormalize.normalize_obs  # type: ignore[attr-defined]
    return (VecNormalize if is_unmodified else type(wrapper)).__name__
