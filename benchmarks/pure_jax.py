"""Benchmarks training on gymnax's envs. `pure_jax.py LIBRARY ALGO SEEDS STEPS` times one call."""

import itertools
import json
import os
import re
import sys
import tempfile
import time

from processes import (
    ALL_CORES,
    BENCHMARK_DIRECTORY,
    COMMAND,
    CORE_SETS,
    measure_runtime,
    run_command,
    track_requirements,
)

GYMNAX = BENCHMARK_DIRECTORY / ".gymnax"
_NO_EXTRAS = {"net_arch": [64, 64], "normalize_observations": False, "normalize_rewards": False, "n_steps": 1}
# rejax's settings for CartPole, from configs/gymnax/cartpole.yaml of keraJLi/rejax, and Bellmax's equivalents.
# Only DQN's warm-up is shorter, so that nearly all of the time is training.
CASES = {
    "dqn": {
        "steps": {1: 100_000, 16: 10_000},
        "extra_step_factor": 10,
        "rejax": {"agent": "DuelingQNetwork", "num_envs": 10, "batch_size": 100, "num_epochs": 5, "polyak": 0.98}
        | {"buffer_size": 50_000, "fill_buffer": 100, "learning_rate": 1e-3, "ddqn": True},
        "bellmax": {"n_envs": 10, "batch_size": 100, "train_freq": 1, "gradient_steps": 5, "tau": 0.02}
        | {"buffer_size": 50_000, "learning_starts": 100, "learning_rate": 1e-3, "activation_fn": "silu"}
        | {"layer_norm": False},
    },
    "pqn": {
        "steps": {1: 4_194_304, 16: 524_288},
        "extra_step_factor": 3,
        "rejax": {"num_envs": 16, "num_steps": 128, "num_minibatches": 16, "num_epochs": 5, "learning_rate": 3e-4},
        "bellmax": {"n_envs": 16, "train_freq": 128, "batch_size": 128, "n_epochs": 5, "learning_rate": 3e-4}
        | {"q_lambda": 0.9, "dueling": False},
    },
    "ppo": {
        "steps": {1: 1_000_000, 16: 100_000},
        "extra_step_factor": 3,
        "rejax": {"num_envs": 5, "num_steps": 100, "num_minibatches": 5, "num_epochs": 5, "learning_rate": 7.5e-4}
        | {"agent_kwargs": {"activation": "tanh"}, "ent_coef": 0.01, "max_grad_norm": 0.5},
        "bellmax": {"n_envs": 5, "n_steps": 100, "batch_size": 100, "n_epochs": 5, "learning_rate": 7.5e-4}
        | {"ent_coef": 0.01, "clip_range_vf": 0.2},
    },
}
_WARM_UP_STEPS = 2048


def _use_gymnax():
    requirements = BENCHMARK_DIRECTORY / "gymnax-requirements.txt"
    with track_requirements(GYMNAX, requirements) as is_installed:
        if not is_installed:
            run_command(
                [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "-t", GYMNAX, "-r", requirements]
            )
    os.environ["PYTHONPATH"] = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(GYMNAX)])


def compare_with_rejax(options):
    """Steps per second on gymnax's CartPole, over all seeds: while training, and over the whole call."""
    _use_gymnax()
    for algo, seed_count in itertools.product(options.only or CASES, options.batches):
        steps, best = CASES[algo]["steps"][seed_count], {}
        for library, cores in itertools.product(("bellmax", "rejax"), CORE_SETS if seed_count == 1 else [ALL_CORES]):
            total_seconds, training_seconds = json.loads(
                run_command([sys.executable, __file__, library, algo, seed_count, steps], cores)
            )
            speeds = seed_count * steps / training_seconds, seed_count * steps / total_seconds
            best[library] = max(best.get(library, speeds), speeds)
        ratios = " and ".join(
            f"{bellmax_speed / rejax_speed:.2f}x" for bellmax_speed, rejax_speed in zip(*best.values(), strict=True)
        )
        summary = ", ".join("{} {:,.0f} and {:,.0f}".format(name, *speeds) for name, speeds in best.items())
        print(f"{algo}, {seed_count} seed(s) of {steps:,} steps: {summary}; ratios {ratios}")


def measure_minatar(options):
    """`bellmax train gymnax:GAME-MinAtar --seeds K` from process start, and 100 greedy episodes of each seed."""
    _use_gymnax()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.out or temporary_directory
        for game in options.only or ("Breakout", "Asterix"):
            env, directory = f"gymnax:{game}-MinAtar", f"{output_directory}/{game}"
            seeds = ["--seed", options.seeds[0], "--seeds", len(options.seeds)]
            print(f"{game}: {measure_runtime([COMMAND, 'train', env, *seeds, '--out', directory]):.0f} s")
            for seed in range(options.seeds[0], options.seeds[0] + len(options.seeds)):
                text = run_command([COMMAND, "eval", f"{directory}/seed-{seed}", "--env", env, "--episodes", 100])
                print(f"  seed {seed}: {re.search('mean return (.*) over', text)[1]}")


def _get_exploration(algo):
    return {} if algo == "ppo" else {"exploration_fraction": 0.5}


def measure_rejax(algo, seed_count, steps):
    import jax
    import rejax

    start = time.perf_counter()
    shared = {"total_timesteps": steps, "eval_freq": steps, "max_grad_norm": 10} | _get_exploration(algo)
    agent = rejax.get_algo(algo).create(env="CartPole-v1", **shared | CASES[algo]["rejax"])
    agent = agent.replace(eval_callback=lambda *_: 0, skip_initial_evaluation=True)
    keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
    train, keys = (jax.vmap(agent.train), keys) if seed_count > 1 else (agent.train, keys[0])
    program = jax.jit(train).lower(keys).compile()
    compile_end = time.perf_counter()
    jax.block_until_ready(program(keys))
    return time.perf_counter() - start, time.perf_counter() - compile_end


def measure_bellmax(algo, seed_count, steps):
    import gymnax  # noqa: F401 (rejax's time also excludes imports)

    import bellmax

    agent, env = getattr(bellmax, algo.upper()), "gymnax:CartPole-v1"
    settings = _NO_EXTRAS | CASES[algo]["bellmax"] | _get_exploration(algo)

    def measure_training(steps):
        start = time.perf_counter()
        if seed_count == 1:
            agent("MlpPolicy", env, seed=0, **settings).learn(steps)
        else:
            bellmax.train_seeds(agent, env, steps, seed_count, **settings)
        return time.perf_counter() - start

    if seed_count == 1:
        compile_seconds, training_seconds = measure_training(_WARM_UP_STEPS), measure_training(steps)
        return compile_seconds + training_seconds, training_seconds
    # Each call starts processes and compiles, so the difference from a longer call isolates the training time.
    total_seconds, extra_step_factor = measure_training(steps), CASES[algo]["extra_step_factor"]
    return total_seconds, (measure_training((1 + extra_step_factor) * steps) - total_seconds) / extra_step_factor


if __name__ == "__main__":
    library, algo, *numbers = sys.argv[1:]
    print(json.dumps({"rejax": measure_rejax, "bellmax": measure_bellmax}[library](algo, *map(int, numbers))))
