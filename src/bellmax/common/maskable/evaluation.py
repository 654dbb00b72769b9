"""sb3-contrib's import path of `evaluate_policy`."""

from bellmax.inference.evaluation import evaluate_policy as evaluate_policy
