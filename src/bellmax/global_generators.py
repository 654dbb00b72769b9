"""Seeds Python's and NumPy's global random generators, which some envs use. Workers import this without JAX."""

import random

import numpy as np


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
