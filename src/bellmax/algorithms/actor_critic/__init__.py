"""DDPG, TD3, SAC, TQC and CrossQ."""
