"""The evaluation protocol of an Atari game, and its human-normalized score.

atari_scores.csv has the 57 games of Mnih et al. 2015 and Wang et al. 2016, as listed in DeepMind's
DQN Zoo (google-deepmind/dqn_zoo, Apache-2.0). They were measured with no-op starts and a limit of 108,000 frames.
"""

import csv
import functools
from importlib.resources import files
from typing import NamedTuple


@functools.cache
def load_baseline_scores() -> dict[str, tuple[float, float]]:
    """Return a mapping from the ROM name to (random score, human score)."""
    rows = csv.DictReader(files("bellmax.envs").joinpath("atari_scores.csv").read_text("utf-8").splitlines())
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}


class AtariGameSpec(NamedTuple):
    """The arguments of `make_atari` that affect a game's score."""

    rom: str
    sticky_probability: float
    noop_max: int
    fire: bool
    full_action_space: bool
    max_frames: int
    frame_skip: int = 4

    @property
    def protocol(self) -> str:
        clauses = [
            "raw scores of whole games",
            f"sticky actions {self.sticky_probability:g}" if self.sticky_probability else "no sticky actions",
            f"up to {self.noop_max} no-ops at the start" if self.noop_max else "no no-ops",
            "FIRE at each new life" if self.fire else "no automatic FIRE",
            "all 18 actions" if self.full_action_space else "the game's own actions",
            f"at most {self.max_frames:,} frames",
            *([f"a frame skip of {self.frame_skip}"] if self.frame_skip != 4 else []),
        ]
        return ", ".join(clauses)

    def normalize_score(self, score: float | None) -> float | None:
        """Return (score - random) / (human - random), or None if `score` is None or the game has no baselines."""
        if score is None or self.rom not in load_baseline_scores():
            return None
        random, human = load_baseline_scores()[self.rom]
        return (score - random) / (human - random)
