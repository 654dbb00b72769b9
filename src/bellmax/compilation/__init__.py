"""Compiles pure functions, with rewrites for XLA's CPU backend. Independent of reinforcement learning.

For small networks, task scheduling costs more on a CPU than arithmetic. `kernels`, `products`, `convolutions` and
`packing` reduce that overhead. They rely on XLA's implementation, so run the `speed` and `scaling` benchmarks after
changing the JAX version.
"""
