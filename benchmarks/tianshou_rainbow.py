"""Tianshou's Rainbow with Bellmax's network and settings, exposing `learn`, `num_timesteps` and `num_updates`."""

import gymnasium as gym
import torch
from tianshou.algorithm import RainbowDQN
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, PrioritizedVectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import NoisyLinear
from tianshou.utils.torch_utils import policy_within_training_step


class TianshouRainbow:
    def __init__(self, env_id, settings):
        self.settings, self.num_timesteps, self.num_updates = settings, 0, 0
        env = gym.make(env_id)
        (n_inputs,) = env.observation_space.shape

        def make_layer(fan_in, fan_out):
            if fan_in == n_inputs:
                return torch.nn.Linear(fan_in, fan_out)
            return NoisyLinear(fan_in, fan_out, settings["noise_sigma"])

        network = Net(
            state_shape=n_inputs,
            action_shape=int(env.action_space.n),
            hidden_sizes=settings["policy_kwargs"]["net_arch"],
            softmax=True,
            num_atoms=settings["n_atoms"],
            dueling_param=({"linear_layer": make_layer}, {"linear_layer": make_layer}),
            linear_layer=make_layer,
        )
        self.algorithm = RainbowDQN(
            policy=C51Policy(
                network, env.action_space, None, settings["n_atoms"], settings["v_min"], settings["v_max"]
            ),
            optim=AdamOptimizerFactory(lr=settings["learning_rate"]),
            gamma=settings["gamma"],
            n_step_return_horizon=settings["n_steps"],
            target_update_freq=settings["target_update_interval"] // settings["train_freq"],
        )
        self.buffer = PrioritizedVectorReplayBuffer(
            settings["buffer_size"], 1, alpha=settings["priority_alpha"], beta=settings["priority_beta"]
        )
        self.collector = Collector(self.algorithm, DummyVectorEnv([lambda: env]), self.buffer)
        self.collector.reset()

    def learn(self, steps, reset_num_timesteps=False):
        period = self.settings["train_freq"]
        with policy_within_training_step(self.algorithm.policy):
            for _ in range(steps // period):
                self.num_timesteps += self.collector.collect(n_step=period).n_collected_steps
                if self.num_timesteps > self.settings["learning_starts"]:
                    self.algorithm.update(self.buffer, self.settings["batch_size"])
                    self.num_updates += 1
