"""Runs subprocesses pinned to CPU cores, and installs the peer libraries into a separate virtual environment."""

import contextlib
import json
import os
import subprocess
import sys
import time
import venv
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
PEER_DIRECTORY = BENCHMARK_DIRECTORY / ".peers"
PEER_PYTHON = PEER_DIRECTORY / "bin" / "python"
COMMAND = Path(sys.executable).with_name("bellmax")
ALL_CORES = sorted(os.sched_getaffinity(0))
CORE_SETS = [ALL_CORES[:1], ALL_CORES] if len(ALL_CORES) > 1 else [ALL_CORES]


@contextlib.contextmanager
def track_requirements(directory, requirements):
    """Yield whether `requirements` are installed in `directory`; record them as installed after the block."""
    installed_requirements = directory / "requirements.txt"
    yield installed_requirements.exists() and installed_requirements.read_text() == requirements.read_text()
    installed_requirements.write_text(requirements.read_text())


def install_peers():
    with track_requirements(PEER_DIRECTORY, BENCHMARK_DIRECTORY / "requirements.txt") as is_installed:
        if not is_installed:
            print(f"Installing the peers into {PEER_DIRECTORY}", file=sys.stderr)
            venv.create(PEER_DIRECTORY, with_pip=True)
            for packages in (["torch==2.13.0"], ["-r", BENCHMARK_DIRECTORY / "requirements.txt"]):
                run_command([PEER_PYTHON, "-m", "pip", "install", *packages])


def run_command(command, cores=ALL_CORES):
    result = subprocess.run(
        ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, command)],
        env=os.environ | {"OMP_NUM_THREADS": str(len(cores))},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr}")
    return result.stdout


def measure_runtime(command, cores=ALL_CORES):
    start = time.perf_counter()
    run_command(command, cores)
    return time.perf_counter() - start


def run_worker(job, cores=ALL_CORES, *, peer=False, **keywords):
    if peer:
        install_peers()
    python = PEER_PYTHON if peer else sys.executable
    return json.loads(
        run_command([python, BENCHMARK_DIRECTORY / "worker.py", job, json.dumps(keywords)], cores).splitlines()[-1]
    )
