"""Synchronous parallel Q-learning."""

from bellmax.agents.q_agent import QAgent
from bellmax.algorithms.q_learning.builder import DQNBuilder
from bellmax.algorithms.q_learning.settings import DQNSettings


class PQN(QAgent):
    """Parallelized Q-network (Gallici et al. 2025): Q(lambda) on rollouts of many envs, 16 by default.

    It uses layer normalization instead of a replay buffer and a target network. `train_freq` is the rollout length in
    vector steps, `n_epochs` the number of passes over each rollout, and `q_lambda` the trace decay.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "LinearPolicy", "auto", or a Flax module as the torso.
        env: An env id, a Gymnasium env or vector env, a `VecEnv`, a JAX env, or an env factory (class or function).
        **settings: Hyperparameters (see docs/settings.md), and `verbose`, `device` and `env_kwargs` as in `Agent`.
    """

    builder = DQNBuilder()
    defaults = DQNSettings(q_lambda=0.65, replay=False, target_network=False, double=False, norm_every_layer=True)
    default_env_count = 16
