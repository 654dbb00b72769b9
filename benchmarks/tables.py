"""Compares tabular Q-learning with a plain NumPy loop."""

import time

import gymnasium as gym
import numpy as np


class Maze(gym.Env):
    """A user-defined 10x10 grid, with the start and the goal in opposite corners."""

    observation_space, action_space = gym.spaces.Discrete(100), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return 0, {}

    def step(self, action):
        row_offset, column_offset = ((-1, 0), (0, 1), (1, 0), (0, -1))[action]
        self.row, self.column = min(max(self.row + row_offset, 0), 9), min(max(self.column + column_offset, 0), 9)
        cell = 10 * self.row + self.column
        return cell, -1.0, cell == 99, False, {}


def run_plain_loop(env, steps):
    rng, q = np.random.default_rng(0), np.zeros((env.observation_space.n, env.action_space.n))
    state, _ = env.reset(seed=0)
    for _ in range(steps):
        action = int(rng.integers(q.shape[1]) if rng.random() < 0.1 else q[state].argmax())
        next_state, reward, terminated, truncated, _ = env.step(action)
        q[state, action] += 0.5 * (reward + 0.99 * q[next_state].max() * (not terminated) - q[state, action])
        state = env.reset()[0] if terminated or truncated else next_state


def measure_tabular(options):
    """Steps per second of Q-learning, including env and agent construction. The best of the repeats."""
    from bellmax import QLearning

    def run_bellmax(env, steps):
        QLearning(env, learning_rate=0.5, exploration_initial_eps=0.1, exploration_final_eps=0.1, seed=0).learn(steps)

    def measure_speed(learn, name):
        steps, start = options.steps or 200_000, time.perf_counter()
        learn(Maze() if name == "own env" else gym.make(name), steps)
        return steps / (time.perf_counter() - start)

    for name in options.only or ("FrozenLake-v1", "CliffWalking-v1", "Taxi-v4", "own env"):
        bellmax_speed, plain_speed = (
            max(measure_speed(learn, name) for _ in range(options.repeats)) for learn in (run_bellmax, run_plain_loop)
        )
        print(f"{name}: {bellmax_speed:,.0f}, plain loop {plain_speed:,.0f}, ratio {bellmax_speed / plain_speed:.2f}x")
