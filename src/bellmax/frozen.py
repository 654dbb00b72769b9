"""The base class of settings and of every component that is a static argument of a compiled program."""

import dataclasses
from typing import dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class FrozenDataclass:
    """Makes each subclass a frozen dataclass, as Flax does for modules. A subclass must not add the decorator.

    Equal instances share a compiled program, so a parameter that is not a field would be silently ignored.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True)(cls)
