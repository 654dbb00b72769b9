"""The default search space of a study: the builder's domains, extended to include the baseline settings."""

from typing import Any

from bellmax.algorithms.registry import get_agent_class
from bellmax.errors import SettingError
from bellmax.settings.base import Settings
from bellmax.tuning.space import Domain, Range, SearchSpace, round_significant


def make_default_space(algo: str, pinned: frozenset[str], settings: Settings, resolved: Settings) -> SearchSpace:
    domains: dict[str, Domain] = {
        name: Range(*map(round_significant, domain)) if isinstance(domain, tuple) else domain
        for name, domain in get_agent_class(algo).builder.get_search_space(resolved).items()
        if name not in pinned
    }
    if not domains:
        raise SettingError("--set has pinned every setting of the default search space. Add others with --search.")
    baseline = SearchSpace(domains, settings, resolved).get_baseline_point()
    return SearchSpace({name: _extend_domain(domains[name], baseline[name]) for name in domains}, settings, resolved)


def _extend_domain(domain: Domain, value: Any) -> Domain:
    if isinstance(domain, Range):
        return Range(min(domain.low, value), max(domain.high, value))
    return sorted({*domain, value})
