"""The public extension API: the classes to subclass for a new algorithm. See docs/extending.md."""

from bellmax.actors.base import Actor
from bellmax.actors.epsilon_greedy import EpsilonGreedyActor
from bellmax.agents.builder import EnvSpec
from bellmax.agents.neural_agent import NeuralAgent
from bellmax.agents.q_agent import QAgent
from bellmax.algorithms.actor_critic.builder import ActorCriticBuilder
from bellmax.algorithms.actor_critic.settings import ActorCriticSettings
from bellmax.algorithms.neural_builder import NeuralBuilder
from bellmax.algorithms.q_learning.builder import DiscreteBuilder, DQNBuilder
from bellmax.algorithms.q_learning.settings import DiscreteSettings, DQNSettings
from bellmax.algorithms.registry import register_algorithm
from bellmax.buffers.replay_buffer import Batch, BufferState, ReplayBuffer
from bellmax.buffers.samplers import Sampler, UniformSampler
from bellmax.learners.actor_critic import ActorCriticLearner
from bellmax.learners.base import Learner, LearnerState, PolicyParams, TargetLearner
from bellmax.learners.discrete import DiscreteLearner, LossOutput
from bellmax.learners.q_learning import QLearner
from bellmax.learners.value_heads import TDTarget, ValueHead
from bellmax.settings.base import define_setting
from bellmax.settings.neural import NeuralSettings
from bellmax.validation import make_choice_validator, make_float_validator, make_int_validator, validate_bool

__all__ = [
    "Actor", "ActorCriticBuilder", "ActorCriticLearner", "ActorCriticSettings", "Batch", "BufferState", "DQNBuilder",
    "DQNSettings", "DiscreteBuilder", "DiscreteLearner", "DiscreteSettings", "EnvSpec", "EpsilonGreedyActor", "Learner",
    "LearnerState", "LossOutput", "NeuralAgent", "NeuralBuilder", "NeuralSettings", "PolicyParams", "QAgent",
    "QLearner", "ReplayBuffer", "Sampler", "TDTarget", "TargetLearner", "UniformSampler", "ValueHead", "define_setting",
    "make_choice_validator", "make_float_validator", "make_int_validator", "register_algorithm", "validate_bool",
]  # fmt: skip
