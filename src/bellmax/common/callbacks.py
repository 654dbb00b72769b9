"""Stable-Baselines3's import path of the callbacks."""

from bellmax.callbacks import *  # noqa: F403
