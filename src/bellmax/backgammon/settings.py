"""TD-Gammon's settings. See docs/backgammon.md."""

from bellmax import validation
from bellmax.settings.base import ValidatedSettings, define_setting, validate_learning_rate
from bellmax.validation import make_float_validator, make_int_validator, make_optional

validate_plies = make_int_validator(1, 2)


class TDGammonSettings(ValidatedSettings):
    family_name = "TDGammon"

    hidden_units: int = define_setting(128, make_int_validator(1, 4096), fixed=True)
    learning_rate: float | tuple[float, ...] = define_setting((0.3, 0.0), validate_learning_rate)
    td_lambda: float = define_setting(0.7, make_float_validator(0, 1))
    plies: int = define_setting(1, validate_plies)
    search_width: int = define_setting(8, make_int_validator(1))
    n_threads: int | None = define_setting(None, make_optional(validation.validate_n_threads))
    seed: int | None = define_setting(None, make_optional(validation.validate_seed))
