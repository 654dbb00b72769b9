"""Action masks constrain action selection, exploration, targets and evaluation."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_allclose
from probes import TINY_SETTINGS, ProbeEnv

from bellmax import C51, DQN, NFQ, PQN, QRDQN, QLearning, evaluate_policy, export_onnx, load
from bellmax.common.env_checker import check_env
from bellmax.errors import EnvError

SETTINGS = TINY_SETTINGS | {"gamma": 0.5, "n_steps": 1, "learning_rate": (1e-2, 0), "n_envs": 2, "batch_size": 32}
SETTINGS |= {"exploration_final_eps": 1.0}
MASKS = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]], np.int8)


class InfoMaskEnv(ProbeEnv):
    """State 0 leads to state 1, whose observation does not show whether action 0, with reward 10, is masked.

    Half of the episodes start in state 1 with action 0 legal, so a target that ignores the mask overestimates.
    """

    action_space = Discrete(3, start=4)
    is_truncated = False

    def reset(self, **options):
        super().reset(**options)
        self.state = int(self.np_random.integers(2))
        self.mask = np.ones(3, bool) if self.state else MASKS[0]
        return self.points[self.state], self.get_info()

    def step(self, action):
        assert self.mask[action - 4]
        reward, self.state = float(self.state * [10, 1, 2][action - 4]), self.state + 1
        self.mask = MASKS[self.state]
        return self.points[self.state], reward, self.state == 2, self.is_truncated and self.state == 1, self.get_info()

    def get_info(self):
        return {"action_mask": self.mask}


class MethodMaskEnv(InfoMaskEnv):
    def get_info(self):
        return {}

    def action_masks(self):
        return [bool(is_legal) for is_legal in self.mask]


class PropertyMaskEnv(MethodMaskEnv):
    action_masks = property(lambda self: self.mask)


def assert_masked_values(model):
    assert_allclose(model.q_values(ProbeEnv.points[0], action_masks=MASKS[0]), [1, 1, -np.inf], atol=0.2)
    assert_allclose(model.q_values(ProbeEnv.points[0]), [1, 1, -np.inf], atol=0.2)  # the state determines this mask
    if not model.munchausen:  # its bonus depends on the mask, which is not a network input
        assert_allclose(model.q_values(ProbeEnv.points[1]), [10, 1, 2], atol=0.3)


@pytest.mark.parametrize(
    ("agent", "env", "overrides"),
    [
        (DQN, InfoMaskEnv, {}),
        (DQN, MethodMaskEnv, {"n_workers": 2}),
        (C51, MethodMaskEnv, {"noisy": True, "prioritized": True, "double": False, "munchausen": True}),
        pytest.param(PQN, PropertyMaskEnv, {"q_lambda": 0}, marks=pytest.mark.unoptimized),
    ],
)
@pytest.mark.slow
def test_masks_apply_to_action_selection_targets_and_evaluation(agent, env, overrides):
    model = agent("MlpPolicy", env, **SETTINGS | overrides).learn(8000)
    assert_masked_values(model)
    assert model.predict(ProbeEnv.points[[1, 1]], action_masks=[[1, 1, 1], [0, 1, 1]])[0].tolist() == [4, 6]
    assert set(evaluate_policy(model, env, 20, seed=0).returns) == {2, 10}
    sampled_actions = model.predict(ProbeEnv.points[[1] * 2000], deterministic=False, action_masks=MASKS[1])[0]
    assert_allclose(np.bincount(sampled_actions - 4, minlength=3) / 2000, [0, 0.5, 0.5], atol=0.05)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env", [InfoMaskEnv, MethodMaskEnv])
def test_masks_are_read_from_vector_envs(env, mode):
    vector_env = VectorWrapper(SyncVectorEnv([env] * 2, autoreset_mode=mode))
    assert_masked_values(DQN("MlpPolicy", vector_env, **SETTINGS).learn(6000))


@pytest.mark.slow
def test_truncation_bootstraps_with_the_final_mask():
    env = type("TruncatedMaskEnv", (InfoMaskEnv,), {"is_truncated": True})
    vector_env = AsyncVectorEnv([env] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    assert_masked_values(DQN("MlpPolicy", vector_env, **SETTINGS).learn(4000))
    vector_env.close()


def test_truncation_without_a_valid_mask_is_excluded_from_training():
    class EmptyFinalMaskEnv(ProbeEnv):
        action_space = InfoMaskEnv.action_space

        def action_masks(self):
            return [self.time < 2] * 3

        def compute_transition(self, action):
            return self.time, float(self.time), False, self.time == 2

    model = DQN("MlpPolicy", EmptyFinalMaskEnv, **SETTINGS).learn(200)
    buffer, state = model.trainer.get_buffer()
    slots = np.flatnonzero(buffer.is_transition_start(state, np.arange(buffer.size)))
    assert (model.num_timesteps, model.metrics()["return_mean"]) == (200, 3)
    assert buffer.get_transitions(state, slots, 1.0).reward.tolist() == [1] * 100


@pytest.mark.parametrize("sizes", [(2, 3), (9, 5, 8)])
@pytest.mark.unoptimized
@pytest.mark.slow
def test_each_action_dimension_has_a_mask(sizes):
    class MultiDiscreteMaskEnv(ProbeEnv):
        action_space = MultiDiscrete(sizes)

        def action_masks(self):
            self.rows = tuple(np.arange(size) % 2 == self.np_random.integers(2) for size in sizes)
            return self.rows

        def compute_transition(self, action):
            assert all(row[choice] for row, choice in zip(self.rows, action, strict=True))
            return 0, float(sum(action)), True, False

    model = DQN("MlpPolicy", MultiDiscreteMaskEnv, **SETTINGS).learn(4000)
    assert model.predict(ProbeEnv.points[0])[0].tolist() == [size - 1 for size in sizes]
    mask_without_best = np.concatenate([np.arange(size) < size - 1 for size in sizes])
    assert model.predict(ProbeEnv.points[0], action_masks=mask_without_best)[0].tolist() == [size - 2 for size in sizes]


@pytest.mark.parametrize(
    ("mask", "message"),
    [(np.zeros(3), "allows no action"), ([1, 1], r"shape \(2,\)"), (None, "no action mask"), ([0, -np.inf, 0], "true")],
)
def test_invalid_mask_error_names_the_env_and_step(mask, message):
    class InvalidMaskEnv(InfoMaskEnv):
        def get_info(self):
            return {"action_mask": mask if self is envs[1] and self.state == 1 and self.mask[0] == 0 else self.mask}

    envs = [InvalidMaskEnv(), InvalidMaskEnv()]
    model = DQN("MlpPolicy", iter(envs).__next__, **SETTINGS)
    with pytest.raises(EnvError, match=rf"Env 1 returned .*{message}.* at step \d"):
        model.learn(100)
    if mask is not None:
        with pytest.raises(EnvError, match=message):
            model.predict(ProbeEnv.points[0], action_masks=mask)


@pytest.mark.unoptimized
def test_mask_missing_from_reset_raises_unless_masks_are_disabled():
    class StepOnlyMaskEnv(gym.Wrapper):
        def __init__(self):
            super().__init__(ProbeEnv())
            self.action_space = InfoMaskEnv.action_space

        def step(self, action):
            return ProbeEnv.points[0], 0.0, False, False, {"action_mask": [1, 0, 0]}

    with pytest.raises(EnvError, match="reset must also return one"):
        DQN("MlpPolicy", StepOnlyMaskEnv, **SETTINGS).learn(100)
    actions = set()
    DQN("MlpPolicy", StepOnlyMaskEnv, use_action_masks=False, **SETTINGS).learn(
        100, lambda x, _: actions.update(x["actions"])
    )
    assert actions == {4, 5, 6}


class NegativeRewardEnv(ProbeEnv):
    """Action `state` is illegal. Rewards are negative, so its untrained value of about 0 is the maximum."""

    action_space = Discrete(3)

    def reset(self, **options):
        super().reset(**options)
        self.state = int(self.np_random.integers(3))
        return self.points[self.state], {"action_mask": np.arange(3) != self.state}

    def compute_transition(self, action):
        assert action != self.state
        return self.state, -5.0 - action, True, False


class ObservationMaskEnv(gym.Wrapper):
    def __init__(self):
        super().__init__(NegativeRewardEnv())
        self.observation_space = Dict(point=ProbeEnv.observation_space, action_mask=MultiBinary(3))

    def reset(self, **options):
        point, info = self.env.reset(**options)
        return {"point": point, **info}, {}

    def step(self, action):
        point, *rest = self.env.step(action)
        return {"point": point, "action_mask": np.zeros(3, bool)}, *rest


def predict_with_onnx(model, file, inputs, **options):
    export_onnx(model, file, **options)
    return onnxruntime.InferenceSession(file).run(None, inputs)[0].tolist()


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: DQN("MlpPolicy", NegativeRewardEnv, **SETTINGS),
        lambda: QLearning(NegativeRewardEnv, policy="LinearPolicy", seed=0),
    ],
)
def test_predictions_without_a_mask_use_the_mask_classifier(make_model, tmp_path):
    model = make_model().learn(6000)
    model.save(tmp_path / "model")
    for agent in (model, load(tmp_path / "model")):
        assert agent.predict(ProbeEnv.points)[0].tolist() == [1, 0, 0]
    assert 0 not in model.predict(ProbeEnv.points[[0] * 100], deterministic=False)[0]
    assert predict_with_onnx(model, tmp_path / "model.onnx", {"obs": ProbeEnv.points}, masks=False) == [1, 0, 0]
    assert np.isfinite(load(tmp_path / "model", use_action_masks=False).q_values(ProbeEnv.points)).all()


@pytest.mark.unoptimized
def test_mask_classifier_follows_set_parameters_and_set_env():
    trained, model = (
        DQN("MlpPolicy", NegativeRewardEnv, **SETTINGS).learn(6000),
        DQN("MlpPolicy", NegativeRewardEnv, **SETTINGS),
    )
    model.set_parameters(trained.get_parameters())
    assert_allclose(model.q_values(ProbeEnv.points), trained.q_values(ProbeEnv.points))
    trained.set_env(
        type(
            "UnmaskedEnv",
            (ProbeEnv,),
            {"action_space": Discrete(3), "compute_transition": lambda *_: (0, 0.0, True, False)},
        )
    )
    assert np.isfinite(trained.learn(10).q_values(ProbeEnv.points)).all()


@pytest.mark.unoptimized
@pytest.mark.slow
def test_fit_learns_the_masks_of_logged_transitions():
    points, masks = ProbeEnv.points[[0, 1, 2] * 2], np.tile(~np.eye(3, dtype=bool), (2, 1))
    model = NFQ("MlpPolicy", NegativeRewardEnv, **TINY_SETTINGS)
    model.fit(points, [1, 0, 0, 2, 2, 1], [-1] * 6, points, [False] * 6, next_action_masks=masks, iterations=100)
    assert (np.isinf(model.q_values(ProbeEnv.points)) == np.eye(3)).all()


@pytest.mark.parametrize(
    "make_model",
    [lambda env: DQN("MultiInputPolicy", env, **SETTINGS), lambda env: QLearning(env, policy="LinearPolicy")],
)
@pytest.mark.unoptimized
@pytest.mark.slow
def test_predict_reads_the_mask_of_a_dict_observation(make_model, tmp_path):
    model = make_model(ObservationMaskEnv).learn(200)
    obs = {"point": ProbeEnv.points, "action_mask": np.eye(3, dtype=np.int8)[::-1]}  # masks that training never saw
    assert model.predict(obs)[0].tolist() == [2, 1, 0]
    assert predict_with_onnx(model, tmp_path / "model.onnx", obs) == [2, 1, 0]


@pytest.mark.unoptimized
@pytest.mark.parametrize("munchausen", [False, True])
@pytest.mark.slow
def test_quantiles_stay_finite_for_actions_that_the_classifier_rejects(munchausen):
    model = QRDQN("MlpPolicy", InfoMaskEnv, munchausen=munchausen, **SETTINGS).learn(4)
    parameters = model.get_parameters()
    parameters["policy"]["mask_params/output/bias"][:] = 10, 10, -10
    model.set_parameters(parameters)
    assert np.isfinite(model.q_values(ProbeEnv.points[0])).tolist() == [True, True, False]
    assert np.isfinite(model.return_quantiles(ProbeEnv.points[0])[1]).all()


def test_check_env_validates_masks():
    class ShortMaskEnv(InfoMaskEnv):
        def get_info(self):
            return {"action_mask": self.mask[:2]}

    with pytest.raises(EnvError, match="invalid action mask"):
        check_env(ShortMaskEnv(), warn=False)
