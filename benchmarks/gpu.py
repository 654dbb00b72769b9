"""Measures speed and reproducibility on a GPU, on Linux. docs/benchmarks.md describes the method and the results.

The peers must be installed in this interpreter, so that they use the same CUDA builds of JAX and PyTorch.
"""

import argparse
import hashlib
import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import pure_jax
from cases import ATARI, DDPG
from processes import ALL_CORES, measure_runtime, run_command, run_worker

BREAKOUT = "BreakoutNoFrameskip-v4"
PONG = "PongNoFrameskip-v4"
PQN_ROLLOUT_STEPS = 128 * 32  # n_envs * train_freq of the `pqn` preset
# (env count, seed count): steps per seed
GYMNAX_STEPS = {(16, 1): 524_288, (1024, 1): 8_388_608, (16, 256): 524_288}
# name: (algorithm, env, settings)
REPRODUCIBILITY_CASES = {
    "DQN with a CNN": ("DQN", BREAKOUT, ATARI | {"buffer_size": 10_000}),
    "prioritized DQN": ("DQN", "CartPole-v1", {"prioritized": True, "learning_starts": 256}),
    "SAC": ("SAC", "Pendulum-v1", DDPG),
}
REPRODUCIBILITY_STEPS = 2000


# Jobs. Each runs in a fresh process and returns a JSON-serializable value.


def get_device_name(device: str) -> str:
    """Return the model name of `device`. Raise if JAX or PyTorch lacks it, since SB3 would fall back to the CPU."""
    import jax
    import torch

    torch.zeros(1, device=device)
    return jax.devices(device)[0].device_kind


def measure_pqn_preset(device: str, steps: int) -> float:
    """Return the steps per second of the `pqn` preset on Breakout, after a warm-up of two rollouts."""
    import bellmax

    model = bellmax.PQN("CnnPolicy", BREAKOUT, seed=0, device=device, **bellmax.preset("pqn").settings)
    warm_up_steps = model.learn(2 * PQN_ROLLOUT_STEPS).num_timesteps
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - warm_up_steps) / (time.perf_counter() - start)


def measure_gymnax_pqn(library: str, device: str, env_count: int, seed_count: int, steps: int) -> float:
    """Return the steps per second over all seeds, without compilation, of pure_jax.py's PQN case with `env_count` envs.

    The number of minibatches per epoch is constant, so the batch size grows with `env_count`.
    """
    case = pure_jax.CASES["pqn"]
    batch_size = env_count * case["rejax"]["num_steps"] // case["rejax"]["num_minibatches"]
    case["rejax"] |= {"num_envs": env_count}
    case["bellmax"] |= {"n_envs": env_count, "batch_size": batch_size, "device": device}
    measure_library = {"bellmax": pure_jax.measure_bellmax, "rejax": pure_jax.measure_rejax}[library]
    _, training_seconds = measure_library("pqn", seed_count, steps)
    return seed_count * steps / training_seconds


def hash_parameters(model: Any) -> str:
    """Return the SHA-256 digest of all arrays in `model.get_parameters()`."""
    arrays = (array for group in model.get_parameters().values() for array in group.values())
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def train_case(name: str, device: str, steps: int, run_directory: str) -> str:
    """Train `REPRODUCIBILITY_CASES[name]` with seed 0 and checkpoints, and return the digest of its parameters."""
    import bellmax

    algorithm, env, settings = REPRODUCIBILITY_CASES[name]
    model = getattr(bellmax, algorithm)("auto", env, seed=0, device=device, **settings)
    return hash_parameters(model.learn(steps, checkpoint_dir=run_directory))


def resume_case(run_directory: str, extra_steps: int) -> dict[str, Any]:
    """Restore a finished run and train it for `extra_steps`. Return the restored digest and the new update count."""
    import bellmax

    restored = bellmax.resume(run_directory)
    extended = bellmax.resume(run_directory, total_timesteps=restored.num_timesteps + extra_steps)
    return {"digest": hash_parameters(restored), "update_count": extended.num_updates - restored.num_updates}


def run_job(job: Callable[..., Any], *environment: str, **keywords: Any) -> Any:
    """Return `job(**keywords)` from a fresh process. `environment` has extra variables, as NAME=VALUE."""
    output = run_command(["env", *environment, sys.executable, __file__, "--job", job.__name__, json.dumps(keywords)])
    return json.loads(output.splitlines()[-1])


# Suites.


def scale_steps(options: argparse.Namespace, steps: int, multiple: int = 4) -> int:
    """Return `steps * options.scale`, rounded to a positive multiple of `multiple`."""
    return max(1, round(steps * options.scale / multiple)) * multiple


def print_speeds(label: str, speeds: list[float]) -> None:
    print(f"  {label:42} {median(speeds):12,.0f} steps/s  {[round(speed) for speed in speeds]}")


