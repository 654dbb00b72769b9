"""Distributed training. One test starts a local Ray, and the others run the actors in this process."""

import ipaddress
import itertools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from probes import TINY_SETTINGS, CounterEnv, DelayedChoiceEnv, EpisodicLife, get_stored_transitions
from ray import exceptions

from bellmax import A3C, DQN, PPO, PQN, EveryNTimesteps, load, resume
from bellmax.actors.epsilon_greedy import EpsilonGreedyActor
from bellmax.actors.noise_actor import ActionNoiseActor
from bellmax.distributed import cluster, rollout_worker
from bellmax.distributed.chunk import TimeStepSequence, TrajectoryChunk
from bellmax.envs.make import make_env_adapter
from bellmax.errors import EnvError, SettingError

pytestmark = pytest.mark.unoptimized

SETTINGS = TINY_SETTINGS | {
    "n_actors": 2,
    "n_steps": 1,
    "gamma": 0.9,
    "learning_rate": (1e-2, 0),
    "exploration_final_eps": 1,
}


class InlineRay:
    """A fake Ray that runs requests in `get`. Actor 1 is ready at every third poll; `is_dead` injects crashes."""

    exceptions, put, kill = exceptions, staticmethod(lambda value: value), staticmethod(lambda _: None)

    def __init__(self):
        self.proxies, self.poll_counter, self.is_dead = [], itertools.count(), lambda index: False

    def is_initialized(self):
        return True

    def remote(self, **_):
        return lambda actor_class: SimpleNamespace(remote=lambda *args: self._make_handle(actor_class(*args)))

    def _make_handle(self, proxy):
        index = len(self.proxies)
        self.proxies.append(proxy)
        collect_chunk = SimpleNamespace(remote=lambda *args: (index, lambda: proxy.collect_chunk(*args)))
        return SimpleNamespace(
            collect_chunk=collect_chunk, close_envs=SimpleNamespace(remote=lambda: (index, proxy.close_envs()))
        )

    def wait(self, requests, **_):
        return [request for request in requests if request[0] != 1 or next(self.poll_counter) % 3 == 0], None

    def get(self, request):
        if self.is_dead(request[0]):
            raise exceptions.RayActorError
        return request[1]()


@pytest.fixture
def ray(monkeypatch):
    inline = InlineRay()
    monkeypatch.setattr(cluster, "connect_ray", lambda: inline)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    return inline


@pytest.mark.slow
def test_statistics_count_a_monitors_episodes_instead_of_lives(ray):
    def make_env():
        return EpisodicLife(gym.wrappers.RecordEpisodeStatistics(CounterEnv(5)))

    metrics = DQN("MlpPolicy", make_env, **SETTINGS).learn(300).metrics()
    assert (metrics["return_mean"], metrics["length_mean"]) == (15, 5)


def test_the_replay_stores_each_actors_transitions_and_none_across_a_crash(ray):
    ray.is_dead = lambda index: index == 0 and len(ray.proxies[0].actor._env_adapter.envs[0].log) > 100
    with pytest.warns(UserWarning, match="Actor 0 died"):
        model = DQN("MlpPolicy", CounterEnv, **SETTINGS).learn(700)
    dead_log, slow_log, replacement_log = (proxy.actor._env_adapter.envs[0].log for proxy in ray.proxies)
    first, second = get_stored_transitions(model)
    assert (first, second) == ((dead_log + replacement_log)[: len(first)], slow_log[: len(second)])
    assert len(first) > len(dead_log) and len(first) > len(second) > 0
    assert len(first) + len(second) == model.num_timesteps in (700, 701)
    assert len(dead_log + replacement_log + slow_log) - model.num_timesteps <= 2 * 64
    assert abs(model.num_updates - (700 - 20) / 4) <= 1
    assert model.prioritized
    assert model.metrics()["return_mean"] == 6


def test_true_values_are_learned_and_actors_receive_the_learners_weights(ray):
    model = DQN("MlpPolicy", DelayedChoiceEnv, **SETTINGS).learn(3000)
    assert_allclose(model.q_values(DelayedChoiceEnv.points[:2]), DelayedChoiceEnv.get_true_values(0.9), atol=0.1)
    learner_params, actor_params = (
        loop.state.learner.policy.params for loop in (model.trainer.loop, ray.proxies[0].actor._loop)
    )
    assert_allclose(learner_params["output"]["kernel"], actor_params["output"]["kernel"], atol=0.02)


