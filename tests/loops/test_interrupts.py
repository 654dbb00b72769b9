"""SIGINT during donating calls, saves, callbacks and imports."""

import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
from probes import TINY_SETTINGS, CounterEnv

from bellmax import DQN, BaseCallback, QLearning, load
from bellmax.loops import interrupts
from bellmax.training.run import RunRecorder


def send_two_sigints():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(interrupts, "_USER_CODE_TIMEOUT", 0.001, raising=False)


def test_repeated_sigints_after_the_donating_call_leave_a_usable_model(short_timeout):
    model = DQN("MlpPolicy", CounterEnv(), **TINY_SETTINGS).learn(30)
    loop = model.trainer.loop
    program = loop._program

    def call_and_interrupt(*args):
        result = program(*args)
        send_two_sigints()
        time.sleep(0.01)
        send_two_sigints()
        return result

    def step():  # a caller's name must not make the loop count as an env
        model.learn(30, reset_num_timesteps=False)

    loop._program = call_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        step()
    loop._program = program
    step_count = model.num_timesteps
    assert model.learn(30, reset_num_timesteps=False).num_timesteps == step_count + 30


def test_repeated_sigints_do_not_abort_the_final_save(tmp_path, monkeypatch):
    save = RunRecorder._save_and_wait

    def send_sigints_and_save(run):
        if run._model.num_timesteps:
            send_two_sigints()
        save(run)

    monkeypatch.setattr(RunRecorder, "_save_and_wait", send_sigints_and_save)
    with pytest.raises(KeyboardInterrupt):
        QLearning("FrozenLake-v1").learn(100, checkpoint_dir=tmp_path)
    assert load(tmp_path).num_timesteps == 100


@pytest.mark.parametrize("hook", ["_on_training_start", "_on_step", "_on_training_end"])
def test_ctrl_c_interrupts_a_hung_hook_without_pthread_kill(hook, short_timeout, monkeypatch):
    class HungCallback(BaseCallback):
        def wait_if_selected(self, name):
            if name == hook:
                signal.raise_signal(signal.SIGINT)
                for _ in range(1000):
                    time.sleep(0.01)
                self.was_interrupted = False

        was_interrupted = True

        def _on_training_start(self):
            self.wait_if_selected("_on_training_start")

        def _on_step(self):
            self.wait_if_selected("_on_step")

        def _on_training_end(self):
            self.wait_if_selected("_on_training_end")

    monkeypatch.delattr(signal, "pthread_kill")
    with pytest.raises(KeyboardInterrupt):
        QLearning("FrozenLake-v1").learn(10, callback := HungCallback())
    assert callback.was_interrupted


CAUGHT_IN_IMPORT = """
try:
    signal.raise_signal(signal.SIGINT)
except BaseException:
    pass
"""
IGNORED_IN_FINALIZER = """
class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
garbage = [Garbage()]
"""
MAKE_ENV = """
def make_env():
    globals().pop("garbage", None)
    time.sleep(10)
"""


@pytest.mark.parametrize("source", [CAUGHT_IN_IMPORT, IGNORED_IN_FINALIZER], ids=["import", "finalizer"])
def test_the_command_does_not_lose_a_ctrl_c_that_is_discarded(bellmax, source):
    Path("discarding.py").write_text("import signal, time" + source + MAKE_ENV)
    try:
        bellmax("train", "discarding.py:make_env", status=130)
    finally:
        sys.modules.pop("discarding", None)


def test_the_workers_of_an_async_vector_env_survive_ctrl_c():
    env = gym.vector.AsyncVectorEnv([lambda: gym.make("FrozenLake-v1")] * 2, context="fork")

    def send_sigint_to_all_processes(*_):
        for pid in (*(process.pid for process in env.processes), os.getpid()):
            os.kill(pid, signal.SIGINT)

    try:
        model = QLearning(env)
        with pytest.raises(KeyboardInterrupt):
            model.learn(100, send_sigint_to_all_processes)
        assert model.learn(50).num_timesteps >= 50
    finally:
        env.close(terminate=True)
