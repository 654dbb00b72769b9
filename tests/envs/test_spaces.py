"""Observations and actions of every supported space type."""

from typing import ClassVar

import flax.linen as nn
import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, ProbeEnv, get_weights

from bellmax import C51, DQN, PQN, TD3, QLearning, evaluate_policy, load
from bellmax.checkpoints.model_file import get_named_leaves
from bellmax.envs import observations, space_serialization
from bellmax.envs.spaces import make_encoding
from bellmax.errors import EnvError

SETTINGS = TINY_SETTINGS | {"net_arch": [32], "batch_size": 32, "learning_rate": (1e-2, 0), "gamma": 0, "n_steps": 1}
VECTOR_SPACES = {
    "level": Box(0, 1, (1,), np.float64),
    "parts": Tuple([Discrete(2, start=7), Dict(bits=MultiBinary(2), dials=MultiDiscrete([2, 3], start=[-1, 4]))]),
}
IMAGE_SPACES = {"camera": Box(0, 255, (5, 5, 1), np.uint8)}


class NestedObservationEnv(gym.Env):
    """Each leaf of the observation encodes one bit. The reward is a sum of the bits with distinct weights."""

    action_space = Discrete(2)

    def __init__(self, camera=False):
        self.observation_space, self.camera = Dict(VECTOR_SPACES | (IMAGE_SPACES if camera else {})), camera

    def encode_bits(self, bits):
        obs = {
            "level": 1e22 * bits[0],
            "parts": [np.int64(7 + bits[1]), {"bits": [bits[2], 1], "dials": np.array([0, 4 + 2 * bits[3]])}],
            "camera": np.full((5, 5, 1), 200, np.uint8) * np.eye(5, dtype=np.uint8)[..., None] * np.uint8(bits[4]),
        }
        return obs, float(np.dot(bits, [1, 2, 3, 4, 5 * self.camera]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.reward = self.encode_bits(self.np_random.integers(2, size=5).tolist())
        return self.obs, {}

    def step(self, action):
        return self.obs, self.reward, True, False, {}


def assert_uses_every_leaf(model, env, atol=0.25):
    for bits in np.eye(5, dtype=int).tolist():
        obs, reward = env.encode_bits(bits)
        assert_allclose(model.q_values(obs), reward, atol=atol, err_msg=str(bits))


@pytest.mark.parametrize("camera", [False, True])
@pytest.mark.slow
def test_every_leaf_of_a_nested_observation_is_learned_and_saved(camera, tmp_path):
    env = NestedObservationEnv(camera)
    model = DQN("MultiInputPolicy", env, **SETTINGS).learn(5000)
    assert (model.torso == "grid") == camera
    assert_uses_every_leaf(model, env)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", env)
    assert loaded.observation_space == env.observation_space
    assert_array_equal(loaded.q_values(env.obs), model.q_values(env.obs))
    assert evaluate_policy(loaded, env, 50, seed=0)[0] == pytest.approx(5 + 2.5 * camera, abs=1.5)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_actor_critic_learns_from_nested_observations_with_images():
    env = NestedObservationEnv(camera=True)
    env.action_space = Box(-1, 1, (1,))
    assert_uses_every_leaf(TD3("MultiInputPolicy", env, **SETTINGS).learn(2000), env, atol=0.5)


def test_custom_torso_receives_the_observation_structure():
    class RecordingTorso(nn.Module):
        input_shapes: ClassVar[set] = set()

        def __call__(self, obs):
            parts = obs["level"], obs["parts"][0], obs["parts"][1]["bits"], obs["parts"][1]["dials"], obs["camera"]
            self.input_shapes.add(tuple(part.shape[1:] for part in parts))
            return jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

    env = NestedObservationEnv(camera=True)
    assert DQN(RecordingTorso(), env, **SETTINGS).q_values(env.reset()[0]).shape == (2,)
    assert RecordingTorso.input_shapes == {((1,), (2,), (2,), (5,), (5, 5, 1))}


@pytest.mark.parametrize(
    "space", [Dict(VECTOR_SPACES), Dict(VECTOR_SPACES | IMAGE_SPACES), Tuple([IMAGE_SPACES["camera"], Discrete(3)])]
)
def test_observation_packing_round_trips_singly_and_in_batches(space):
    space.seed(0)
    samples, encoding = [space.sample() for _ in range(3)], make_encoding(space)
    batch = observations.pack_observation(encoding, concatenate(space, samples, create_empty_array(space, 3)))
    for sample, row in zip(samples, batch, strict=True):
        assert_array_equal(observations.pack_observation(encoding, sample), row)
        unpacked = observations.unpack_observation(space, encoding, row)
        assert_allclose(gym.spaces.flatten(space, unpacked), gym.spaces.flatten(space, sample), rtol=1e-6)


def test_space_serialization_round_trips():
    space = Dict(
        VECTOR_SPACES | IMAGE_SPACES | {"grid": MultiDiscrete([[2, 3], [4, 5]], np.int32), "map": MultiBinary([2, 2])}
    )
    description, arrays = space_serialization.serialize_space(space)
    assert space_serialization.deserialize_space(description, get_named_leaves({"space": arrays}), "space") == space


class ArrayLeafEnv(NestedObservationEnv):
    """Returns `level` as an array, as Gymnasium's vector envs require."""

    def encode_bits(self, bits):
        obs, reward = super().encode_bits(bits)
        return obs | {"level": np.array([obs["level"]])}, reward


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.unoptimized
@pytest.mark.slow
def test_nested_observations_are_read_from_vector_envs(mode):
    new_observations = []
    vector_env = VectorWrapper(SyncVectorEnv([ArrayLeafEnv] * 2, autoreset_mode=mode))
    model = DQN("MultiInputPolicy", vector_env, **SETTINGS).learn(4000)
    assert_uses_every_leaf(model, ArrayLeafEnv())
    model.learn(2, lambda locals_, _: new_observations.append(locals_["new_obs"]), reset_num_timesteps=False)
    assert set(new_observations[0]["parts"][0].tolist()) <= {7, 8}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda obs: obs | {"level": np.inf}, r"NaN or infinite observation\['level'\]"),
        (lambda obs: obs | {"level": [1, 2]}, r"observation\['level'\] of shape \(2,\)"),
        (lambda obs: {"level": 0}, r"observation\['parts'\]\[1\]\['bits'\] \(it is missing\)"),
        (lambda obs: obs | {"parts": [9, obs["parts"][1]]}, r"9 as observation\['parts'\]\[0\], .* from 7 to 8"),
    ],
)
def test_invalid_leaf_error_names_its_path(corrupt, message):
    class InvalidLeafEnv(NestedObservationEnv):
        steps = 0

        def step(self, action):
            self.steps += 1
            return corrupt(self.obs) if self.steps == 30 else self.obs, 0.0, True, False, {}

    env = InvalidLeafEnv()
    model = DQN("MultiInputPolicy", env, **SETTINGS)
    with pytest.raises(EnvError, match=f"Env 0 returned .*{message}.* at step (29|30)"):
        model.learn(100)
    assert model.num_timesteps == 29 and np.isfinite(get_weights(model)).all()
    with pytest.raises(EnvError, match=message):
        model.predict(corrupt(env.obs))


