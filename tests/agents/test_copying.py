"""Pickles and deep copies of agents."""

import copy
import pickle
import threading

import gymnasium as gym
import pytest
from numpy.testing import assert_array_equal
from probes import TINY_SETTINGS, CounterEnv, ProbeEnv

from bellmax import DQN, QLearning, load
from bellmax.errors import SettingError


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize(
    "make_model",
    [lambda: DQN("MlpPolicy", CounterEnv, **TINY_SETTINGS), lambda: QLearning(CounterEnv(), policy="LinearPolicy")],
)
def test_copy_predicts_identically_and_trains_independently(make_model, copy_model):
    model = make_model().learn(100)
    model.elo = [1200]
    copied, values = copy_model(model), model.q_values(ProbeEnv.points)
    assert type(copied) is type(model) and copied.settings == model.settings
    assert copied.elo == [1200] and copied.elo is not model.elo
    assert_array_equal(copied.q_values(ProbeEnv.points), values)
    assert copied.learn(100, reset_num_timesteps=False).num_timesteps == 200
    assert (copied.q_values(ProbeEnv.points) != values).any()
    assert_array_equal(model.q_values(ProbeEnv.points), values)


def test_opponent_pool_in_the_env_does_not_grow_pickles_exponentially():
    env, sizes = CounterEnv(), []
    env.opponents, model = [], QLearning(env, policy="LinearPolicy")
    for _ in range(8):
        sizes.append(len(content := pickle.dumps(model)))
        env.opponents.append(pickle.loads(content))
    assert sizes[-1] < 10 * sizes[0]


def test_unpicklable_env_is_omitted():
    env = gym.make("FrozenLake-v1")
    env.lock = threading.Lock()
    with pytest.raises(SettingError, match="no env"):
        pickle.loads(pickle.dumps(QLearning(env))).learn(10)


@pytest.mark.slow
def test_backgammon_model_can_be_copied(request):
    model = load(request.path.parents[1] / "fixtures/format-3-backgammon")
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert copied.best_move("4HPwATDgc/ABMA", (3, 1)) == model.best_move("4HPwATDgc/ABMA", (3, 1))
