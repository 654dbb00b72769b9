"""Envs that the command imports by name, and the exceptions that they raise."""

import subprocess
import sys
from pathlib import Path

import pytest

from bellmax.envs.make import make_env_adapter

ENV_MODULE = """
import importlib.util
import gymnasium as gym
import {name}_sibling

gym.register("{name}-v0", "{name}_entry_point:Env")

def make_env():
    return gym.make("{name}-v0")

def make_vector_env():
    return gym.vector.AsyncVectorEnv([make_env], context="spawn")
"""
ENTRY_POINT_MODULE = """
from gymnasium.envs.toy_text import FrozenLakeEnv

class Env(FrozenLakeEnv):
    def step(self, action):
        import {name}_lazy
        return *super().step(action)[:4], {{"value": {name}_lazy.Value()}}
"""


def write_env_modules(directory, name):
    """Write an env that imports its siblings in three ways, and modules that libraries probe for."""
    (directory / f"{name}.py").write_text(ENV_MODULE.format(name=name))
    (directory / f"{name}_sibling.py").write_text("")
    (directory / f"{name}_entry_point.py").write_text(ENTRY_POINT_MODULE.format(name=name))
    (directory / f"{name}_lazy.py").write_text("class Value: ...")
    for probed in ("winreg", "_winapi", "msvcrt", "nvidia", "jax_plugins", "unnamed"):
        (directory / f"{probed}.py").write_text("open(__file__ + '.imported', 'w'); raise ImportError")


@pytest.mark.slow
def test_the_command_and_its_workers_import_only_the_named_module_from_the_working_directory(tmp_path):
    write_env_modules(tmp_path, "lake")
    options = "--algo qlearning --steps 50 --seeds 1 --set n_workers=1 --out run"
    command = [sys.executable, "-m", "bellmax", "train", "lake:make_env", *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert not list(tmp_path.glob("*.imported"))
    assert result.returncode == 0 and "step 50" in result.stdout, result.stderr


def test_an_env_file_exposes_only_the_siblings_that_it_imports_also_in_subprocesses(tmp_path):
    write_env_modules(tmp_path, "pond")
    env_adapter = make_env_adapter(f"{tmp_path}/pond.py:make_vector_env")
    assert env_adapter.envs[0].reset()[0] == [0]
    env_adapter.close()
    with pytest.raises(ModuleNotFoundError):
        import unnamed  # noqa: F401
    assert not list(tmp_path.glob("*.imported"))


FAILING_MODULE = """
from gymnasium.envs.toy_text import FrozenLakeEnv

class InStep(FrozenLakeEnv):
    def step(self, action):
        raise {error}

def in_constructor():
    raise {error}
"""


@pytest.mark.parametrize(
    ("error_type", "target", "options"),
    [
        (TimeoutError, "InStep", []),
        (EOFError, "InStep", []),
        (FileNotFoundError, "in_constructor", []),
        (BrokenPipeError, "InStep", ["--set", "n_workers=1"]),
    ],
)
def test_an_envs_exception_is_not_reported_as_the_commands_error(bellmax, error_type, target, options):
    file = Path(f"raises_{error_type.__name__}.py")
    file.write_text(FAILING_MODULE.format(error=error_type.__name__))
    with pytest.raises(error_type):
        bellmax("train", f"{file}:{target}", "--algo", "qlearning", *options)
