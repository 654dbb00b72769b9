"""Flax modules, and the encodings that convert observations to their inputs."""
