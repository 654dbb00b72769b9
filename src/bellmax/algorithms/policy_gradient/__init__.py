"""REINFORCE, actor-critic, A2C, A3C, TRPO and PPO."""
