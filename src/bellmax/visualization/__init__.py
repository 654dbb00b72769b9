"""Renders an agent's episodes with its Q-values."""