def compare_throughput(options: argparse.Namespace, env: str, settings: dict[str, Any], peers: list[str]) -> None:
    """Time Bellmax and `peers` alternately. Exit unless their step and update counts are equal."""
    job = {"env": env, "settings": settings | {"device": options.device}, "steps": scale_steps(options, 2048)}
    results = {library: [] for library in ("bellmax", *peers)}
    for _ in range(options.repeats):
        for library, library_results in results.items():
            library_results.append(run_worker("throughput", library=library, **job))
    work_counts = {tuple(result["work"]) for library_results in results.values() for result in library_results}
    if len(work_counts) != 1:
        sys.exit(f"The libraries made different numbers of (steps, updates) on {env}: {work_counts}")
    for library, library_results in results.items():
        print_speeds(library, [result["speed"] for result in library_results])


def measure_dqn(options: argparse.Namespace) -> None:
    """DQN with the Nature network on Breakout: 1 env, batch 32, an update every 4 steps."""
    compare_throughput(options, BREAKOUT, ATARI, ["sb3"])


def measure_sac(options: argparse.Namespace) -> None:
    """SAC on Pendulum: 256-256, batch 256, an update every step."""
    compare_throughput(options, "Pendulum-v1", DDPG | {"algo": "SAC"}, ["sbx", "sb3"])


def measure_pqn(options: argparse.Namespace) -> None:
    """The `pqn` preset on Breakout: 128 envs."""
    steps = scale_steps(options, 16 * PQN_ROLLOUT_STEPS, PQN_ROLLOUT_STEPS)
    speeds = [run_job(measure_pqn_preset, device=options.device, steps=steps) for _ in range(options.repeats)]
    print_speeds("bellmax", speeds)


def measure_gymnax(options: argparse.Namespace) -> None:
    """PQN on gymnax's CartPole with rejax's settings, over all seeds. Only rejax vectorizes seeds."""
    for (env_count, seed_count), full_steps in GYMNAX_STEPS.items():
        steps = scale_steps(options, full_steps, env_count * pure_jax.CASES["pqn"]["rejax"]["num_steps"])
        bellmax_trials = [("bellmax", options.device), ("bellmax", "auto")] if seed_count == 1 else []
        for library, device in (*bellmax_trials, ("rejax", options.device)):
            job = {"library": library, "device": device, "env_count": env_count, "seed_count": seed_count}
            speeds = [run_job(measure_gymnax_pqn, steps=steps, **job) for _ in range(options.repeats)]
            print_speeds(f"{env_count} envs, {seed_count} seed(s), {library}, {device}", speeds)


def check_reproducibility(options: argparse.Namespace) -> None:
    """Whether two processes with one seed give equal parameters, and whether a checkpoint resumes on the CPU."""
    steps = scale_steps(options, REPRODUCIBILITY_STEPS)

    def check_case(name: str) -> str:
        with tempfile.TemporaryDirectory() as directory:
            run_directories = [str(Path(directory, run_name)) for run_name in ("first", "second")]
            first_digest, second_digest = (
                run_job(train_case, name=name, device=options.device, steps=steps, run_directory=run_directory)
                for run_directory in run_directories
            )
            resumed = run_job(resume_case, "JAX_PLATFORMS=cpu", run_directory=run_directories[0], extra_steps=64)
        return (
            f"  {name}: equal in two processes: {first_digest == second_digest}; "
            f"equal after resuming on the CPU: {resumed['digest'] == first_digest}, "
            f"then {resumed['update_count']} updates"
        )

    with ThreadPoolExecutor() as pool:  # nothing is timed, so the cases share the GPU
        print(*pool.map(check_case, REPRODUCIBILITY_CASES), sep="\n")


def measure_pong(options: argparse.Namespace) -> None:
    """`bellmax train PongNoFrameskip-v4` from process start, and the final greedy policy's score over 10 games."""
    import bellmax

    command, steps = [sys.executable, "-m", "bellmax"], scale_steps(options, bellmax.preset(PONG).steps)
    with tempfile.TemporaryDirectory() as run_directory:
        seconds = measure_runtime([*command, "train", PONG, "--seed", 0, "--steps", steps, "--out", run_directory])
        print(f"  {steps:,} steps in {seconds:.0f} s")
        print(run_command([*command, "eval", run_directory, "--episodes", 10, "--seed", 0]), end="")


SUITES = {
    "dqn": measure_dqn,
    "pqn": measure_pqn,
    "sac": measure_sac,
    "gymnax": measure_gymnax,
    "reproducibility": check_reproducibility,
    "pong": measure_pong,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES), help="suites to run")
    parser.add_argument("--repeats", type=int, default=3, help="processes per speed; the median is reported")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tests this script")
    parser.add_argument("--scale", type=float, default=1.0, help="factor on all step counts")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job_name, keywords = options.job
        print(json.dumps(globals()[job_name](**json.loads(keywords))))
        return
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # by default, one process reserves 75% of the GPU's memory
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # SBX and rejax use JAX's default device
    print(f"{run_job(get_device_name, device=options.device)}, {len(ALL_CORES)} cores")
    print(f"Python {platform.python_version()}, JAX {version('jax')}, PyTorch {version('torch')}")
    for name in options.only:
        print(f"{name}: {SUITES[name].__doc__}")
        SUITES[name](options)


if __name__ == "__main__":
    main()
