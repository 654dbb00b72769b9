"""The interface of the neural agents: predict, learn, schedules, seeding and concurrency."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import gymnasium as gym
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, TWO_ENV_SETTINGS, CounterEnv, ProbeEnv, TwoStepEnv, get_weights

from bellmax import C51, DQN, NFQ, SAC, TD3, BaseCallback, EvalCallback, MlpPolicy, Rainbow, evaluate_policy, load
from bellmax.errors import DivergenceError, EnvError, ModelFileError, SettingError
from bellmax.learners.q_learning import QLearner

# Tests of independent features use the same settings, so that they share a compiled program.
SCHEDULES = {
    "learning_rate": lambda remaining: 1e-3 * remaining**2,
    "exploration_fraction": 0.8,
    "exploration_final_eps": 0.5,
}
HARD_TARGET = {"train_freq": (10, "step"), "gradient_steps": 3, "n_envs": 2, "target_update_interval": 30}
SOFT_TARGET = HARD_TARGET | {"train_freq": 5, "gradient_steps": -1, "tau": 0.25}


def make_cartpole_model(**settings):
    return DQN(MlpPolicy, "CartPole-v1", **TINY_SETTINGS | settings)


@pytest.fixture(scope="module")
def model():
    return make_cartpole_model().learn(500)


@pytest.mark.slow
def test_predict_accepts_one_observation_or_any_batch_size(model):
    obs = np.random.default_rng(0).normal(size=(5000, 4))
    actions, state = model.predict(obs)
    assert state is None and actions.shape == (5000,)
    assert_array_equal(actions, model.q_values(obs).argmax(axis=1))
    for index in (0, 4999):
        assert model.predict(obs[index].tolist())[0] in model.action_space
        assert_allclose(model.q_values(obs[index]), model.q_values(obs)[index], rtol=1e-4)
    assert model.predict(obs[:1])[0].shape == (1,)
    assert model.q_values(obs[:0]).shape == (0, 2)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_predict_explores_only_if_not_deterministic():
    model, obs = make_cartpole_model(**SCHEDULES).learn(100), np.zeros((4000, 4))
    greedy_actions = model.predict(obs)[0]
    assert len(set(greedy_actions)) == 1
    assert np.mean(model.predict(obs, deterministic=False)[0] != greedy_actions) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("obs", "message"),
    [(np.zeros(3), r"shape \(3,\) instead of \(4,\)"), ((np.zeros(4), {}), "obs, info"), ([0, 0, 0, np.nan], "NaN")],
)
def test_predict_rejects_invalid_observations(model, obs, message):
    with pytest.raises(EnvError, match=message):
        model.predict(obs)


@pytest.mark.parametrize(
    ("settings", "expected_updates"),
    [
        ({"train_freq": 4, "gradient_steps": 1}, 25),
        pytest.param(HARD_TARGET, 15, marks=pytest.mark.unoptimized),
        pytest.param(SOFT_TARGET, 100, marks=pytest.mark.unoptimized),
        pytest.param({"train_freq": (2, "episode"), "gradient_steps": 2}, 34, marks=pytest.mark.unoptimized),
        pytest.param({"n_envs": 20}, 25, marks=pytest.mark.unoptimized),
        ({"n_envs": 3, "n_steps": 1}, 27),
    ],
)
@pytest.mark.slow
def test_update_counts_match_stable_baselines3(settings, expected_updates):
    model = DQN(MlpPolicy, CounterEnv, **TINY_SETTINGS, **settings).learn(120)
    assert (model.num_timesteps, model.num_updates) == (120, expected_updates)


@pytest.mark.parametrize(("settings", "tau"), [(HARD_TARGET, 1), (SOFT_TARGET, 0.25)])
@pytest.mark.unoptimized
def test_target_network_updates_once_per_interval_of_env_steps(settings, tau):
    history = {}

    def record_kernels(locals_, _globals):
        state = locals_["self"].trainer.get_snapshot().learner
        history[locals_["self"].num_timesteps] = [
            p["output"]["kernel"] for p in (state.policy.params, state.target_params)
        ]

    DQN(MlpPolicy, CounterEnv, **settings, **TINY_SETTINGS).learn(100, record_kernels)
    for step in range(4, 101, 2):
        (online, target), (_, next_target) = history[step - 2], history[step]
        rate = 0 if step % 30 else tau
        assert_allclose(next_target, (1 - rate) * target + rate * online, atol=1e-7)
    assert (history[60][1] != history[58][1]).any()


@pytest.mark.unoptimized
def test_schedules_follow_total_timesteps_and_step_count_can_continue():
    metrics = []
    model = make_cartpole_model(**SCHEDULES)
    model.learn(100, lambda *_: metrics.append(model.metrics()))
    assert metrics[49]["learning_rate"] == pytest.approx(2.5e-4, rel=1e-3)
    assert metrics[39]["epsilon"] == pytest.approx(0.75)
    assert model.learn(100, reset_num_timesteps=False).num_timesteps == 200
    assert model.learn(100).num_timesteps == 100


def test_default_learning_rate_anneals_over_each_learn_call():
    model, rates = make_cartpole_model().learn(1000), []
    before = get_weights(model)
    model.learn(100, lambda *_: rates.append(model.metrics()["learning_rate"]), reset_num_timesteps=False)
    assert_allclose([rates[49], rates[99]], [model.learning_rate[0] / 2, 0], atol=1e-8)
    assert (get_weights(model) != before).any()


def test_total_timesteps_beyond_int32_is_accepted():
    assert (
        make_cartpole_model().learn(int(1e10), lambda locals_, _: locals_["self"].num_timesteps < 40).num_updates == 5
    )


def test_learn_without_updates_warns():
    with pytest.warns(UserWarning, match="makes no update"):
        make_cartpole_model().learn(10)


def test_seed_determines_weights_regardless_of_callbacks():
    def train_weights(seed, callback=None, **settings):
        model = Rainbow(MlpPolicy, "CartPole-v1", **TWO_ENV_SETTINGS | {"seed": seed}, **settings)
        return get_weights(model.learn(600, callback))

    def use_random_generators(locals_, _globals):
        locals_["self"].predict(locals_["new_obs"], deterministic=False)
        np.random.seed(0)

    callbacks = [use_random_generators, EvalCallback("CartPole-v1", eval_freq=70, deterministic=False)]
    assert_array_equal(train_weights(1), train_weights(1, callbacks, verbose=1))
    assert (train_weights(1) != train_weights(2)).any()


def test_seed_determines_weights_across_processes(model, tmp_path):
    code = f"import bellmax; bellmax.DQN('MlpPolicy', 'CartPole-v1', **{TINY_SETTINGS}).learn(500).save('other')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_array_equal(get_weights(load(tmp_path / "other")), get_weights(model))


def test_nothing_compiles_after_warmup():
    model = make_cartpole_model().learn(100)
    model.predict(np.zeros(4))
    model.predict(np.zeros((3, 4)))
    compile_events = []

    def record_event(name, *_, **__):
        if name.startswith("/jax/core/compile"):
            compile_events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        model.learn(5000, BaseCallback(every=7)).learn(333, reset_num_timesteps=False, progress_bar=True)
        model.predict(np.zeros(4))
        model.predict(np.zeros((4, 4)))
        assert not compile_events
        jax.jit(lambda: 1)()
        assert compile_events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def test_sigint_leaves_a_usable_model():
    def send_sigint(reward):
        if len(env.unwrapped.log) == 50:
            os.kill(os.getpid(), signal.SIGINT)
        return reward

    env = gym.wrappers.TransformReward(CounterEnv(), send_sigint)
    model = DQN(MlpPolicy, env, **TINY_SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        model.learn(10**6)
    assert model.num_timesteps == 50
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert model.learn(50, reset_num_timesteps=False).num_updates == 20


@pytest.mark.unoptimized
def test_diverged_loss_raises():
    env = gym.wrappers.TransformReward(CounterEnv(), lambda reward: 1e30)
    with pytest.raises(DivergenceError):
        DQN(MlpPolicy, env, normalize_rewards=False, **TINY_SETTINGS).learn(10**6)


class ConvTorso(nn.Module):
    window: list

    @nn.compact
    def __call__(self, obs):
        return nn.softplus(nn.Conv(4, self.window)(obs[..., None])).cumsum(axis=1)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_custom_torso_learns_and_reloads(tmp_path):
    model = DQN(ConvTorso([2]), TwoStepEnv(), **TINY_SETTINGS, learning_rate=(1e-2, 0)).learn(4000)
    assert evaluate_policy(model, TwoStepEnv())[0] == 3
    model.save(tmp_path / "custom")
    with pytest.raises(ModelFileError, match="policy=torso"):
        load(tmp_path / "custom")
    with pytest.raises(ModelFileError, match="do not fit"):
        load(tmp_path / "custom", policy=ConvTorso([1]))
    assert_array_equal(
        load(tmp_path / "custom", policy=ConvTorso([2])).q_values(ProbeEnv.points), model.q_values(ProbeEnv.points)
    )


def test_another_thread_can_save_and_predict_during_training(tmp_path):
    model, steps = make_cartpole_model(), []
    with ThreadPoolExecutor() as pool:
        training = pool.submit(model.learn, 6000, BaseCallback(every=50))
        while not training.done():
            model.predict(np.zeros(4))
            model.save(tmp_path / "live")
            steps.append(load(tmp_path / "live").num_timesteps)
    assert steps == sorted(steps)
    assert_array_equal(get_weights(training.result()), get_weights(make_cartpole_model().learn(6000)))


@pytest.mark.parametrize("call", [lambda model: model.set_env("CartPole-v1"), lambda model: model.learn(50)])
def test_callback_cannot_call_set_env_or_learn(call):
    model = make_cartpole_model()
    with pytest.raises(SettingError, match="during learn"):
        model.learn(100, lambda *_: call(model))
    assert model.learn(100).num_updates == 20


def test_training_does_not_change_jax_config():
    before = dict(jax.config.values)
    make_cartpole_model().learn(50)
    assert jax.config.values == before


@pytest.mark.parametrize("n_envs", [1, 2, 3, 5, 6, 7, 8, 128])
def test_default_update_ratio_is_independent_of_env_count(n_envs):
    for agent, ratio, tolerance in ((DQN, 1 / 4, 0), (NFQ, 24 / 64, 0.03)):
        model = agent(MlpPolicy, CounterEnv, n_envs=n_envs, **TINY_SETTINGS)
        assert model.gradient_steps / (model.train_freq * n_envs) == pytest.approx(ratio, rel=tolerance)


@pytest.mark.unoptimized
def test_gradient_steps_minus_one_excludes_autoreset_steps():
    envs = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([CounterEnv, lambda: CounterEnv(4)]))
    model = DQN(MlpPolicy, envs, **TINY_SETTINGS | SOFT_TARGET | {"learning_starts": 25}).learn(300)
    assert model.num_updates == 300 - 20


def test_second_argument_of_q_values_is_the_action(model):
    obs = np.random.default_rng(0).normal(size=(2, 4))
    values = model.q_values(obs)
    assert_array_equal(model.q_values(obs, [1, 0]), [values[0, 1], values[1, 0]])
    assert_array_equal(model.q_values(obs, 1), values[:, 1])
    for mask, obs_argument in (([1, 0], obs[0]), ([True, False], obs)):
        with pytest.raises(EnvError, match="action_masks="):
            model.q_values(obs_argument, mask)


def test_predict_uses_overridden_q_values():
    class NegatedDQN(DQN):
        def q_values(self, observation):
            return -super().q_values(observation)

    class NegatedLearner(QLearner):
        def compute_q_values(self, *args):
            return -super().compute_q_values(*args)

    class NegatedBuilder(type(DQN.builder)):
        def build_learner(self, settings, spec):
            return NegatedLearner.from_learner(super().build_learner(settings, spec))

    class NegatedLearnerDQN(DQN):
        builder = NegatedBuilder()

    base_actions, *negated_actions = (
        agent(MlpPolicy, CounterEnv, **TINY_SETTINGS).predict(ProbeEnv.points)[0]
        for agent in (DQN, NegatedDQN, NegatedLearnerDQN)
    )
    assert_array_equal(negated_actions, [1 - base_actions] * 2)


def test_load_rejects_the_file_of_another_algorithm(model, tmp_path):
    TD3(MlpPolicy, "Pendulum-v1", **TINY_SETTINGS).save(tmp_path / "td3")
    model.save(tmp_path / "dqn")
    for agent, name in ((SAC, "td3"), (DQN, "td3"), (C51, "dqn")):
        with pytest.raises(ModelFileError, match=f"{name.upper()} model, not a {agent.__name__}"):
            agent.load(tmp_path / name)


def test_load_with_env_instance_warns_that_n_actors_is_ignored(tmp_path):
    make_cartpole_model(n_actors=2).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="n_actors=2"):
        assert load(tmp_path / "model", gym.make("CartPole-v1")).prioritized
    with pytest.raises(SettingError, match="n_actors"):
        load(tmp_path / "model", gym.make("CartPole-v1"), n_actors=3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_can_predict_but_not_train(model):
    def run_child():
        with pytest.raises(SettingError, match="forked"):
            model.learn(10)
        queue.put(model.q_values(np.ones((3, 4))))

    context = multiprocessing.get_context("fork")
    queue, expected = context.Queue(), model.q_values(np.ones((3, 4)))
    context.Process(target=run_child, daemon=True).start()
    assert_array_equal(queue.get(timeout=100), expected)