ON_POLICY_SETTINGS = {"net_arch": [16], "gamma": 0.9, "learning_rate": (1e-2, 0), "n_actors": 2, "seed": 0}


@pytest.mark.parametrize(("agent", "settings"), [(A3C, {"n_steps": 8}), (PPO, {"n_steps": 32, "n_envs": 2})])
@pytest.mark.slow
def test_on_policy_agents_learn_the_true_values_despite_a_crash(ray, agent, settings):
    crashes = itertools.count()
    ray.is_dead = lambda index: index == 0 and next(crashes) == 10
    with pytest.warns(UserWarning, match="Actor 0 died"):
        model = agent("MlpPolicy", DelayedChoiceEnv, **ON_POLICY_SETTINGS, **settings).learn(4000)
    assert_allclose(model.predict_values(DelayedChoiceEnv.points[:2]), [2.7, 3], atol=0.2)


def test_ppo_waits_for_each_actor_and_a3c_for_none(ray):
    def count_actor_steps():
        return [len(proxy.actor._env_adapter.envs[0].log) for proxy in ray.proxies[-2:]]

    model = A3C("MlpPolicy", CounterEnv, n_steps=8, **ON_POLICY_SETTINGS).learn(640)
    fast_count, slow_count = count_actor_steps()
    assert fast_count > 1.5 * slow_count > 0 and abs(model.num_updates - 640 / 8) <= 1
    model = PPO("MlpPolicy", CounterEnv, n_steps=32, n_envs=2, **ON_POLICY_SETTINGS).learn(640)
    assert count_actor_steps() == [320, 320] and model.num_updates == 10 * 10


def test_callbacks_run_at_their_step_intervals_when_actors_differ_in_speed(ray):
    recorded, dones = [], []
    model = DQN("MlpPolicy", CounterEnv, **SETTINGS)
    model.learn(
        1030, EveryNTimesteps(200, lambda local_variables, _: recorded.append(local_variables["self"].num_timesteps))
    )
    assert_allclose(recorded, [200, 400, 600, 800, 1000], atol=8)
    model.learn(200, lambda local_variables, _: dones.extend(local_variables["dones"]))
    assert sum(dones) == model.metrics()["episodes"] > 50
    with pytest.raises(EnvError, match="in the actors"):
        model.get_env()


class MultiArgumentError(Exception):
    def __init__(self, code, component):
        super().__init__(f"{code} in {component}")


@pytest.mark.slow
def test_an_envs_exception_stops_the_run_which_resumes_without_actors(ray, tmp_path):
    class FailingEnv(CounterEnv):
        def step(self, action):
            if len(self.log) == 200:
                raise MultiArgumentError(7, "the valve")
            return super().step(action)

    with pytest.raises(Exception, match="7 in the valve"):
        DQN("MlpPolicy", FailingEnv, **SETTINGS).learn(1000, checkpoint_dir=tmp_path)
    assert load(tmp_path).num_timesteps > 100
    assert resume(tmp_path, CounterEnv, n_actors=None).num_timesteps in (1000, 1001)


