"""The Stable-Baselines3 names that Bellmax does not implement, with their alternatives. docs/sb3.md lists them too."""

from collections.abc import Callable
from typing import Any

from bellmax.errors import BellmaxError

CUSTOM_NETWORK_HINT = (
    "Networks are Flax modules, and PyTorch's do not run: rewrite yours as a flax.linen.Module for "
    "features_extractor_class, or set net_arch, torso or features_dim."
)


class UnsupportedError(BellmaxError, ImportError):
    """An unsupported name was imported. `from ... import` would discard the message of an AttributeError."""


def _index_by_name(hints: dict[str, str]) -> dict[str, str]:
    """Expand each space-separated key of `hints` into one entry per name."""
    return {name: text for names, text in hints.items() for name in names.split()}


IMPORT_HINTS = _index_by_name(
    {
        "HerReplayBuffer": "There is no hindsight replay. Use a dense reward, or increase n_steps.",
        "ReplayBuffer DictReplayBuffer NStepReplayBuffer PrioritizedReplayBuffer": "Set n_steps or prioritized=True.",
        "StackedObservations": "Use VecFrameStack.",
        "CloudpickleWrapper": "Use SubprocVecEnv, or the cloudpickle package.",
        "AtariWrapper": "Use make_atari or make_atari_env.",
        "BaseFeaturesExtractor CombinedExtractor FlattenExtractor MlpExtractor NatureCNN": CUSTOM_NETWORK_HINT,
        "BasePolicy ActorCriticPolicy DQNPolicy TD3Policy SACPolicy": CUSTOM_NETWORK_HINT,
        "SimpleMultiObsEnv BitFlippingEnv IdentityEnv FakeImageEnv": "Import it from stable_baselines3.common.envs.",
        "ActorCriticCnnPolicy MultiInputActorCriticPolicy": CUSTOM_NETWORK_HINT,
        "InvalidActionEnvDiscrete InvalidActionEnvMultiBinary InvalidActionEnvMultiDiscrete": (
            "Import this env from sb3_contrib.common.envs."
        ),
        "RolloutBuffer DictRolloutBuffer": "Rollouts stay inside the compiled loop. Read a callback's locals.",
        "RMSpropTFLike": 'Use optax.rmsprop, with optimizer_kwargs={"initial_scale": 1, "decay": 0.99, "eps": 1e-5}.',
        "obs_as_tensor": "Pass NumPy arrays to predict and q_values.",
        "get_parameters_by_name polyak_update": "Use get_parameters and set_parameters, which take NumPy arrays.",
        "update_learning_rate": "Pass a schedule as learning_rate, or another value to load.",
        "should_collect_more_steps TrainFreq": "Set train_freq to a number of steps, or to (n, 'episode').",
        "VectorizedActionNoise": "Pass the base noise: it is sampled independently for each env.",
    }
)
ATTRIBUTE_HINTS = _index_by_name(
    {
        "actor critic q_net q_net_target": "Use predict and q_values, or `bellmax export` for ONNX.",
        "state_dict load_state_dict parameters": "Use get_parameters and set_parameters.",
        "parameters_to_vector load_from_vector": "Use get_parameters and set_parameters.",
        "collect_rollouts": "Use learn(steps, reset_num_timesteps=False), or step the env and call replay_buffer.add.",
        "replay_buffer train": "Only off-policy neural agents have it. Use learn(steps, reset_num_timesteps=False).",
        "rollout_buffer": 'Rollouts stay inside the compiled loop. Read locals["new_obs"] and the like in a callback.',
        "reset_noise": "Omit it: predict(deterministic=False) samples new gSDE noise at every call.",
        "evaluate_actions get_distribution obs_to_tensor": (
            "Pass NumPy observations to predict, predict_values and action_probabilities."
        ),
        "set_training_mode": "Omit it: predictions never use dropout or a batch's statistics.",
        "lr_schedule": 'Use metrics()["learning_rate"].',
    }
)


def make_module_getattr(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for `module` that raises UnsupportedError for the names in IMPORT_HINTS."""

    def get_attribute(name: str) -> Any:
        if name in IMPORT_HINTS:
            raise UnsupportedError(f"Bellmax has no {name}. {IMPORT_HINTS[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return get_attribute


def make_attribute_error(owner: object, name: str) -> AttributeError:
    """Return the error for the missing attribute `name` of `owner`, with its entry of ATTRIBUTE_HINTS."""
    hint = f". {ATTRIBUTE_HINTS[name]}" if name in ATTRIBUTE_HINTS else ""
    return AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}{hint}")
