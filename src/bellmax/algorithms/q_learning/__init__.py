"""DQN and its extensions, PQN and NFQ."""
