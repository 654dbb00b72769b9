"""The base class of all agents, including those without a Gymnasium env."""

import random
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from bellmax.checkpoints import model_file
from bellmax.errors import SettingError
from bellmax.file_io import PathOrFile
from bellmax.settings.base import ValidatedSettings
from bellmax.unsupported import make_attribute_error


class BaseAgent[SettingsT: ValidatedSettings](ABC):
    """An agent with immutable settings that can be loaded from a file.

    Attributes:
        defaults: The class's default settings.
        is_training: Whether a call of `learn` is in progress.
    """

    defaults: ClassVar[ValidatedSettings]
    seed_source: ClassVar[random.Random] = random.SystemRandom()  # used if `seed` is None
    _settings: Any
    is_training = False

    def _fill_seed(self, settings: SettingsT) -> SettingsT:
        return settings.fill_defaults(seed=self.seed_source.getrandbits(31))

    @property
    def settings(self) -> SettingsT:
        """The resolved settings. Each is also a read-only attribute, such as `model.learning_rate`."""
        return self._settings

    def __getattr__(self, name: str) -> Any:
        if name in self.defaults.__dataclass_fields__:
            return getattr(self._settings, name)
        raise make_attribute_error(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.defaults.__dataclass_fields__:
            raise AttributeError(f"The setting {name} is fixed. To change it, save, then load(path, {name}=...).")
        super().__setattr__(name, value)

    def _reject_while_training(self, method: str) -> None:
        if self.is_training:
            raise SettingError(f"{method} cannot be called during learn. Return False from a callback to stop it.")

    @classmethod
    def load(cls, path: PathOrFile, env: Any = None, **options: Any) -> Self:
        """Load a saved model. Its replay buffer is empty.

        Args:
            path: The model file, with or without its `.safetensors` suffix; a run directory; or a binary file object.
            env: The env for further training. Prediction does not need one.
            **options: `verbose`, and settings to override. Agents with a Gymnasium env also accept `device`,
                `env_kwargs`, and a custom torso, which is required again: as `policy`, or as
                `features_extractor_class` in `policy_kwargs`.

        Returns:
            The loaded agent.

        Raises:
            ModelFileError: If the file is missing, is corrupted, or belongs to another algorithm.
            SettingError: If `options` changes a setting that the weights depend on.
        """
        return cls.from_saved(model_file.read_file(path), env, **options)

    @classmethod
    @abstractmethod
    def from_saved(cls, saved: model_file.ModelFile, env: Any, **options: Any) -> Self:
        """Create an agent from the parsed file `saved`. The other arguments are those of `load`."""
