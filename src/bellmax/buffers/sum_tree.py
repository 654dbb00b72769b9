"""A 16-ary sum tree, for sampling an index with probability proportional to its value.

A million leaves need five levels, where a binary tree needs twenty, and a node's children fill one cache line.
"""

import jax.numpy as jnp
from jax import Array

_WIDTH = 16

Tree = tuple[Array, ...]  # levels from the top down, each of shape (nodes, _WIDTH)


def make_tree(leaf_count: int) -> Tree:
    node_count = -(-leaf_count // _WIDTH)
    level = jnp.zeros((node_count, _WIDTH), jnp.float32)
    return (level,) if node_count == 1 else (*make_tree(node_count), level)


def set_leaves(tree: Tree, leaves: Array, values: Array) -> Tree:
    """Set `leaves` to `values`. Parents are recomputed from their children, so rounding errors never accumulate."""
    levels = []
    index = leaves
    for level in reversed(tree):
        index, child = index // _WIDTH, index % _WIDTH
        level = level.at[index, child].set(values)
        values = jnp.sum(level[index], axis=1)
        levels.append(level)
    return tuple(reversed(levels))


def find_leaves(tree: Tree, fractions: Array) -> tuple[Array, Array]:
    """Return the indices and values of the leaves at `fractions` of the total. A zero leaf is never returned."""
    children = jnp.arange(_WIDTH, dtype=jnp.int32)
    prefix_matrix = (children[:, None] < children).astype(jnp.float32)
    mass = fractions * jnp.sum(tree[0])
    index = jnp.zeros(len(fractions), jnp.int32)
    for level in tree:
        values = level[index]
        prefix_sums = jnp.matmul(values, prefix_matrix, precision="highest")
        # The first positive child always qualifies, regardless of rounding in the sums.
        is_reached = (values > 0) & (prefix_sums <= mass[:, None])
        child = jnp.max(jnp.where(is_reached, children, 0), axis=1)
        index = index * _WIDTH + child
        mass = mass - jnp.max(jnp.where(is_reached, prefix_sums, 0), axis=1)
    return index, jnp.sum(jnp.where(children == child[:, None], values, 0), axis=1)
