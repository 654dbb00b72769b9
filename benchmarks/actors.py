"""Benchmarks training with Ray actors. Run as a script, starts a private two-node cluster."""

import contextlib
import csv
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from processes import COMMAND, run_command, run_worker

SLOW_CARTPOLE = "own_env:SlowCartPole-v0"


def measure_actors(options):
    """Throughput on an env that sleeps 10 ms per step, and the learner's cost per transition."""
    os.chdir(Path(__file__).parent)
    speeds = {}
    for actor_count, steps in ((1, 1500), (8, 50_000)):
        with tempfile.TemporaryDirectory() as directory:
            train = [COMMAND, "train", SLOW_CARTPOLE, "--preset", "CartPole-v1", "--seed", options.seeds[0]]
            run_command([*train, "--actors", actor_count, "--steps", steps, "--out", directory])
            speeds[actor_count] = _compute_speed(_read_metrics(directory)[5:])  # once all the actors have started
            print(
                f"{actor_count} actor(s): {speeds[actor_count]:.0f} steps/s, "
                f"score {_evaluate_run(directory)} after {steps:,} steps"
            )
    print(f"ratio {speeds[8] / speeds[1]:.1f}x")
    for algo, env, steps in (("DQN", "CartPole-v1", 40_000), ("TD3", "Pendulum-v1", 6000), ("DQN", "pong", 6000)):
        print(algo, env, run_worker("transition_cost", algo=algo, env=env, steps=steps))


def measure_asynchronous_actors(options):
    """A3C's throughput with 1 and 8 workers on an env that sleeps 5 ms per step. Then one of the 8 is killed."""
    os.chdir(Path(__file__).parent)
    train = [COMMAND, "train", SLOW_CARTPOLE, "--env-arg", "step_seconds=0.005", "--algo", "a3c"]
    speeds = {}
    for actor_count, steps in ((1, 3000), (8, 80_000)):
        with tempfile.TemporaryDirectory() as directory:
            arguments = ["--seed", options.seeds[0], "--actors", actor_count, "--steps", steps, "--out", directory]
            with _start_training([*train, *map(str, arguments)], directory) as (learner, wait_for_step):
                wait_for_step(steps * 2 // 3)
                rows = _read_metrics(directory)
                speeds[actor_count] = _compute_speed(rows[len(rows) // 2 :])  # once all the workers have started
                if actor_count > 1:
                    _list_actors()[0].kill()
            score = run_command([COMMAND, "eval", directory, "--env", SLOW_CARTPOLE, "--env-arg", "step_seconds=0"])
            print(f"{actor_count} worker(s): {speeds[actor_count]:.0f} steps/s, status {learner.returncode}, {score}")
    print(f"ratio {speeds[8] / speeds[1]:.1f}x")


def _compute_speed(rows):
    first, *_, last = rows
    return (int(last["steps"]) - int(first["steps"])) / (float(last["seconds"]) - float(first["seconds"]))


def check_cluster_recovery(options):
    """On two Ray nodes: kill an actor, then the worker node, then the learner, and resume. Then try Ctrl-C."""
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.chdir(Path(__file__).parent)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
    initial_processes = set(_list_ray_processes())
    with tempfile.TemporaryDirectory() as directory, _start_two_nodes() as (address, worker):
        cluster_options = ["--ray-address", address, "--checkpoint-seconds", "2"]
        train = [COMMAND, "train", SLOW_CARTPOLE, "--preset", "CartPole-v1", "--seed", str(options.seeds[0])]
        with _start_training([*train, "--actors", "4", "--out", directory, *cluster_options], directory) as (
            learner,
            wait_for_step,
        ):
            wait_for_step(3000)
            _list_actors()[0].kill()
            wait_for_step(10_000)
            worker_actors = [member for member in _list_actors() if worker in member.parents()]
            print(
                f"step 10,000, after an actor was killed: {len(_list_actors())} actors, "
                f"{len(worker_actors)} on the worker node"
            )
            _kill_process_tree(worker)
            wait_for_step(22_000)
            print(f"step 22,000, after the worker node was killed: {len(_list_actors())} actors")
            learner.kill()
        resume = [COMMAND, "resume", directory, "--env", SLOW_CARTPOLE, *cluster_options]
        with _start_training(resume, directory) as (learner, wait_for_step):
            wait_for_step(26_000)
            print(f"step 26,000, after the learner was killed and resumed: {len(_list_actors())} actors")
            os.killpg(learner.pid, signal.SIGINT)
        time.sleep(1)
        print(f"after Ctrl-C: status {learner.returncode}, {len(_list_actors())} actors")
        run_command(resume)
        time.sleep(1)
        print(
            f"step {_read_metrics(directory)[-1]['steps']}: score {_evaluate_run(directory)}, "
            f"{len(_list_actors())} actors"
        )

    with tempfile.TemporaryDirectory() as directory:
        for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            run_directory = Path(directory, stop_signal.name)
            with _start_training([*train, "--actors", "2", "--out", run_directory], run_directory) as (
                learner,
                wait_for_step,
            ):
                wait_for_step(1000)
                learner.send_signal(stop_signal)
            time.sleep(3)
            leaked_count = len(set(_list_ray_processes()) - initial_processes)
            print(
                f"a local Ray after {stop_signal.name}: status {learner.returncode}, {leaked_count} processes are left"
            )


def _read_metrics(directory):
    file = Path(directory, "metrics.csv")
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def _evaluate_run(directory):
    return re.search(r"mean return (\S+)", run_command([COMMAND, "eval", directory, "--env", "CartPole-v1"]))[1]


def _list_ray_processes():
    alive = (member for member in psutil.process_iter(["cmdline", "status"]) if member.info["status"] != "zombie")
    return [member for member in alive if re.search(r"^ray::|/ray/", " ".join(member.info["cmdline"] or []))]


def _list_actors():
    return [member for member in _list_ray_processes() if member.info["cmdline"][0].startswith("ray::_WorkerProxy")]


def _kill_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@contextlib.contextmanager
def _start_training(command, directory):
    def wait_for_step(step):
        while int((_read_metrics(directory) or [{"steps": 0}])[-1]["steps"]) < step:
            if learner.poll() is not None:
                sys.exit(f"The learner exited with status {learner.returncode} before step {step}.")
            time.sleep(0.2)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as learner:
        try:
            yield learner, wait_for_step
        except BaseException:
            learner.kill()
            raise


@contextlib.contextmanager
def _start_two_nodes():
    """Yield the cluster's address and the raylet process of its worker node."""
    with subprocess.Popen([sys.executable, "-u", __file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            _, address, worker = next(line for line in process.stdout if line.startswith("ready")).split()
            yield address, psutil.Process(int(worker))
        finally:
            _kill_process_tree(psutil.Process(process.pid))


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    from bellmax.distributed.cluster import use_private_node

    with use_private_node():
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        print("ready", nodes.address, nodes.add_node(num_cpus=1).all_processes["raylet"][0].process.pid)
        signal.pause()
