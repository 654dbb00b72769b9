"""Imports an env's modules from a directory that is not on `sys.path`.

Libraries probe for optional modules such as winreg and jax_plugins, so a directory on `sys.path` can run unrequested
code. Here a directory provides only the named module and the sibling modules that it imports, transitively.
"""

import sys
import traceback
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

# These import only on behalf of the env: the entry points that it registers, and the classes in its pickles.
_TRUSTED_IMPORTERS = "gymnasium.envs.registration", "bellmax.worker_process", "cloudpickle.cloudpickle"

_allowed_modules: dict[str, set[str]] = {}  # for each directory, the top-level names that it may provide


class _LocalFinder:
    """The last finder on `sys.meta_path`, so that installed modules take precedence."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if path is not None:  # a submodule is found through its package
            return None
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        importer = next((caller for caller in callers if caller.partition(".")[0] != "importlib"), "")
        for directory, modules in list(_allowed_modules.items()):
            is_allowed = importer in _TRUSTED_IMPORTERS or not modules.isdisjoint(
                (name, importer, importer.partition(".")[0])
            )
            if is_allowed and (spec := PathFinder.find_spec(name, [directory])):
                modules.add(name)
                return spec
        return None


class _PathMarker(str):
    """An entry of `sys.path` that names no directory. Unpickling it allows the same imports in that process.

    multiprocessing, loky and Bellmax pickle `sys.path` for a child, so this also reaches an env's subprocesses.
    """

    __slots__ = ()

    def __reduce__(self) -> Any:
        return _restore_marker, ({directory: sorted(modules) for directory, modules in _allowed_modules.items()},)


_MARKER = _PathMarker("<bellmax env modules>")


def _restore_marker(allowed_modules: dict[str, list[str]]) -> str:
    for directory, modules in allowed_modules.items():
        register_local_modules(directory, modules)
    return _MARKER


def register_local_modules(directory: str, modules: Iterable[str]) -> None:
    """Let the absolute path `directory` provide the top-level `modules`, and the siblings that they import."""
    _allowed_modules.setdefault(directory, set()).update(modules)
    if _LocalFinder not in sys.meta_path:
        sys.meta_path.append(_LocalFinder)
    if _MARKER not in sys.path:
        sys.path.append(_MARKER)
