"""Measures Bellmax against its peers, on Linux. docs/benchmarks.md describes the method and the results."""

import argparse
import itertools
import platform
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from queue import SimpleQueue
from statistics import median

from actors import check_cluster_recovery, measure_actors, measure_asynchronous_actors
from cases import PPO, PPO_THRESHOLDS, RL_ZOO, SMALL, THRESHOLDS, THROUGHPUT
from durability import check_kill_recovery, measure_checkpoints
from exports import measure_exports
from matrix import measure_matrix
from parity import check_parity
from processes import ALL_CORES, COMMAND, CORE_SETS, measure_runtime, run_command, run_worker
from pure_jax import compare_with_rejax, measure_minatar
from reports import measure_reports
from safetensors.numpy import load_file
from tables import measure_tabular


def measure_speed(options):
    """Steps per second, with equal step and update counts."""
    for name in options.only or THROUGHPUT:
        env, settings, steps, peers, target = THROUGHPUT[name]
        trials = list(itertools.product(("bellmax", *peers), CORE_SETS))
        speeds, work_counts = [[] for _ in trials], set()
        for _ in range(options.repeats):  # interleaved, so that load changes affect all libraries equally
            for (library, cores), samples in zip(trials, speeds, strict=True):
                result = run_worker(
                    "throughput", cores, peer=library in peers, library=library, env=env, settings=settings, steps=steps
                )
                samples.append(result["speed"])
                work_counts.add(tuple(result["work"]))
        if len(work_counts) != 1:
            sys.exit(f"{name}: the libraries did different numbers of steps and updates: {work_counts}")
        print("{}: {:,} steps and {:,} updates each".format(name, *work_counts.pop()))
        best = {}
        for (library, cores), samples in zip(trials, speeds, strict=True):
            print(f"  {library:9} {len(cores)} core(s) {median(samples):8,.0f} steps/s  {round_values(samples)}")
            best[library] = max(best.get(library, 0), median(samples))
        print(f"  ratio {best.pop('bellmax') / max(best.values()):.2f}x (target {target}x)")


def measure_time_to_solve(options):
    """`bellmax train` from process start, against SBX with RL Zoo's settings."""
    for env in options.only or [env for env in THRESHOLDS if not env.startswith("own_env")]:
        seconds, scores = zip(*(train_and_score(env, seed) for seed in options.seeds), strict=True)
        print(f"{env}: {format_pass_rate(env, scores)}\n  median {median(seconds):.1f} s, slowest {max(seconds):.1f} s")

        if env not in RL_ZOO:
            continue
        settings = RL_ZOO[env][1] | {"learning_starts": min(RL_ZOO[env][1]["learning_starts"], 1000)}
        trial = {"library": "sbx", "env": env, "settings": settings, "steps": 2048, "warm_up": 1280}
        cores = max(CORE_SETS, key=lambda cores: run_worker("throughput", cores, peer=True, **trial)["speed"])
        start_time = time.time()
        result = run_worker("sbx_rl_zoo", cores, peer=True, env=env, seed=options.seeds[0])
        peer_seconds = result["finished"] - start_time
        print(f"  sbx on {len(cores)} core(s): {peer_seconds:.1f} s, score {result['score']:.0f}")
        print(f"  ratio {peer_seconds / median(seconds):.1f}x")


def measure_ppo_time_to_solve(options):
    """`bellmax train ENV --algo ppo` from process start. With `--parallel`, each core trains its own seed."""
    core_sets = SimpleQueue()
    for cores in [[core] for core in ALL_CORES] if options.parallel else [ALL_CORES]:
        core_sets.put(cores)
    thread_count = core_sets.qsize()

    def run_trial(env, seed):
        cores = core_sets.get()
        result = train_and_score(env, seed, ["--algo", "ppo"], cores)
        core_sets.put(cores)
        return result

    with ThreadPoolExecutor(thread_count) as pool:
        envs = options.only or PPO_THRESHOLDS
        jobs = {env: [pool.submit(run_trial, env, seed) for seed in options.seeds] for env in envs}
        for env, trials in jobs.items():
            seconds, scores = zip(*(trial.result() for trial in trials), strict=True)
            print(
                f"{env}: {format_pass_rate(env, scores, PPO_THRESHOLDS)}\n  seconds: {[round(x, 1) for x in seconds]}"
            )


