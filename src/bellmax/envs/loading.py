"""Creates an env from its name. This is the only module in which an env name causes an import."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from bellmax.envs.local_imports import register_local_modules
from bellmax.errors import EnvError, format_missing_extra
from bellmax.file_io import expand_path


def needs_import(name: str) -> bool:
    """Return whether the env `name` has the form `module:X` or `file.py:X`."""
    return ":" in name


def make_named_env(name: str, kwargs: Mapping[str, Any]) -> Any:
    """Create an env. `name` is an id, `module:X` or `file.py:X`, where X is an id, a class or a function."""
    source, _, target = name.rpartition(":")
    try:
        factory = getattr(import_env_module(source), target, None) if needs_import(name) else None
        if source == "gymnax":
            return import_env_module(source).make(target, **kwargs)
        if not callable(factory):
            return gym.make(target, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        extra = next((name for name in ("box2d", "mujoco") if name in str(error).lower()), None)
        raise EnvError(f"Cannot make {name!r}. {format_missing_extra('It', extra) if extra else error}") from error
    except (gym.error.Error, ImportError) as error:
        is_absent = source and isinstance(error, gym.error.UnregisteredEnv)
        hint = f"{source} has no class or function {target}. " if is_absent else ""
        raise EnvError(f"Cannot make {name!r}. {hint}{error}") from error
    except TypeError as error:
        if "was raised from the environment creator" not in str(error):
            raise
        raise EnvError(f"Cannot make {name!r}. {error}") from error
    return call_env_factory(factory, kwargs)


def call_env_factory(factory: Any, kwargs: Mapping[str, Any]) -> Any:
    """Return `factory(**kwargs)`, or raise EnvError if `kwargs` does not match the signature."""
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        name = getattr(factory, "__name__", "the env")
        raise EnvError(f"Cannot make {name} with env_kwargs={dict(kwargs)}: {error}.") from error
    except ValueError:  # a built-in with no signature to check
        pass
    return factory(**kwargs)


def import_env_module(source: str) -> ModuleType:
    """Import `source`, which is a dotted module name or the path of a .py file."""
    if not source.endswith(".py"):
        if not all(part.isidentifier() for part in source.split(".")):
            raise ImportError("An env name must be id, module:id, module:Class or file.py:Class.")
        package = source.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            register_local_modules(str(Path.cwd()), [package])
        return importlib.import_module(source)
    file = expand_path(source).resolve()
    if not file.is_file():
        raise ImportError(f"There is no file {file}.")
    # If another module is loaded under the file's stem, the full path serves as the module name.
    for name in (file.stem, str(file)):
        if name not in sys.modules:
            break
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == file:
            return sys.modules[name]
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    register_local_modules(str(file.parent), [name])  # it may import its siblings, as a script can
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
