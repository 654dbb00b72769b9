"""Runs one measurement per process: `worker.py JOB KEYWORDS_AS_JSON` prints its result as JSON."""

import functools
import importlib
import json
import resource
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gymnasium as gym
import numpy as np
from cases import (
    NO_EXTRAS,
    ON_POLICY_ALGOS,
    PLAIN_ACTOR_CRITIC,
    PLAIN_DQN,
    PLAIN_ON_POLICY,
    RL_ZOO,
    RL_ZOO_ATARI,
    RL_ZOO_ATARI_STEPS,
    RL_ZOO_MUJOCO,
    SHORT_WARM_UP_STEPS,
    SMALL,
    WARM_UP_STEPS,
)


def make_model(library, env, settings, seed=0):
    if library == "tianshou":
        from tianshou_rainbow import TianshouRainbow

        return TianshouRainbow(env, settings)
    if library == "defaults":
        return importlib.import_module("bellmax").DQN("auto", env, seed=seed, **settings)
    if "algo" in settings:
        return make_actor_critic(library, env if "n_envs" in settings else gym.make(env), seed, **settings)
    policy = "CnnPolicy" if is_atari(env) else "MultiInputPolicy" if "Dict" in env else "MlpPolicy"
    has_quantiles = "n_quantiles" in settings.get("policy_kwargs", {})
    if library == "bellmax":
        from bellmax import DQN, QRDQN, Rainbow

        if "n_atoms" in settings:
            return Rainbow("MlpPolicy", env, seed=seed, **NO_EXTRAS, **settings)
        return (QRDQN if has_quantiles else DQN)(policy, env, seed=seed, **PLAIN_DQN, **settings)
    if has_quantiles:
        from sb3_contrib import QRDQN as DQN
    elif library == "sb3":
        from stable_baselines3 import DQN
    else:
        from sbx import DQN
    return DQN(policy, make_sb3_atari(env, seed) if is_atari(env) else gym.make(env), seed=seed, **settings)


def make_actor_critic(library, env, seed, algo, noise=None, **settings):
    if library == "bellmax":
        from bellmax import NormalActionNoise

        settings = (PLAIN_ON_POLICY if algo in ON_POLICY_ALGOS else PLAIN_ACTOR_CRITIC) | settings
    else:
        from stable_baselines3.common.noise import NormalActionNoise
    if noise:
        settings["action_noise"] = NormalActionNoise(
            np.zeros(env.action_space.shape), np.full(env.action_space.shape, noise)
        )
    module = {"sb3": "sb3_contrib" if algo == "TRPO" else "stable_baselines3"}.get(library, library)
    return getattr(importlib.import_module(module), algo)("MlpPolicy", env, seed=seed, **settings)


def is_atari(env):
    return "NoFrameskip" in env


def make_sb3_atari(env, seed):
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    return VecFrameStack(make_atari_env(lambda: gym.make(f"ale_py:{env}"), seed=seed), 4)


def get_step_and_update_counts(model):
    if hasattr(model, "num_updates"):
        return np.array([model.num_timesteps, model.num_updates])
    # The peers count PPO's epochs and TRPO's rollouts, instead of gradient steps.
    has_minibatches = type(model).__name__ in ("PPO", "TRPO")
    step_count = model.n_steps // model.batch_size * getattr(model, "n_critic_updates", 1) if has_minibatches else 1
    return np.array([model.num_timesteps, model._n_updates * step_count])


def measure_throughput(library, env, settings, steps, warm_up=None):
    model = make_model(library, env, settings)
    model.learn(warm_up or (SHORT_WARM_UP_STEPS if is_atari(env) or "algo" in settings else WARM_UP_STEPS))
    initial_counts, start = get_step_and_update_counts(model), time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    work = (get_step_and_update_counts(model) - initial_counts).tolist()
    return {"speed": steps / seconds, "work": work, "bytes": get_peak_memory()}


def get_peak_memory():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train_sbx(env, seed):
    """Return the score and the wall-clock time at which training ended, so that the caller can include start-up."""
    steps, settings = RL_ZOO[env]
    model = make_model("sbx", env, settings, seed).learn(steps)
    finished = time.time()
    from stable_baselines3.common.evaluation import evaluate_policy

    return {"finished": finished, "score": float(evaluate_policy(model, gym.make(env), 30, warn=False)[0])}


def train_sbx_on_mujoco(env, seconds):
    from stable_baselines3.common.evaluation import evaluate_policy

    deadline = time.time() + seconds
    model = make_model("sbx", env, RL_ZOO_MUJOCO).learn(1_000_000, lambda *_: time.time() < deadline)
    return {"steps": model.num_timesteps, "score": float(evaluate_policy(model, gym.make(env), 10, warn=False)[0])}


def train_sb3_on_atari(env, seconds):
    from stable_baselines3.common.evaluation import evaluate_policy

    deadline = time.time() + seconds
    model = make_model("sb3", env, RL_ZOO_ATARI).learn(RL_ZOO_ATARI_STEPS, lambda *_: time.time() < deadline)
    return {"steps": model.num_timesteps, "score": float(evaluate_policy(model, make_sb3_atari(env, 1), 10)[0])}


def evaluate_on_gymnasium_atari(directory, env, seed):
    import bellmax

    atari_env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make(f"ale_py:{env}")), 4)
    return bellmax.evaluate_policy(bellmax.load(directory), atari_env, 3, seed=seed).returns


