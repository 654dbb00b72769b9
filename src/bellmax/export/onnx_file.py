"""`export_onnx`: defines the ONNX model's inputs, outputs and metadata."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bellmax import __version__
from bellmax.agents.agent import Agent
from bellmax.envs.actions import DiscreteCodec
from bellmax.envs.atari_ids import is_atari
from bellmax.envs.masks import has_obs_mask
from bellmax.envs.spaces import list_leaves
from bellmax.envs.training_wrappers import TrainingWrappers
from bellmax.errors import ExportError, SettingError
from bellmax.export.policies import make_policy_function
from bellmax.file_io import PathLike, expand_path, write_atomically
from bellmax.networks.composite import get_by_path
from bellmax.validation import make_optional, validate_bool

_MASK_INPUT, _OUTPUT_NAMES = "action_masks", ("action", "q_values")
_ATARI_PREPROCESSING = (
    "Do these outside the model. Repeat each action for {skip} frames, and take the maximum of the last 2, in grey. "
    "Resize it by area to {2} by {1}. Stack the last {0} of those as bytes, oldest first, with a game's first one "
    "repeated. An action is an index into ALE's {actions} action set.{fire}"
)


def export_onnx(
    model: Any,
    path: PathLike,
    *,
    masks: bool | None = None,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Write an agent's greedy policy as an ONNX model, after verifying it against `predict`.

    The model has one input [batch, ...] for each leaf of the observation space, and optionally `action_masks`
    [batch, mask_size]. Its outputs are `action` and, if the agent has them, `q_values`. Requires the `onnx` extra.
    The observation normalization of a training env's `VecNormalize` is part of the model.

    Args:
        model: A neural or tabular agent that is not recurrent.
        path: The file to write. An existing file is replaced only if its suffix is .onnx.
        masks: Whether to add the `action_masks` input. By default, True if the agent was trained with masks that are
            not part of the observation.
        env: The env id to store in the metadata. Defaults to the agent's env, which a loaded agent may not have.
        env_kwargs: The arguments of `env`. They determine the Atari preprocessing metadata, and are not stored.

    Raises:
        ExportError: The agent or an operation in its network is unsupported, or the verification failed.
        SettingError: `path` exists and is not an .onnx file, or `masks` is True for continuous actions.
    """
    # Deferred, so that importing this module does not require the onnx extra.
    from bellmax.export.graph import BATCH, Graph, Tensor
    from bellmax.export.parity import check_parity
    from bellmax.export.translation import translate_function

    if not isinstance(model, Agent):
        raise ExportError(f"Only a neural or tabular agent can be exported, but model is a {type(model).__name__}.")
    if getattr(model, "is_recurrent", False):
        raise ExportError(f"A recurrent agent cannot be exported, but this {type(model).__name__} is recurrent.")
    file = expand_path(path)
    if file.is_dir() or (file.exists() and file.suffix.lower() != ".onnx"):
        raise SettingError(f"{file} exists, and is not an .onnx file. Choose another name.")
    paths = _get_input_paths(model.observation_space)
    spaces = {name: get_by_path(model.observation_space, path) for name, path in paths.items()}
    inputs = [Tensor(name, (BATCH, *space.shape), space.dtype) for name, space in spaces.items()]
    needs_masks = model.trained_with_masks and not has_obs_mask(model.observation_space, model.action_space)
    if takes_masks := bool(needs_masks if make_optional(validate_bool)("masks", masks) is None else masks):
        if not isinstance(model.action_codec, DiscreteCodec):
            raise SettingError(f"masks=True requires discrete actions, but the action space is {model.action_space}.")
        inputs.append(Tensor(_MASK_INPUT, (BATCH, model.action_codec.action_layout.mask_size), np.dtype(bool)))

    wrappers = model.training_wrappers
    if not wrappers.is_reproducible:
        names, wrappers = " and ".join(wrappers.names), TrainingWrappers()
        warnings.warn(f"The ONNX model excludes the training env's {names}. Apply them outside it.", stacklevel=2)
    graph, policy = Graph(inputs), make_policy_function(model, wrappers)
    with jax.enable_x64(True):
        outputs = dict(zip(_OUTPUT_NAMES, translate_function(graph, policy, inputs), strict=False))
    content = graph.serialize_model(outputs, _make_metadata(model, paths, env, env_kwargs or {}))
    check_parity(model, content, paths, takes_masks, wrappers, tolerance=0.1 if graph.has_upcast else 1e-3)
    write_atomically(file, content)


def _get_input_paths(space: Any) -> dict[str, tuple[Any, ...]]:
    """Map a unique ONNX input name to the path of each leaf of `space`."""
    paths: dict[str, tuple[Any, ...]] = {}
    for path, _ in list_leaves(space):
        is_named = path and isinstance(path[0], str) and path[0]
        name = ".".join(map(str, path if is_named else ("obs", *path)))
        while name in (_MASK_INPUT, *_OUTPUT_NAMES, *paths):
            name = f"obs.{name}"
        paths[name] = path
    return paths


def _make_metadata(model: Any, paths: Mapping[str, Any], env: str | None, kwargs: Mapping[str, Any]) -> dict[str, str]:
    env_adapter = model.trainer.env_adapter
    if env is None and env_adapter:
        env, kwargs = model.env_name, model.env_source[1]
    metadata = {
        "bellmax_version": __version__,
        "algorithm": model.algorithm_name,
        "num_timesteps": str(model.num_timesteps),
        "observation_space": str(model.observation_space),
        "action_space": str(model.action_space),
        "observation_paths": json.dumps(paths),
    }
    if env:
        metadata["env"] = str(env)  # env_kwargs may contain credentials, so they are omitted
    game = env_adapter and env_adapter.game
    if (game or (env and is_atari(env))) and len(shape := model.observation_space.shape or ()) == 3:
        options = game._asdict() if game else kwargs
        metadata["preprocessing"] = _ATARI_PREPROCESSING.format(
            *shape,
            skip=options.get("frame_skip", 4),
            actions="full" if options.get("full_action_space") else "minimal",
            fire=" If the game has FIRE, press it at the start of each life." if options.get("fire", True) else "",
        )
    return metadata
