"""Fast reinforcement learning with the Stable-Baselines3 interface."""

from typing import Any

import lazy_loader

from bellmax.unsupported import make_module_getattr

__version__ = "0.5.0"

# The names in __init__.pyi load on first use, so that `bellmax --help` does not wait for JAX.
_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "TDGammon"]  # it needs an extra


def __getattr__(name: str) -> Any:
    return _load(name) if name in _names else make_module_getattr(__name__)(name)
