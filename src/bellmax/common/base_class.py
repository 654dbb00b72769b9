"""Stable-Baselines3's import path of `BaseAlgorithm`, for annotations."""

from bellmax.agents.agent import Agent as BaseAlgorithm  # noqa: F401
