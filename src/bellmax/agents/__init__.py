"""The agent base classes: mutable objects with the Stable-Baselines3 interface."""
