"""Compares one update with Stable-Baselines3's, from the same weights and rollout. The script is the peer's half."""

import itertools
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from cases import PLAIN_ON_POLICY
from processes import PEER_PYTHON, install_peers, run_command

TOLERANCE = 1e-5
_SHARED = {"n_steps": 128, "gae_lambda": 0.9, "ent_coef": 0.01, "seed": 0}
# With the whole rollout as the minibatch, the libraries' shuffles do not matter. Later epochs clip the ratio.
SETTINGS = {
    "PPO": _SHARED | {"learning_rate": 1e-3, "batch_size": 128, "n_epochs": 10, "clip_range": 0.02},
    "A2C": _SHARED | {"learning_rate": 7e-4},
}
_LOG_STD = {"Pendulum-v1": {"log_std_init": -2.0}}  # small, so that the env receives the samples unclipped
_LAYERS = {  # Bellmax's layer: the peer's
    "actor/hidden/hidden_0": "mlp_extractor.policy_net.0",
    "actor/hidden/hidden_1": "mlp_extractor.policy_net.2",
    "actor/output": "action_net",
    "critic/hidden/hidden_0": "mlp_extractor.value_net.0",
    "critic/hidden/hidden_1": "mlp_extractor.value_net.2",
    "critic/output": "value_net",
}


class ActionRecorder(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def reset(self, **_):
        return self.env.reset(seed=len(self.actions))

    def action(self, action):
        self.actions.append(np.array(action))
        return action


def make_env(env_id):
    """Return an env with both terminations and truncations, and with continuous actions in [-1, 1]."""
    env = gym.make(env_id, max_episode_steps=20)
    is_continuous = isinstance(env.action_space, gym.spaces.Box)
    return ActionRecorder(gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)) if is_continuous else env)


def get_peer_weights(model):
    """Return a Bellmax model's weights under the peer's names and in its layout."""
    from flax.traverse_util import flatten_dict

    params = flatten_dict(model.trainer.get_snapshot().learner.policy.params, sep="/")
    weights = {"log_std": params["actor/log_std"]} if "actor/log_std" in params else {}
    for layer, name in _LAYERS.items():
        weights |= {f"{name}.weight": params[f"{layer}/kernel"].T, f"{name}.bias": params[f"{layer}/bias"]}
    return {name: np.array(array) for name, array in weights.items()}


def check_parity(options):
    """The largest difference in any weight after one update of PPO and of A2C, against Stable-Baselines3."""
    import bellmax

    install_peers()
    for algo, env_id in itertools.product(SETTINGS, ("CartPole-v1", "Pendulum-v1")):
        env, settings = make_env(env_id), SETTINGS[algo] | PLAIN_ON_POLICY
        model = getattr(bellmax, algo)("MlpPolicy", env, policy_kwargs=_LOG_STD.get(env_id), **settings)
        before, after = get_peer_weights(model), get_peer_weights(model.learn(settings["n_steps"]))
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, "weights.npz")
            np.savez(file, actions=env.actions, **before)
            run_command([PEER_PYTHON, __file__, algo, env_id, file])
            expected = dict(np.load(file))
        change, error = (max(np.abs(after[name] - other[name]).max() for name in after) for other in (before, expected))
        print(
            f"{algo} on {env_id}: the update changes a weight by {change:.1e}, and the libraries differ by {error:.1e}"
        )
        if error > TOLERANCE:
            sys.exit(f"The difference exceeds {TOLERANCE}.")


def update_peer(algo, env_id, file):
    """Replace the weights in `file` by those after the peer's update on the actions in `file`."""
    import stable_baselines3
    import torch

    weights = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    actions = iter(weights.pop("actions")[:, None])
    model = getattr(stable_baselines3, algo)("MlpPolicy", make_env(env_id), **SETTINGS[algo])
    model.policy.load_state_dict(weights)

    def replay_action(obs):
        action = next(actions)
        return action, *model.policy.evaluate_actions(obs, action)[:2]

    model.policy.forward = replay_action
    model.learn(SETTINGS[algo]["n_steps"])
    np.savez(file, **{name: tensor.numpy() for name, tensor in model.policy.state_dict().items()})


if __name__ == "__main__":
    update_peer(*sys.argv[1:])
