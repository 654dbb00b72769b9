"""Trainers, which own an agent's mutable state, and the checkpoints, evaluations and metrics of `learn`."""
