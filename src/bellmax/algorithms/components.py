"""Builds the components that the neural algorithms share, from `NetworkSettings`."""

import dataclasses
import math
from typing import Any

from gymnasium.spaces import Box

from bellmax.action_layout import ActionLayout
from bellmax.agents.builder import EnvSpec
from bellmax.algorithms.images import build_encoding, get_image_defaults
from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.envs.actions import make_discrete_codec
from bellmax.envs.masks import MASK_KEY, has_obs_mask
from bellmax.envs.spaces import make_encoding
from bellmax.errors import SettingError
from bellmax.learners.mask_model import MaskClassifier
from bellmax.learners.optimizer import Adam, OptaxOptimizer, Optimizer, RmsProp
from bellmax.networks.composite import CompositeEncoding
from bellmax.networks.encoding import ImageEncoding
from bellmax.networks.q_network import QNetwork
from bellmax.networks.torsos import CombinedTorso, ImageTorso, Torso
from bellmax.schedules import to_knots
from bellmax.settings.policies import LinearPolicy, MultiInputPolicy, uses_image_torso
from bellmax.training.resources import count_usable_cores


def resolve_network_settings(settings: Any, spec: EnvSpec, thread_count: int | None = None) -> Any:
    """Return `settings` with the defaults that follow from the envs. `thread_count` defaults to the core count."""
    if spec.policy == LinearPolicy:
        if settings.net_arch:
            raise SettingError(f"net_arch={settings.net_arch} needs MlpPolicy: LinearPolicy has no hidden layers.")
        settings = settings.fill_defaults(net_arch=())
    encoding = make_encoding(spec.observation_space)
    has_image_torso = uses_image_torso(spec.policy, encoding)
    if spec.policy == MultiInputPolicy and not has_image_torso:  # Stable-Baselines3 accepts cnn_output_dim here too
        settings = dataclasses.replace(settings, features_dim=None)
    defaults = get_image_defaults(settings, encoding, has_image_torso)
    defaults |= {"clip_rewards": spec.is_atari, "terminal_on_life_loss": spec.is_atari}
    settings = dataclasses.replace(settings, n_envs=spec.n_envs)
    return settings.fill_defaults(**defaults, n_threads=thread_count or count_usable_cores())


def build_optimizer(settings: Any, learning_rate: float | tuple[float, ...]) -> Optimizer:
    knots = to_knots(learning_rate)
    if settings.optimizer_class:
        return OptaxOptimizer(knots, settings.max_grad_norm, settings.optimizer_class, settings.optimizer_kwargs or ())
    if settings.optimizer == "rmsprop":
        return RmsProp(knots, settings.max_grad_norm, settings.rmsprop_epsilon)
    return Adam(knots, settings.max_grad_norm, settings.adam_epsilon)


def build_torso(settings: Any, spec: EnvSpec) -> tuple[Torso | None, tuple[int, ...]]:
    """Return the torso, and the widths of the dense layers that belong to it."""
    if not isinstance(spec.policy, str):
        return spec.policy, ()
    layer_norm, encoding = settings.layer_norm and settings.norm_every_layer, make_encoding(spec.observation_space)
    torso = settings.torso and ImageTorso(settings.torso, settings.activation_fn, layer_norm, settings.torso_dtype)
    if isinstance(encoding, CompositeEncoding) and encoding.images:
        return CombinedTorso(torso, settings.features_dim), ()
    return torso, (settings.features_dim,) if torso else ()


def get_action_layout(spec: EnvSpec) -> ActionLayout | None:
    return None if isinstance(spec.action_space, Box) else make_discrete_codec(spec.action_space).action_layout


def build_buffer(settings: Any, spec: EnvSpec, n_steps: int) -> ReplayBuffer:
    """Return a buffer of `n_steps`-step transitions, with a capacity of 0."""
    layout, encoding = get_action_layout(spec), build_encoding(settings, spec)
    is_height_stacked = isinstance(encoding, ImageEncoding) and not encoding.height_axis
    actions = (layout.shape[:-1], "int32") if layout else ((math.prod(spec.action_space.shape or ()),), "float32")
    steps = n_steps, settings.gamma, 1 if is_height_stacked else spec.stack_size
    return ReplayBuffer(0, spec.n_envs, encoding.stored_shape, encoding.dtype, *steps, *actions)


def build_q_network(settings: Any, spec: EnvSpec) -> QNetwork:
    """Return the torso and the hidden layers, with one output for each action."""
    torso, torso_sizes = build_torso(settings, spec)
    layer_options = settings.activation_fn, settings.layer_norm, settings.norm_every_layer
    return QNetwork(spec.action_count, 1, (*torso_sizes, *settings.net_arch), *layer_options, torso=torso)


def get_mask_fields(settings: Any, spec: EnvSpec) -> dict[str, Any]:
    """Return the constructor arguments of `MaskedLearner`, for discrete actions."""
    layout = make_discrete_codec(spec.action_space).action_layout
    is_in_obs = settings.use_action_masks and has_obs_mask(spec.observation_space, spec.action_space)
    classifier = MaskClassifier(build_q_network(settings, spec), layout)
    return {"action_layout": layout, "mask_model": classifier, "mask_obs_key": MASK_KEY if is_in_obs else None}
