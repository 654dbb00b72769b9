"""The formulas of reinforcement learning, as pure functions of one sample. Use `jax.vmap` for a batch.

As in rlax, the suffix `_tm1` means time t-1 and `_t` means time t. In formulas, s is the state at t-1 and s' the
state at t.
"""
