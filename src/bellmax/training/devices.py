"""Selects the JAX device for training, and checks whether the replay buffer fits in its memory."""

import os
from typing import Any

import jax

from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.compilation.fork_guard import record_backend_pid
from bellmax.errors import SettingError, format_missing_extra

# A CPU takes about a millisecond for this many multiplications, several times a round trip to a GPU.
_MIN_GPU_MULTIPLICATIONS = 5e7
_PASSES_PER_UPDATE = 4


def list_gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform != "cpu"]


def assign_gpu(worker_index: int) -> None:
    """Set a worker process's default GPU, round-robin by `worker_index`. Call it before JAX initializes."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if gpus := list_gpus():
        jax.config.update("jax_default_device", gpus[worker_index % len(gpus)])


def format_device(device: Any) -> str:
    """Return the name of `device`, which is a name or a JAX device. Unlike a device, a name can be pickled."""
    if isinstance(device, jax.Device):
        return f"{device.platform}:{jax.devices(device.platform).index(device)}"
    return str(device)


def find_device(name: Any) -> Any:
    """Return the JAX device `name`. "auto" is the CPU here; `select_device` resolves it once the network exists."""
    record_backend_pid()
    platform, _, index = format_device(name).replace("auto", "cpu").partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        hint = format_missing_extra("An NVIDIA GPU", "cuda")
        raise SettingError(f"device={name!r} is not available to JAX. Use 'auto' or 'cpu'. {hint}") from error


def select_device(settings: Any, params: Any, passes_per_sample: int = 1) -> Any:
    """Return a GPU for convolutional or large networks, or else the CPU, which has a lower dispatch latency."""
    weights = jax.tree.leaves(params)
    vector_steps = 1 if isinstance(settings.train_freq, tuple) else settings.train_freq
    updates = settings.n_envs if settings.gradient_steps == -1 else settings.gradient_steps / vector_steps
    rows = (settings.n_envs + _PASSES_PER_UPDATE * updates * settings.batch_size) * passes_per_sample
    is_large = rows * sum(leaf.size for leaf in weights) > _MIN_GPU_MULTIPLICATIONS
    if not ((is_large or any(leaf.ndim == 4 for leaf in weights)) and list_gpus()):
        return find_device("cpu")
    preferred = jax.config.jax_default_device
    return preferred if preferred in list_gpus() else list_gpus()[0]


def get_device_memory(device: Any) -> int | None:
    """Return the memory limit of `device` in bytes, or None for the CPU."""
    return (device.memory_stats() or {}).get("bytes_limit")


def exceeds_device_memory(buffer: ReplayBuffer, device: Any) -> bool:
    """Return whether `buffer` needs over half of `device`'s memory. The rest is reserved for the updates."""
    limit = get_device_memory(device)
    return limit is not None and buffer.size * buffer.slot_bytes > limit // 2
