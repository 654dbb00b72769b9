"""Envs in worker processes."""

import multiprocessing
import os
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from probes import TINY_SETTINGS, ArrayReusingEnv, CounterEnv, get_stored_transitions, get_weights

from bellmax import DQN
from bellmax.envs.remote_env import make_remote_envs
from bellmax.errors import EnvError, SettingError

pytestmark = pytest.mark.unoptimized

ONE_STEP_SETTINGS = TINY_SETTINGS | {"n_steps": 1}


def test_training_with_workers_equals_training_in_process():
    local, remote = (
        DQN("MlpPolicy", ArrayReusingEnv, n_envs=3, n_workers=n, **ONE_STEP_SETTINGS).learn(300) for n in (None, 2)
    )
    assert get_stored_transitions(remote) == get_stored_transitions(local)
    assert_array_equal(get_weights(remote), get_weights(local))
    worker_pids = {env.call(lambda _: os.getpid()) for env in remote.trainer.env_adapter.envs}
    assert len(worker_pids) == 2 and os.getpid() not in worker_pids
    with pytest.raises(SettingError, match="not an instance"):
        DQN("MlpPolicy", CounterEnv(), n_workers=2)


def test_a_workers_exception_keeps_its_type_and_training_can_continue():
    class SimulatorError(Exception):
        def __init__(self, component, code):
            super().__init__(f"{component} failed")
            self.code = code

    class FailingEnv(CounterEnv):
        def step(self, action):
            result = super().step(action)
            if len(self.log) == 10:
                raise SimulatorError("valve", 7)
            if len(self.log) == 30:
                os._exit(3)
            return result

    model = DQN("MlpPolicy", FailingEnv, n_envs=3, n_workers=1, **ONE_STEP_SETTINGS)
    with pytest.raises(SimulatorError, match="valve failed") as caught:
        model.learn(100)
    assert caught.value.code == 7 and "in step" in caught.value.__notes__[0]
    assert model.learn(30, reset_num_timesteps=False).num_timesteps == 27 + 30
    with pytest.raises(EnvError, match="ended, with status 3"):
        model.learn(100)


def test_large_requests_and_replies_do_not_deadlock_a_worker_with_several_envs():
    class LargeEnv(gym.Env):
        observation_space = action_space = gym.spaces.Box(0, 255, (300, 300, 3), np.uint8)

        def step(self, action):
            return action, 0.0, False, False, {}

    envs = make_remote_envs(LargeEnv, 3, 1)
    for index, env in enumerate(envs):
        env.step_async(np.full((300, 300, 3), index, np.uint8))
    assert [env.step(None)[0].max() for env in reversed(envs)] == [2, 1, 0]
    envs[0].close()


def test_a_request_that_the_worker_cannot_unpickle_raises_and_the_next_one_succeeds():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    (env,) = make_remote_envs(lambda: gym.make("FrozenLake-v1"), 1, 1)
    with pytest.raises(ValueError, match="not a number"):
        env.call(setattr, "value", Unloadable())
    assert env.call(lambda env: env.action_space.n) == 4
    env.close()


SCRIPT = """
import time, gymnasium as gym, sys
from bellmax.envs.make import make_env_adapter

class CustomEnv(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def __init__(self, size):
        assert size == 3

gym.register("CustomEnv-v0", "__main__:CustomEnv")
adapter = make_env_adapter("CustomEnv-v0", kwargs={"size": 3}, n_workers=2)
has_jax = [env.call(lambda _: "jax" in sys.modules) for env in adapter.envs]
adapter.envs[0]._remote.send_call(lambda _: time.sleep(60))  # this worker hangs, and the other is idle
print(has_jax, flush=True)
time.sleep(60)
"""


def test_workers_need_no_main_guard_or_jax_and_end_with_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "[False, False]\n"
        workers = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(workers) == 2

    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.time() + 30
    while any(map(is_alive, workers)) and time.time() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, workers))


def test_an_exception_that_cannot_be_pickled_keeps_its_type_and_message():
    def raise_with_lock(_):
        error = KeyError("the cause")
        error.lock = multiprocessing.Lock()
        raise error

    (env,) = make_remote_envs(CounterEnv, 1, 1)
    with pytest.raises(KeyError, match="the cause"):
        env.call(raise_with_lock)
    env.close()
