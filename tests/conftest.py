import gc
import io
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import jax
import pytest

from bellmax.cli.app import main
from bellmax.compilation import programs

# XLA compilation dominates the suite's run time, and these flags shorten it. Subprocesses inherit them.
os.environ["XLA_FLAGS"] = "--xla_cpu_opt_preset=FAST_COMPILE --xla_llvm_disable_expensive_passes=true"
gc.set_threshold(200_000)  # tracing allocates many objects, and each collection traverses all of JAX's
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with SIGINT ignored


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow, as CI does")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def pytest_configure(config: pytest.Config) -> None:
    """Share compiled programs and bytecode among xdist workers and subprocesses, which inherit the environment.

    The caches last for one session. To keep compiled programs between sessions, set JAX_COMPILATION_CACHE_DIR.
    """
    config.addinivalue_line("markers", "slow: takes over 5 s on an AVX2 core, mostly to compile programs of its own")
    config.addinivalue_line("markers", "unoptimized: compile the training loop at XLA optimization level 0")
    cache_directory = tempfile.TemporaryDirectory(prefix="bellmax-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache_directory.cleanup)
    program_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(Path(cache_directory.name, "programs")))
    for name, value in {
        "jax_compilation_cache_dir": program_directory,
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_num_cpu_devices": 3,  # mock GPUs; the count is part of the cache key, so subprocesses need it too
        "jax_traceback_in_locations_limit": 0,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # without bytecode, each subprocess imports 3 times slower
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(cache_directory.name, "bytecode"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item):
    """Implement the `unoptimized` marker, for the test and its fixtures.

    Level 0 compiles a third faster, runs 3 times slower and rounds differently. Programs are cached by their settings,
    so use the marker for short training with settings that no bitwise comparison with a subprocess uses.
    """
    if not item.get_closest_marker("unoptimized"):
        return (yield)
    compile_program = programs.compile_program

    def compile_at_level_0(*args, **options):
        overrides = {} if options.get("fast_compile") else {"xla_backend_optimization_level": 0}
        with patch.dict(programs._CPU_OPTIONS, overrides):
            return compile_program(*args, **options)

    with patch.object(programs, "compile_program", compile_at_level_0):
        return (yield)


@pytest.fixture
def bellmax(tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI in this process, in an empty directory, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*args, typed="", status=0):
        monkeypatch.setattr(sys, "argv", ["bellmax", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == status, output
        return output

    return run_command
