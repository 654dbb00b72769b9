"""Workloads shared by all libraries, as Stable-Baselines3 keyword arguments."""

_SHARED = {
    "learning_rate": 1e-4,
    "learning_starts": 256,
    "buffer_size": 100_000,
    "gamma": 0.99,
    "exploration_initial_eps": 0.05,  # constant, so that the network selects 95% of the actions from the start
    "exploration_final_eps": 0.05,
}
SMALL = _SHARED | {
    "policy_kwargs": {"net_arch": [64, 64]},
    "batch_size": 32,
    "train_freq": 4,
    "gradient_steps": 1,
    "target_update_interval": 1000,
}
ZOO = _SHARED | {
    "policy_kwargs": {"net_arch": [256, 256]},
    "batch_size": 64,
    "train_freq": 256,
    "gradient_steps": 128,
    "target_update_interval": 10,
}
ATARI = SMALL | {"policy_kwargs": {}}  # the Nature network
QRDQN = SMALL | {"policy_kwargs": {"net_arch": [64, 64], "n_quantiles": 200}, "max_grad_norm": None}
RAINBOW = SMALL | {
    "policy_kwargs": {"net_arch": [128, 128]},
    "batch_size": 64,
    "exploration_initial_eps": 0.0,
    "exploration_final_eps": 0.0,
    "n_steps": 3,
    "n_atoms": 51,
    "v_min": 0.0,
    "v_max": 100.0,
    "noise_sigma": 0.5,
    "priority_alpha": 0.5,
    "priority_beta": 0.4,
}

DDPG = {
    "policy_kwargs": {"net_arch": [256, 256]},
    "learning_rate": 1e-3,
    "learning_starts": 256,
    "buffer_size": 100_000,
    "batch_size": 256,
    "tau": 0.005,
    "train_freq": 1,
    "gradient_steps": 1,
}

# The defaults of Stable-Baselines3 and sb3-contrib.
_ON_POLICY = {"policy_kwargs": {"net_arch": [64, 64]}, "gamma": 0.99}
PPO = _ON_POLICY | {"algo": "PPO", "learning_rate": 3e-4, "n_steps": 2048, "batch_size": 64, "n_epochs": 10}
A2C = _ON_POLICY | {"algo": "A2C", "learning_rate": 7e-4, "n_steps": 5}
TRPO = _ON_POLICY | {"algo": "TRPO", "learning_rate": 1e-3, "n_steps": 2048, "batch_size": 128, "n_critic_updates": 10}
ON_POLICY_ALGOS = "PPO", "A2C", "TRPO"

# Disables Bellmax's default extensions, which the peers lack.
NO_EXTRAS = {"layer_norm": False, "normalize_observations": False, "normalize_rewards": False}
PLAIN_DQN = NO_EXTRAS | {"double": False, "dueling": False, "n_steps": 1, "loss": "huber"}
PLAIN_ACTOR_CRITIC = NO_EXTRAS | {"n_steps": 1}
PLAIN_ON_POLICY = NO_EXTRAS | {"n_envs": 1}

WARM_UP_STEPS = 1024
SHORT_WARM_UP_STEPS = 384  # for Atari and actor-critics, whose steps are slow
# name: (env, settings, timed steps, peers, target ratio). The lower targets are compute-bound: on Zen 3, matrix
# products take 385 of 590 us in "zoo" and 4.0 of 4.5 ms in "ddpg", and convolutions take 26 of 42 ms in "atari".
THROUGHPUT = {
    "small": ("CartPole-v1", SMALL, 10_240, ("sb3", "sbx"), 8),
    "own env": ("own_env:Thermostat-v0", SMALL, 10_240, ("sb3", "sbx"), 5),
    "zoo": ("CartPole-v1", ZOO, 10_240, ("sb3", "sbx"), 2),
    "rainbow": ("CartPole-v1", RAINBOW, 3072, ("tianshou",), 4),
    "qrdqn": ("CartPole-v1", QRDQN, 4096, ("sb3",), 3),
    "atari": ("BreakoutNoFrameskip-v4", ATARI, 1024, ("sb3",), 2.5),
    "ddpg": ("Pendulum-v1", DDPG | {"algo": "DDPG", "noise": 0.1}, 1024, ("sb3", "sbx"), 2),
    "td3": ("Pendulum-v1", DDPG | {"algo": "TD3", "noise": 0.1}, 1024, ("sb3", "sbx"), 2),
    "sac": ("Pendulum-v1", DDPG | {"algo": "SAC"}, 1024, ("sb3", "sbx"), 2),
    "ppo": ("own_env:Thermostat-v0", PPO, 8192, ("sb3", "sbx"), 10),
    "a2c": ("own_env:Thermostat-v0", A2C, 8000, ("sb3",), 10),
    "trpo": ("own_env:Thermostat-v0", TRPO, 8192, ("sb3",), 6),
    "ppo mujoco": ("Walker2d-v5", PPO, 8192, ("sb3", "sbx"), 4),
}

THRESHOLDS = {
    "CartPole-v1": 475,
    "own_env:ScaledCartPole-v0": 30 * 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -110,
    "LunarLander-v3": 200,
    "Taxi-v4": 7,
    "Pendulum-v1": -170,
    "MountainCarContinuous-v0": 90,
    "LunarLanderContinuous-v3": 200,
    "HalfCheetah-v5": 6000,
    "Hopper-v5": 3000,
}
PPO_THRESHOLDS = {env: THRESHOLDS[env] for env in ("CartPole-v1", "Acrobot-v1", "LunarLander-v3")}
PPO_THRESHOLDS |= {"Pendulum-v1": -200, "Hopper-v5": 2400, "Walker2d-v5": 3000}

_ZOO_COLUMNS = (
    "learning_rate",
    "batch_size",
    "buffer_size",
    "learning_starts",
    "gamma",
    "target_update_interval",
    "train_freq",
    "gradient_steps",
    "exploration_fraction",
    "exploration_final_eps",
)
# Steps and settings from hyperparams/dqn.yml of RL Baselines3 Zoo (DLR-RM/rl-baselines3-zoo).
RL_ZOO = {
    env: (steps, dict(zip(_ZOO_COLUMNS, row, strict=True), policy_kwargs={"net_arch": [256, 256]}))
    for env, (steps, *row) in {
        "CartPole-v1": (50_000, 2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04),
        "Acrobot-v1": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1),
        "MountainCar-v0": (120_000, 4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07),
        "LunarLander-v3": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1),
    }.items()
}
# From hyperparams/ddpg.yml and td3.yml of the same repository.
_ZOO_ACTOR_CRITIC = DDPG | {"policy_kwargs": {"net_arch": [400, 300]}, "learning_starts": 10_000, "noise": 0.1}
RL_ZOO["Pendulum-v1"] = 20_000, _ZOO_ACTOR_CRITIC | {"algo": "DDPG", "gamma": 0.98, "buffer_size": 200_000}
RL_ZOO_MUJOCO = _ZOO_ACTOR_CRITIC | {"algo": "TD3", "buffer_size": 1_000_000}
RL_ZOO_ATARI_STEPS = 10_000_000
RL_ZOO_ATARI = dict(zip(_ZOO_COLUMNS, (1e-4, 32, 100_000, 100_000, 0.99, 1000, 4, 1, 0.1, 0.01), strict=True))
