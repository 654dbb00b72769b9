"""Samples trial points with Optuna's TPE. The sampler is rebuilt from the trials on each call, so it has no state."""

import contextlib
import json
from bisect import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from bellmax.errors import SettingError, format_missing_extra
from bellmax.tuning.space import Domain, Range, SearchSpace, round_significant
from bellmax.tuning.trial import Trial

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
except ModuleNotFoundError as error:
    raise SettingError(format_missing_extra("Tuning", "tune")) from error

_STARTUP_TRIALS = 6
_MAX_TPE_ATTEMPTS = 3
_MAX_ATTEMPTS = 2000


def suggest_point(space: SearchSpace, trials: Sequence[Trial], seed: Sequence[int]) -> dict[str, Any] | None:
    """Return a point of `space` with valid settings that is not in `trials`, or None if none is found."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {name: _make_distribution(domain) for name, domain in space.domains.items()}
    used_params = [_encode_point(space, trial.point) for trial in trials]
    sampler_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=_STARTUP_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    sort_keys = sorted(trial.sort_key for trial in trials)
    for trial, params in zip(trials, used_params, strict=True):
        rank = bisect(sort_keys, trial.sort_key)  # TPE uses only the order, and ranks include the tie-breakers
        with contextlib.suppress(ValueError, TypeError):  # the baseline may be outside a user-specified space
            study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=rank))
    for attempt in range(_MAX_ATTEMPTS):
        if attempt == _MAX_TPE_ATTEMPTS:
            study.sampler = optuna.samplers.RandomSampler(sampler_seed)
        params = study.ask(distributions).params
        point = {name: _decode_param(domain, params[name]) for name, domain in space.domains.items()}
        if _encode_point(space, point) not in used_params:
            with contextlib.suppress(SettingError):
                space.make_settings(point)
                return point
    return None


def _make_distribution(domain: Domain) -> BaseDistribution:
    if not isinstance(domain, Range):
        return CategoricalDistribution([json.dumps(value) for value in domain])
    cls: Any = IntDistribution if isinstance(domain.low, int) else FloatDistribution
    return cls(domain.low, domain.high, log=domain.is_logarithmic)


def _encode_point(space: SearchSpace, point: dict[str, Any]) -> dict[str, Any]:
    """Convert `point` to Optuna parameters. Categorical values become JSON, because Optuna rejects lists."""
    return {key: value if isinstance(space.domains[key], Range) else json.dumps(value) for key, value in point.items()}


def _decode_param(domain: Domain, param: Any) -> Any:
    if isinstance(domain, Range):
        return min(max(round_significant(param), domain.low), domain.high)
    return json.loads(param)
