"""Adapters that put Gymnasium, vector, Atari and pure-JAX envs behind one interface, `EnvAdapter`."""
