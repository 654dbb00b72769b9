"""The public policy names, which also have the `load` method of Stable-Baselines3's policy classes."""

from typing import Any

from bellmax.algorithms.registry import load


class PolicyName(str):
    """A policy name that also has the `load` method of a Stable-Baselines3 policy class."""

    def load(self, path: Any, device: str = "auto") -> Any:
        """Load a file from `model.policy.save`.

        Args:
            path: The model file, with or without its `.safetensors` suffix.
            device: "auto", "cpu", or a JAX device such as "cuda:0".

        Returns:
            The complete agent.
        """
        return load(path, device=device)


MlpPolicy = PolicyName("MlpPolicy")
CnnPolicy = PolicyName("CnnPolicy")
MultiInputPolicy = PolicyName("MultiInputPolicy")
