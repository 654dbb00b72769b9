"""Compares exported models with `predict`. Run as a script, executes an exported model without importing JAX."""

import json
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gymnasium as gym
import numpy as np
from own_env import DictThermostat, MaskedThermostat
from processes import run_command

SAMPLE_COUNT = 1000


class MaskedDictThermostat(MaskedThermostat, DictThermostat):
    def action_masks(self):
        """Mask each action during one hour in three."""
        return np.array([[True, True], [True, False], [False, True]])[int(self.hour) % 3]


def make_asymmetric_pendulum():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32([3]), np.float32([10]))


def make_masked_dict_thermostat():
    return gym.wrappers.TimeLimit(MaskedDictThermostat(), 240)


def measure_microseconds(call):
    return min(timeit.repeat(call, number=100, repeat=5)) * 1e4


def collect_inputs(model, env):
    """Return SAMPLE_COUNT inputs from the model's exploratory policy, keyed by the exported model's input names."""
    rows, (obs, _) = [], env.reset(seed=1)
    for _ in range(SAMPLE_COUNT):
        masks = {"action_masks": env.unwrapped.action_masks()} if model.trained_with_masks else {}
        rows.append((obs if isinstance(obs, dict) else {"obs": obs}) | masks)
        obs, _, terminated, truncated, _ = env.step(model.predict(obs, deterministic=False, **masks)[0])
        if terminated or truncated:
            obs, _ = env.reset()
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def to_predict_arguments(inputs):
    parts = {name: part for name, part in inputs.items() if name != "action_masks"}
    return {"observation": parts.get("obs", parts), "action_masks": inputs.get("action_masks")}


def measure_exports(options):
    """Whether trained models select equal actions in onnxruntime on 1,000 observations, and the latency for one."""
    from bellmax import DQN, TD3, Rainbow, export_onnx, make_atari

    cases = {
        "rainbow": (Rainbow, lambda: gym.make("CartPole-v1"), 10_000, {}),
        "atari": (DQN, lambda: make_atari("PongNoFrameskip-v4"), 3000, {"buffer_size": 3000, "learning_starts": 1000}),
        "masked-dict": (DQN, make_masked_dict_thermostat, 10_000, {}),
        "td3": (TD3, make_asymmetric_pendulum, 3000, {}),
    }
    for name in options.only or cases:
        agent_class, make_env, steps, settings = cases[name]
        model = agent_class("auto", make_env(), seed=0, **settings).learn(steps)
        inputs = collect_inputs(model, make_env())
        with tempfile.TemporaryDirectory() as directory:
            start = time.perf_counter()
            export_onnx(model, Path(directory, "model.onnx"))
            seconds = time.perf_counter() - start
            np.savez(Path(directory, "inputs.npz"), **inputs)
            actions, latency = json.loads(run_command([sys.executable, __file__, directory]))
        expected = model.predict(**to_predict_arguments(inputs))[0]
        errors = np.abs(expected - actions).reshape(SAMPLE_COUNT, -1).max(axis=1)
        single_input = to_predict_arguments({key: part[0] for key, part in inputs.items()})
        predict_latency = measure_microseconds(
            lambda model=model, single_input=single_input: model.predict(**single_input)
        )
        print(
            f"{name}: {(errors < 1e-4).sum():,} of {SAMPLE_COUNT:,} alike, {len(np.unique(expected))} distinct, "
            f"largest gap {errors.max():.1g}; export {seconds:.1f} s; "
            f"onnxruntime {latency:,.0f} us, predict {predict_latency:,.0f} us"
        )


def run_exported_model(directory):
    import onnxruntime

    session, inputs = onnxruntime.InferenceSession(directory / "model.onnx"), dict(np.load(directory / "inputs.npz"))
    single_input = {name: part[:1] for name, part in inputs.items()}
    results = session.run(None, inputs)[0].tolist(), measure_microseconds(lambda: session.run(None, single_input))
    assert "jax" not in sys.modules
    print(json.dumps(results))


if __name__ == "__main__":
    run_exported_model(Path(sys.argv[1]))
