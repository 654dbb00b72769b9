"""Stable-Baselines3's import path of `RunningMeanStd`."""

from bellmax.envs.running_mean_std import RunningMeanStd as RunningMeanStd
