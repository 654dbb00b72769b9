"""Emulates Stable-Baselines3's package per algorithm, from which scripts import policy names."""

import sys
from collections.abc import Callable
from typing import Any

import bellmax


def alias_policies_module(module: str) -> Callable[[str], Any]:
    """Make `{module}.policies` an alias of `module`, and return the `__getattr__` for both."""
    sys.modules[f"{module}.policies"] = sys.modules[module]
    return bellmax.__getattr__
