"""The base class of loops that keep their state on a device and donate it to a compiled program."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from bellmax.compilation import programs
from bellmax.compilation.packing import Packing
from bellmax.loops.base import TrainLoop
from bellmax.loops.train_step import TrainState, TrainStep


class CompiledLoop(TrainLoop):
    def __init__(self, train_step: TrainStep, env_adapter: Any, state: TrainState, device: Any) -> None:
        self.lock = threading.Lock()  # held while the compiled program or a reader uses the state
        self.is_state_donated = False  # while true, readers use the last snapshot instead of waiting
        self.version = 0  # incremented at each change of the state
        self._train_step, self.env_adapter, self.device = train_step, env_adapter, device
        self._packing = Packing.from_tree(state)
        self.state = state

    @property
    def state(self) -> TrainState:
        """The current state. Its large arrays are valid until the loop next runs."""
        return self._packing.unpack_tree(self._packed)

    @state.setter
    def state(self, state: TrainState) -> None:
        with self.lock:
            self.version += 1
            self._packed = jax.device_put(self._packing.pack_tree(state), self.device)

    def transform_state(self, function: Callable[..., TrainState], train_step: TrainStep, *args: Any) -> None:
        """Replace the state by `function(train_step, state, *args)`, which is compiled and updates it in place."""
        program = _compile_transform(function, train_step, self._packing, self.device.platform)
        with self._donate_state():
            self._packed = program(self._packed, *args)
            jax.block_until_ready(self._packed)

    @contextmanager
    def _donate_state(self) -> Iterator[None]:
        with self.lock:
            self.version, self.is_state_donated = self.version + 1, True
            try:
                yield
            finally:
                self.is_state_donated = False


@functools.lru_cache(maxsize=32)
def _compile_transform(function: Callable[..., Any], train_step: TrainStep, packing: Packing, platform: str) -> Any:
    def transform_packed(packed: Any, *args: Any) -> Any:
        return packing.pack_tree(function(train_step, packing.unpack_tree(packed, jnp), *args), jnp)

    return programs.compile_program(transform_packed, platform, donate_argnums=0)
