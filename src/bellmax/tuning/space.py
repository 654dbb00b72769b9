"""Search spaces: the values that a study may try for each setting."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from bellmax.checkpoints.settings_file import parse_value
from bellmax.errors import SettingError
from bellmax.settings.base import Settings
from bellmax.validation import is_sequence, make_setting_error

_SCHEDULE_NAMES = "learning_rate", "actor_learning_rate"


@dataclasses.dataclass(frozen=True)
class Range:
    """A closed interval, which contains only integers if both bounds are ints."""

    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        return 0 < 10 * self.low <= self.high * (1 + 1e-9)

    def __repr__(self) -> str:
        return f"{self.low}..{self.high}"


Domain = Range | list[Any]


def round_significant(value: float) -> float:
    """Round a float to three significant digits, for readable settings."""
    return value if isinstance(value, int) else float(f"{value:.3g}")


class SearchSpace(NamedTuple):
    """The domain of each searched setting, and the baseline settings before and after resolving defaults.

    A point maps each searched setting to a value. For a schedule, a float specifies the peak value.
    """

    domains: dict[str, Domain]
    user_settings: Settings
    resolved_settings: Settings

    def get_baseline_point(self) -> dict[str, Any]:
        values = {name: getattr(self.resolved_settings, name) for name in self.domains}
        return values | {name: max(values[name]) for name in _SCHEDULE_NAMES if is_sequence(values.get(name))}

    def get_overrides(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """Return the setting values for `point`, with schedules rescaled to its peak values."""
        overrides = dict(point)
        for name in point.keys() & _SCHEDULE_NAMES:
            if isinstance(peak := point[name], float) and is_sequence(knots := getattr(self.resolved_settings, name)):
                overrides[name] = tuple(float(f"{peak * knot / max(knots):.12g}") for knot in knots)
        return overrides

    def make_settings(self, point: Mapping[str, Any]) -> Settings:
        """Return the baseline settings updated with `point`. Raise SettingError if the combination is invalid."""
        return self.user_settings.replace_values(self.get_overrides(point))


def parse_search_space(
    specs: Mapping[str, Any], pinned: frozenset[str], user_settings: Settings, resolved_settings: Settings
) -> SearchSpace:
    """Build a space from `specs` ("LOW..HIGH" or choices, by setting), validating all bounds and choices up front."""
    specs = user_settings.flatten_keywords(specs, ())
    domains = {name: _parse_domain(user_settings, name, spec) for name, spec in specs.items()}
    if not domains:
        raise SettingError("The search space is empty: --space and --search specify no setting.")
    space = SearchSpace(domains, user_settings, resolved_settings)
    for name, domain in domains.items():
        if name == "seed":
            raise SettingError("seed cannot be searched. Use --seeds to set the number of seeds per trial.")
        if name in pinned:
            raise SettingError(f"{name} is both pinned by --set and searched. Remove one of the two.")
        for value in (domain.low, domain.high) if isinstance(domain, Range) else domain:
            space.make_settings({name: value})
    return space


def _parse_domain(settings: Settings, name: str, spec: Any) -> Domain:
    def validate_value(value: Any) -> Any:  # the setting's validator also converts to int or float
        return settings.__dataclass_fields__[name].metadata["rule"](name, parse_value(value))

    if isinstance(spec, str) and spec.count("..") == 1:
        low, high = map(validate_value, spec.split(".."))
        if type(low) is type(high) in (int, float) and low < high:
            return Range(low, high)
    elif isinstance(spec, str) and "," in spec:  # unquoted choices such as true and huber are not Python literals
        return _parse_domain(settings, name, spec.strip("[]").split(","))
    elif is_sequence(spec) and spec:
        return list(dict.fromkeys(map(validate_value, spec)))
    raise make_setting_error(f"The search for {name}", "a range of numbers LOW..HIGH, or choices such as A,B,C", spec)
