"""Derives independent random streams from one seed."""

import itertools
import operator
from collections.abc import Iterator
from enum import IntEnum

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK_SIZE = 2048
_SHUFFLE_ROUNDS = 32


class Stream(IntEnum):
    """Stream IDs. A seed's results depend on these values: append new members, and never renumber."""

    WEIGHTS = 0
    ACTING = 1
    LEARNING = 2
    ENVS = 3
    PREDICTION = 4
    EVALUATION = 5


def derive_seed(seed: int, stream: Stream, count: int = 2, substream: int = 0) -> np.ndarray:
    """Derive `count` uint32 words from (`seed`, `stream`, `substream`). `derive_key` takes two words."""
    return np.random.SeedSequence(seed, spawn_key=(int(stream), substream)).generate_state(count)


def derive_key(words: jax.Array, counter: jax.Array | int) -> jax.Array:
    """Return the key of stream `words` at `counter`, so that loops carry no generator state."""
    # On a CPU, Philox fuses into its consumer, whereas JAX's default generator compiles to a separate loop.
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl="philox4x32"), counter)


def sample_permutations(key: jax.Array, count: int, size: int) -> jax.Array:
    """Return permutations of shape (count, size), by swap-or-not (Hoang et al. 2012), which is faster than a sort."""
    random_bits = jax.random.bits(key, (_SHUFFLE_ROUNDS, 3, count, 1), jnp.uint32)

    def swap_or_not(index: jax.Array, positions: jax.Array) -> jax.Array:
        pivot, factor, offset = random_bits[index]
        partners = (pivot % size).astype(jnp.int32) - positions
        partners += jnp.where(partners < 0, size, 0)
        swap_bits = (jnp.maximum(positions, partners).astype(jnp.uint32) * factor + offset) >> 31  # equal in a pair
        return jnp.where(swap_bits == 1, partners, positions)

    identity = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32), (count, size))
    return jax.lax.fori_loop(0, _SHUFFLE_ROUNDS, swap_or_not, identity)


class BufferedRandom:
    """`next_uniform()` returns the sequence of `generator.random()`, ten times faster, by drawing blocks."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator
        self._block: Iterator[float] = iter(())
        self.next_uniform = itertools.chain.from_iterable(iter(self._draw_block, None)).__next__

    def _draw_block(self) -> Iterator[float]:
        self._state_before_block = self.generator.bit_generator.state
        self._block = iter(self.generator.random(_BLOCK_SIZE).tolist())
        return self._block

    def rewind_unused(self) -> None:
        """Set `generator` to the state that unbuffered draws would have produced."""
        if unused_count := operator.length_hint(self._block):
            self.generator.bit_generator.state = self._state_before_block
            self.generator.random(_BLOCK_SIZE - unused_count)
            list(self._block)