def test_an_unreachable_cluster_is_named_in_the_error(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(SettingError, match=r"Cannot join the Ray cluster at '127.*refused"):
            cluster.connect_ray()


def test_an_actor_that_always_dies_stops_the_run(ray):
    ray.is_dead = lambda index: index != 1
    with pytest.warns(UserWarning, match="died"), pytest.raises(EnvError, match="5 times in a row"):
        DQN("MlpPolicy", CounterEnv, **SETTINGS).learn(10_000)


def test_an_actor_that_dies_at_its_first_step_stops_the_run(ray, monkeypatch):
    # As after a slow start, the first chunk contains only the reset.
    monkeypatch.setattr(rollout_worker, "_MAX_CHUNK_SECONDS", -1)
    ray.is_dead = lambda index: index < 12 and "actor" in vars(ray.proxies[index]) and index != 1
    with pytest.warns(UserWarning, match="died"), pytest.raises(EnvError, match="Actor 0 died 5 times in a row"):
        DQN("MlpPolicy", CounterEnv, **SETTINGS).learn(100)


class CloseCounter(CounterEnv):
    close_count = 0

    def close(self):
        CloseCounter.close_count += 1


def test_closing_the_learners_envs_closes_those_of_the_actors(ray):
    DQN("MlpPolicy", CloseCounter, **SETTINGS).learn(300).trainer.env_adapter.close()
    assert CloseCounter.close_count == 1 + 2


def test_a_chunk_stores_each_frame_once_and_decodes_to_the_same_stacks():
    lengths = iter([3, 5])
    env_adapter = make_env_adapter(lambda: gym.wrappers.FrameStackObservation(CounterEnv(next(lengths)), 4), 2)
    env_adapter.reset([0, 1])
    recorded = []
    for _ in range(13):
        recorded.append((env_adapter.obs.copy(), env_adapter.step_data.copy(), np.zeros(2), np.zeros((2, 0))))
        env_adapter.step([0, 1])
    timesteps = TimeStepSequence(*map(np.array, zip(*recorded, strict=True)))
    chunk, is_present = TrajectoryChunk.from_timesteps(timesteps, 4), timesteps.step_type >= 0
    assert chunk.frames.shape == (12, 2, 2)
    assert np.array_equal(chunk.to_timesteps(4).obs[is_present], timesteps.obs[is_present])


def test_actors_explore_at_the_rates_of_ape_x():
    rates = [
        EpsilonGreedyActor(None, 1, 0.05, 0.1).scale_exploration(rank).final_epsilon for rank in np.linspace(0, 1, 8)
    ]
    assert_allclose(rates, 0.4 ** np.arange(1, 9), rtol=0.01)
    assert EpsilonGreedyActor(None, 0, 0, 0.1).scale_exploration(0).final_epsilon == 0
    assert [ActionNoiseActor(None, (0,), (0.2,), (0,), 1, 1).scale_exploration(rank).sigma for rank in (0, 1)] == [
        (0.4,),
        (0.1,),
    ]


@pytest.mark.parametrize(
    ("agent_class", "env", "settings", "message"),
    [
        (PQN, CounterEnv, {}, "needs a replay"),
        (DQN, CounterEnv(), {}, "not an instance"),
        (DQN, CounterEnv, {"n_workers": 2}, "combine"),
    ],
)
def test_unsupported_actor_configurations_are_rejected(agent_class, env, settings, message):
    with pytest.raises(SettingError, match=message):
        agent_class("MlpPolicy", env, n_actors=2, **settings)


@pytest.mark.slow
def test_a_local_ray_is_private_replaces_a_killed_actor_and_exits_on_sigint(tmp_path):
    (tmp_path / "probes.py").symlink_to(Path(__file__).parents[1] / "probes.py")
    (tmp_path / "jax_plugins.py").write_text("open(__file__ + '.imported', 'w')")
    options = "--actors 1 --steps 100000000 --checkpoint-seconds 0.1 --algo dqn --set net_arch=[]"
    command = [
        Path(sys.executable).with_name("bellmax"),
        "train",
        "probes:CounterEnv",
        *options.split(),
        "--out",
        tmp_path,
    ]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as learner:

        def wait_for_new_row():
            file = tmp_path / "metrics.csv"
            initial_size = file.exists() and file.stat().st_size
            while (file.exists() and file.stat().st_size) <= initial_size:
                with pytest.raises(psutil.TimeoutExpired):
                    learner.wait(0.05)

        try:
            wait_for_new_row()
            descendants = learner.children(recursive=True)
            sockets = [item for process in (learner, *descendants) for item in process.net_connections()]
            addresses = {ipaddress.ip_address(item.laddr.ip.removeprefix("::ffff:")) for item in sockets}
            assert addresses and all(address.is_loopback for address in addresses)
            assert not any("dashboard.py" in " ".join(process.cmdline()) for process in descendants)

            next(process for process in descendants if process.name().startswith("ray::_WorkerProxy")).kill()
            assert any("being replaced" in line for line in learner.stderr)
            wait_for_new_row()
            descendants += learner.children(recursive=True)
        finally:
            os.killpg(learner.pid, signal.SIGINT)
        assert learner.wait(30) == 130
    assert [item for item in descendants if item.is_running() and item.status() != psutil.STATUS_ZOMBIE] == []
    assert load(tmp_path).num_updates > 0 and not list(tmp_path.glob("*.imported"))
