"""The cores and the memory that this process may use, and checks of a model's size against them."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import jax
import loky
import psutil

from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.errors import SettingError

_DEFAULT_BUFFER_BYTES = 2**30
_WORKING_BYTES = 2**29  # reserved for compilation and updates
_STATE_COPIES = 3  # the loop's learner state, the snapshot, and the gradients with their temporaries
_CGROUP = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
# By controller name ("" in cgroup v2): the files of the limit and the usage, and memory.stat's reclaimable entry.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def count_usable_cores() -> int:
    """Return the core count, limited by the CPU affinity and by a container's CPU quota."""
    return loky.cpu_count()


def get_free_bytes() -> int:
    """Return the available memory. In a container psutil reports the host's, so apply each cgroup limit."""
    free = psutil.virtual_memory().available
    for directory, (limit_file, usage_file, cache_key) in _list_memory_cgroups(_CGROUP, _PROCESS_CGROUPS):
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
            statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            free = min(free, limit - usage + int(statistics.get(cache_key, 0)))
    return max(free, 0)


@functools.cache
def _list_memory_cgroups(root: Path, membership_file: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    """Return this process's memory cgroup and its ancestors, each with its entry of `_MEMORY_FILES`."""
    lines = membership_file.read_text().splitlines() if membership_file.exists() else []
    return [
        (root / controller / directory, _MEMORY_FILES[controller])
        for _, controller, path in (line.split(":", 2) for line in lines)
        if controller in _MEMORY_FILES
        for directory in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents)
    ]


def get_default_buffer_size(slot_bytes: int, max_size: int) -> int:
    """Return the slots that fit in 1 GiB or a third of the free memory, capped at `max_size`."""
    budget_bytes, free = _DEFAULT_BUFFER_BYTES, get_free_bytes()
    while budget_bytes > 2**20 and 3 * budget_bytes > free:  # halved, so that similar machines get equal sizes
        budget_bytes //= 2
    return max(1, min(max_size, budget_bytes // slot_bytes))


def check_buffer_size(buffer: ReplayBuffer) -> None:
    """Raise a `SettingError` if `buffer` and the working memory of training exceed the free memory."""
    required_bytes, free = buffer.size * buffer.slot_bytes, get_free_bytes()
    if required_bytes + min(_WORKING_BYTES, free // 2) > free:
        raise SettingError(
            f"buffer_size={buffer.capacity:,} needs {required_bytes / 1e9:.1f} GB plus working memory, but "
            f"{free / 1e9:.1f} GB is free. buffer_size={free // 3 // buffer.slot_bytes} would fit."
        )


def check_network_size(learner_shapes: Any, settings: Any) -> None:
    """Raise a SettingError if the learner state (a pytree of shapes) and one batch's activations exceed the memory."""
    weights = jax.tree.leaves(learner_shapes.policy.params)
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(learner_shapes))
    activation_bytes = 4 * settings.batch_size * sum(leaf.shape[-1] for leaf in weights if leaf.ndim)
    required_bytes, free = _STATE_COPIES * state_bytes + activation_bytes, get_free_bytes()
    if required_bytes > free:
        raise SettingError(
            f"net_arch={list(settings.net_arch)} has {sum(leaf.size for leaf in weights):,} weights. With "
            f"batch_size={settings.batch_size:,} they need {required_bytes / 1e9:.1f} GB, but {free / 1e9:.1f} GB of "
            "memory is free. Lower net_arch, features_dim or batch_size."
        )