def measure_peak_memory(size):
    """Return the peak resident memory after filling a buffer of `size` Atari steps and training on it."""
    import bellmax

    model = bellmax.DQN("CnnPolicy", "pong", n_envs=16, buffer_size=size, learning_starts=size, torso="nature")
    model.learn(size + 500)
    return {"updates": model.num_updates, "bytes": get_peak_memory()}


def measure_checkpoint_cost(env, steps, preset=None, **settings):
    import bellmax
    from bellmax.checkpoints import model_file
    from bellmax.training.run import RunRecorder

    totals = {}

    def add_timer(owner, name, clock):
        function = getattr(owner, name)

        def call_with_timer(*args):
            start = clock()
            function(*args)
            totals[name] = totals.get(name, 0) + clock() - start

        setattr(owner, name, call_with_timer)

    add_timer(RunRecorder, "checkpoint_if_due", time.perf_counter)
    add_timer(RunRecorder, "_save_and_wait", time.perf_counter)
    add_timer(model_file, "write_file", time.thread_time)
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        settings |= bellmax.preset(preset).settings if preset else {}
        bellmax.DQN("auto", env, seed=0, **settings).learn(steps, checkpoint_dir=directory)
        seconds, blocked_seconds, writer_seconds = (
            time.perf_counter() - start,
            totals["checkpoint_if_due"] + totals["_save_and_wait"],
            totals["write_file"],
        )
        size = sum(file.stat().st_size for file in Path(directory).rglob("*"))
        start = time.perf_counter()
        bellmax.resume(directory)
        return {
            "seconds": round(seconds, 1),
            "training waited": f"{blocked_seconds:.3f} s, {blocked_seconds / seconds:.2%}",
            "the writing thread worked": f"{writer_seconds:.3f} s, {writer_seconds / seconds:.2%} of a core",
            "megabytes": round(size / 1e6),
            "seconds to resume": round(time.perf_counter() - start, 2),
        }


def measure_transition_cost(algo, env, steps):
    """Return the learner's CPU time and the bytes sent each way per transition, with 8 actors and the env's preset."""
    import pickle

    import bellmax
    from bellmax.distributed.chunk import TrajectoryChunk
    from bellmax.distributed.loop import DistributedLoop

    sizes = {"bytes in": 0, "bytes of weights out": 0}
    to_timesteps, make_request = TrajectoryChunk.to_timesteps, DistributedLoop._make_request

    def count_bytes(name, value):
        sizes[name] += len(pickle.dumps(value, 5))
        return value

    model = getattr(bellmax, algo)("auto", env, seed=0, n_actors=8, **bellmax.preset(env).settings)
    model.learn(max(model.learning_starts or 0, 1000) + steps)
    start = time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    seconds = time.process_time() - start
    TrajectoryChunk.to_timesteps = lambda chunk, stack: to_timesteps(count_bytes("bytes in", chunk), stack)
    DistributedLoop._make_request = lambda loop: count_bytes("bytes of weights out", make_request(loop))
    model.learn(steps, reset_num_timesteps=False)
    return {"microseconds": round(1e6 * seconds / steps)} | {name: round(size / steps) for name, size in sizes.items()}


def score_defaults(algo, env, seeds):
    import bellmax

    agent_class = functools.partial(bellmax.DQN, munchausen=True) if algo == "Munchausen" else getattr(bellmax, algo)

    def score_seed(seed):
        model = agent_class("MlpPolicy", env, seed=seed).learn(100_000)
        model.trainer.env_adapter.close()  # A3C's workers
        return bellmax.evaluate_policy(model, env, 1000 if "Taxi" in env else 30, seed=seed)[0]

    return [score_seed(seed) for seed in seeds]


def measure_latency(library, width):
    """Return the microseconds per call of predict, save and load, and per step with a callback."""
    model = make_model(library, "CartPole-v1", SMALL | {"policy_kwargs": {"net_arch": [width, width]}})
    model.learn(512)
    obs = np.random.default_rng(0).normal(size=(1000, 4)).astype(np.float32)

    def measure_microseconds(call, number):
        call()
        return 1e6 * statistics.median(timeit.repeat(call, number=number, repeat=5)) / number

    def step_with_callback():
        model.learn(1000, callback=lambda _locals, _globals: True, reset_num_timesteps=False)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        return {
            "predict one": measure_microseconds(lambda: model.predict(obs[0], deterministic=True), 1000),
            "predict 1,000": measure_microseconds(lambda: model.predict(obs, deterministic=True), 20),
            "save": measure_microseconds(lambda: model.save(path), 3),
            "load": measure_microseconds(lambda: type(model).load(path), 3),
            "step with a callback": measure_microseconds(step_with_callback, 1) / 1000,
        }


JOBS = {
    "throughput": measure_throughput,
    "sbx_rl_zoo": train_sbx,
    "sbx_mujoco_rl_zoo": train_sbx_on_mujoco,
    "sb3_atari_rl_zoo": train_sb3_on_atari,
    "gymnasium_atari_returns": evaluate_on_gymnasium_atari,
    "peak_memory": measure_peak_memory,
    "checkpoint_cost": measure_checkpoint_cost,
    "transition_cost": measure_transition_cost,
    "default_scores": score_defaults,
    "latency": measure_latency,
}

if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]](**json.loads(sys.argv[2]))))