class MultiActionEnv(ProbeEnv):
    """Two steps. The reward is the fraction of action dimensions that equal `optimal_actions[state]`."""

    def __init__(self, space):
        self.action_space = space
        space.seed(0)
        self.optimal_actions = [space.sample(), space.sample()]

    def compute_transition(self, action):
        assert action in self.action_space
        return self.state + 1, float(np.mean(action == self.optimal_actions[self.state])), self.state == 1, False


@pytest.mark.parametrize(
    ("agent", "space", "shape", "overrides"),
    [
        (DQN, MultiDiscrete([[2, 3]], np.int32, start=[[-1, 5]]), (6,), {}),
        (DQN, MultiDiscrete([7, 3, 9, 4], start=[1, -2, 0, 0]), (4, 9), {}),
        (C51, MultiBinary(10), (10, 2), {"munchausen": True}),
        (PQN, MultiBinary(10), (10, 2), {"q_lambda": 0, "n_envs": 2}),
    ],
)
@pytest.mark.slow
def test_multidimensional_actions_are_flattened_or_branched(agent, space, shape, overrides, tmp_path):
    env = MultiActionEnv(space)
    settings = SETTINGS | {"gamma": 0.5, "exploration_fraction": 0.8, "exploration_final_eps": 0.3} | overrides
    agent("MlpPolicy", lambda: MultiActionEnv(space), **settings).learn(10_000).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert_array_equal(model.predict(ProbeEnv.points[:2])[0], env.optimal_actions)
    assert model.predict(ProbeEnv.points[0], deterministic=False)[0] in space
    values = model.q_values(ProbeEnv.points[0])
    assert values.shape == shape and values.max(axis=-1).mean() == pytest.approx(1.5, abs=0.15)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int64])
def test_predicted_actions_have_the_dtype_of_the_space(dtype, tmp_path):
    env = gym.wrappers.TransformAction(gym.make("FrozenLake-v1"), int, Discrete(3, start=1, dtype=dtype))
    model = QLearning(env)
    model.save(tmp_path / "model")
    for agent in (model, load(tmp_path / "model")):
        assert agent.action_space.dtype == agent.predict(0)[0].dtype == agent.predict([0, 1])[0].dtype == dtype