def measure_seed_batch(options):
    """`bellmax train --seeds 10` against one seed, from process start."""
    with tempfile.TemporaryDirectory() as directory:
        train = [COMMAND, "train", "CartPole-v1", "--out"]
        single_seconds, batch_seconds = (
            measure_runtime([*train, f"{directory}/one", "--seed", 9]),
            measure_runtime([*train, directory, "--seeds", 10]),
        )
        single_weights, batch_weights = (
            load_file(f"{directory}/{name}/model.safetensors") for name in ("one", "seed-9")
        )
    are_equal = all((single_weights[name] == batch_weights[name]).all() for name in single_weights)
    print(
        f"one {single_seconds:.1f} s, ten {batch_seconds:.1f} s, ratio {batch_seconds / single_seconds:.1f}x; "
        f"seed 9 has the same weights in both: {are_equal}"
    )


def train_and_score(env, seed, train_options=(), cores=ALL_CORES):
    with tempfile.TemporaryDirectory() as directory:
        seconds = measure_runtime([COMMAND, "train", env, "--seed", seed, "--out", directory, *train_options], cores)
        report = run_command(
            [COMMAND, "eval", directory, "--episodes", 100 if env == "Pendulum-v1" else 30, "--seed", seed], cores
        )
    return seconds, float(re.search(r"mean return (\S+)", report)[1])


def score_defaults(options):
    """Scores after 100,000 steps with no preset. Not timed, so the seeds share the cores."""
    seeds_per_core = [(core, options.seeds[index :: len(ALL_CORES)]) for index, core in enumerate(ALL_CORES)]
    algos = options.only or ("DQN", "C51", "Rainbow", "QRDQN", "IQN", "Munchausen", "PQN", "NFQ")
    for algo, env in itertools.product(algos, options.envs):
        with ThreadPoolExecutor(len(seeds_per_core)) as pool:
            jobs = [
                pool.submit(run_worker, "default_scores", [core], algo=algo, env=env, seeds=seeds)
                for core, seeds in seeds_per_core
            ]
        by_seed = sorted(
            pair
            for job, (_, seeds) in zip(jobs, seeds_per_core, strict=True)
            for pair in zip(seeds, job.result(), strict=True)
        )
        print(f"{algo} on {env}: {format_pass_rate(env, [score for _, score in by_seed])}")


def score_atari(options):
    """`bellmax train GAME` from process start, and the final greedy policy's score over 10 games."""
    for env, seed in itertools.product(options.only or ["PongNoFrameskip-v4"], options.seeds):
        with tempfile.TemporaryDirectory() as directory:
            step_options = ["--steps", options.steps] if options.steps else []
            step_options += ["--algo", options.algo] if options.algo else []
            seconds = measure_runtime([COMMAND, "train", env, "--seed", seed, "--out", directory, *step_options])
            print(f"seed {seed}: {seconds:.0f} s")
            print(run_command([COMMAND, "eval", directory, "--episodes", 10, "--seed", seed]), end="")
            if env.startswith("Pong"):
                print(
                    "on Gymnasium's wrappers:",
                    run_worker("gymnasium_atari_returns", directory=directory, env=env, seed=seed),
                )


def score_peer(options):
    """SB3's DQN on Atari, or SBX's TD3 on MuJoCo, with RL Zoo's settings and stopped after `--seconds`."""
    for env in options.only or ["PongNoFrameskip-v4"]:
        job = "sb3_atari_rl_zoo" if "NoFrameskip" in env else "sbx_mujoco_rl_zoo"
        print(env, run_worker(job, peer=True, env=env, seconds=options.seconds))


def measure_memory(options):
    """Peak resident memory with a full buffer of 1,000,000 Atari steps."""
    result = run_worker("peak_memory", size=1_000_000)
    print(f"{result['bytes'] / 1e9:.2f} GB, after {result['updates']} updates")


def measure_buffer_scaling(options):
    """Step time with a full buffer of 10,000 and of 1,000,000."""
    for prioritized in (False, True):
        times = []
        for size in (10_000, 1_000_000):
            settings = SMALL | {"buffer_size": size, "learning_starts": size, "prioritized": prioritized}
            job = {"env": "own_env:Thermostat-v0", "settings": settings, "steps": 100_000, "warm_up": size + 1000}
            times.append(1e6 / run_worker("throughput", library="bellmax", **job)["speed"])
        print(
            f"prioritized={prioritized}: {times[0]:.1f} and {times[1]:.1f} us a step, ratio {times[1] / times[0]:.2f}"
        )


