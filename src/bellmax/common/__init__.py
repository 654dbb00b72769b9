"""The import paths of Stable-Baselines3's `common` package, so that a script changes only the package name."""

import sys
from types import ModuleType

from bellmax.unsupported import make_module_getattr

# These modules only raise UnsupportedError, with a hint.
for _name in (
    "atari_wrappers",
    "buffers",
    "envs",
    "policies",
    "prioritized_replay_buffer",
    "sb2_compat",
    "sb2_compat.rmsprop_tf_like",
    "torch_layers",
):
    _module = sys.modules[f"{__name__}.{_name}"] = ModuleType(f"{__name__}.{_name}")
    vars(_module)["__getattr__"] = make_module_getattr(_module.__name__)
