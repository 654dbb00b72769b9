"""sb3-contrib's import path of `MaskableEvalCallback`."""

from bellmax.callbacks.builtin import EvalCallback

MaskableEvalCallback = EvalCallback  # it has `use_masking`
