"""A learner's arrays by group and name, for `get_parameters` and `set_parameters`."""

import numpy as np

from bellmax.checkpoints import model_file
from bellmax.errors import SettingError, make_unknown_name_error
from bellmax.learners.base import LearnerState

Parameters = dict[str, dict[str, np.ndarray]]


def to_parameters(learner: LearnerState) -> Parameters:
    """Return copies of `learner`'s arrays as `{field: {leaf name: array}}`."""
    return {
        group: {name: np.array(leaf) for name, leaf in model_file.get_named_leaves(tree).items()}
        for group, tree in learner._asdict().items()
        if group != "mask_optimizer" or tree is not None
    }


def validate_parameters(parameters: Parameters, template: LearnerState, exact_match: bool) -> model_file.ModelFile:
    """Return `parameters` as a `ModelFile`. Unless `exact_match`, `template` supplies the missing arrays."""
    current = model_file.get_named_leaves(template)
    arrays = {} if exact_match else dict(current)
    for path, value in model_file.get_named_leaves(parameters).items():
        if (name := path.removesuffix("/")) not in current:
            raise make_unknown_name_error("parameter", name, current)
        arrays[name] = np.array(value, current[name].dtype)
        if not np.isfinite(arrays[name]).all() and not np.array_equal(arrays[name], current[name]):
            raise SettingError(f"The parameter {name} has a NaN or an infinity.")
    return model_file.ModelFile({}, {f"learner/{name}": array for name, array in arrays.items()})
