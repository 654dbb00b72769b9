"""Stable-Baselines3's import path of the action noise classes."""

from bellmax.actors.action_noise import NormalActionNoise as NormalActionNoise
from bellmax.actors.action_noise import OrnsteinUhlenbeckActionNoise as OrnsteinUhlenbeckActionNoise
from bellmax.unsupported import make_module_getattr

__getattr__ = make_module_getattr(__name__)
