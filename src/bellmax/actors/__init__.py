"""Action selection during training: the Actor interface, epsilon-greedy and action noise."""
