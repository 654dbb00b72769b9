"""The settings of the tabular agents."""

from bellmax.settings.base import Settings, define_setting
from bellmax.validation import make_float_validator, validate_bool


class TabularSettings(Settings):
    family_name = "the tabular agents"

    initial_value: float = define_setting(0.0, make_float_validator(), fixed=True)
    use_action_masks: bool = define_setting(True, validate_bool)
    exploration_fraction: float = define_setting(0.5, make_float_validator(0, 1))
    exploration_initial_eps: float = define_setting(1.0, make_float_validator(0, 1))
    exploration_final_eps: float | None = define_setting(None, make_float_validator(0, 1))
