"""Return distributions on a fixed, evenly spaced support (C51)."""

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks


@check_ranks(1, 1, 1)
def project(locations: Array, probs: Array, atoms: Array) -> Array:
    """Project a discrete distribution onto `atoms`, splitting each point mass between its two neighbours.

    m_i = sum_j [1 - |clip(x_j) - z_i| / dz]_+ p_j (Bellemare et al. 2017, eq. 7). The upper neighbour is always the
    next atom: the paper's ceiling would drop a point that coincides with an atom.

    Args:
        locations: The support x of the distribution, shape (points,).
        probs: Its probabilities p, shape (points,).
        atoms: The evenly spaced, ascending support z, shape (atoms,).

    Returns:
        The probabilities m, shape (atoms,).
    """
    last_index = len(atoms) - 1
    position = jnp.clip((locations - atoms[0]) / (atoms[-1] - atoms[0]) * last_index, 0, last_index)
    lower = jnp.minimum(position.astype(jnp.int32), last_index - 1)
    upper_mass = probs * (position - lower)
    return jnp.zeros_like(atoms).at[lower].add(probs - upper_mass).at[lower + 1].add(upper_mass)


@check_ranks(1, 0, 0, 1, 1)
def categorical_loss(logits_tm1: Array, reward: Array, discount: Array, logits_t: Array, atoms: Array) -> Array:
    """Compute C51's loss KL(m || p(s, a)), where m is the projection of r + discount * Z(s', a') onto `atoms`.

    Its gradient equals that of the paper's cross-entropy (Bellemare et al. 2017, algorithm 1), and its value is
    Rainbow's priority (Hessel et al. 2018).

    Args:
        logits_tm1: The logits of Z(s, a), shape (atoms,).
        reward: The scalar reward r, in the units of `atoms`.
        discount: The scalar discount, 0 if s' is terminal.
        logits_t: The logits of Z(s', a'), shape (atoms,). They receive no gradient.
        atoms: The evenly spaced, ascending support, shape (atoms,).

    Returns:
        The scalar KL divergence, in nats.
    """
    target = jax.lax.stop_gradient(project(reward + discount * atoms, jax.nn.softmax(logits_t), atoms))
    log_target = jnp.log(jnp.maximum(target, 1e-30))
    return jnp.sum(target * (log_target - jax.nn.log_softmax(logits_tm1)))
