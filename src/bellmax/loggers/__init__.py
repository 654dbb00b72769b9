"""The Stable-Baselines3 logger, TensorBoard event files, and the evaluation archive."""
