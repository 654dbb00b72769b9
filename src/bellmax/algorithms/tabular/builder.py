"""The builder of the tabular agents."""

from typing import Any

from bellmax.agents.builder import AlgorithmBuilder, EnvSpec, SearchDomains


class TabularBuilder(AlgorithmBuilder):
    shares_presets = True

    def resolve_settings(self, settings: Any, spec: EnvSpec) -> Any:
        defaults = {"learning_rate": (0.5, 0.0), "exploration_final_eps": min(0.05, settings.exploration_initial_eps)}
        return settings.replace_values({"n_envs": spec.n_envs}).fill_defaults(**defaults)

    def get_search_space(self, settings: Any) -> SearchDomains:
        domains: SearchDomains = {"learning_rate": (0.02, 1.0), "exploration_fraction": (0.05, 1.0)}
        domains["exploration_final_eps"] = [0.0, 0.01, 0.05, 0.1, 0.2, 0.5]
        return domains | super().get_search_space(settings)