def measure_rollout_scaling(options):
    """PPO's time per step and peak memory, at ten times the rollout length and at ten times the env count."""
    for n_envs, n_steps in ((8, 1024), (8, 10_240), (80, 1024), (80, 10_240)):
        settings = PPO | {"n_envs": n_envs, "n_steps": n_steps, "batch_size": 256, "n_epochs": 4}
        job = {"env": "own_env:Thermostat-v0", "settings": settings, "steps": max(n_envs * n_steps, 81_920)}
        result = run_worker("throughput", library="bellmax", **job)
        print(
            f"{n_envs} envs, {n_steps:,} steps: {1e6 / result['speed']:.1f} us a step, {result['bytes'] / 1e6:.0f} MB"
        )


def measure_spaces(options):
    """Steps per second with masks and with Dict observations, against a plain Box of the same size."""
    for name, settings in (("small", SMALL), ("defaults", {})):
        speeds = {env_name: [] for env_name in ("Thermostat", "MaskedThermostat", "DictThermostat")}
        for _, env_name in itertools.product(range(options.repeats), speeds):
            job = {"env": f"own_env:{env_name}-v0", "settings": settings, "steps": 50_000, "warm_up": 2000}
            speeds[env_name].append(
                run_worker("throughput", library="bellmax" if settings else "defaults", **job)["speed"]
            )
        for env_name, samples in speeds.items():
            print(f"{name}, {env_name}: {median(samples):,.0f}, {median(samples) / median(speeds['Thermostat']):.0%}")
    job = {"env": "own_env:SlowThermostat-v0", "steps": 400, "warm_up": 80, "library": "defaults"}
    serial_speed, parallel_speed = (
        run_worker("throughput", settings={"n_envs": 8, "n_workers": n}, **job)["speed"] for n in (None, 8)
    )
    print(f"10 ms a step, 8 envs: {serial_speed:.0f} steps/s, and {parallel_speed:.0f} with 8 workers")


def measure_latency(options):
    """Latency of predict, save, load and callbacks against SB3, and of `bellmax --help`."""
    for width in (64, 640):
        bellmax_results, sb3_results = (
            [run_worker("latency", cores, peer=library == "sb3", library=library, width=width) for cores in CORE_SETS]
            for library in ("bellmax", "sb3")
        )
        for call in bellmax_results[0]:
            bellmax_time, sb3_time = (
                min(result[call] for result in results) for results in (bellmax_results, sb3_results)
            )
            print(
                f"{width}-{width} {call}: {bellmax_time:,.0f} us, sb3 {sb3_time:,.0f} us, "
                f"ratio {sb3_time / bellmax_time:.1f}x"
            )
    print(f"bellmax --help: {median(measure_runtime([COMMAND, '--help']) for _ in range(11)):.2f} s")


def round_values(values):
    return [round(value) for value in values]


def format_pass_rate(env, scores, thresholds=THRESHOLDS):
    pass_count = sum(score >= thresholds[env] for score in scores)
    return f"{pass_count}/{len(scores)} reach {thresholds[env]}: {round_values(scores)}"


SUITES = {
    "speed": measure_speed,
    "parity": check_parity,
    "solve": measure_time_to_solve,
    "ppo": measure_ppo_time_to_solve,
    "seeds": measure_seed_batch,
    "defaults": score_defaults,
    "atari": score_atari,
    "peer": score_peer,
    "memory": measure_memory,
    "scaling": measure_buffer_scaling,
    "rollouts": measure_rollout_scaling,
    "latency": measure_latency,
    "spaces": measure_spaces,
    "kills": check_kill_recovery,
    "checkpoints": measure_checkpoints,
    "tabular": measure_tabular,
    "rejax": compare_with_rejax,
    "minatar": measure_minatar,
    "actors": measure_actors,
    "a3c": measure_asynchronous_actors,
    "cluster": check_cluster_recovery,
    "exports": measure_exports,
    "matrix": measure_matrix,
    "reports": measure_reports,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="speed", choices=SUITES)
    parser.add_argument("--only", nargs="+", help="cases, envs or agents to run, depending on the suite")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Acrobot-v1"], help="for defaults")
    parser.add_argument("--steps", type=int, help="for atari and tabular")
    parser.add_argument("--algo", help="for atari and kills, instead of the env's default")
    parser.add_argument("--parallel", action="store_true", help="for ppo")
    parser.add_argument("--seconds", type=int, default=480, help="for peer")
    parser.add_argument("--out", help="for minatar: output directory for the runs")
    parser.add_argument("--batches", type=int, nargs="+", choices=(1, 16), default=(1, 16), help="for rejax: seeds")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10)))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(SUITES[options.suite].__doc__)
    print(f"Python {platform.python_version()}, JAX {version('jax')}, {len(ALL_CORES)} cores")
    SUITES[options.suite](options)


if __name__ == "__main__":
    main()
