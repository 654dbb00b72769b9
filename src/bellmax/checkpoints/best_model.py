"""Saves the best model with its score in the file header, so that both are written atomically."""

from pathlib import Path
from typing import Any, NamedTuple

from bellmax.checkpoints import model_file

BEST_MODEL_FILE = f"best_model{model_file.SUFFIX}"
RUN_SCORE_KEY = "run_score"  # a header key also identifies the writer of the file
CALLBACK_SCORE_KEY = "callback_score"


class ModelScore(NamedTuple):
    metric: str
    samples: list[float]  # samples with the same index are from the same seeds

    def is_at_least(self, other: "ModelScore") -> bool:
        """Compare only the samples that both scores have, so that both sums cover the same seeds."""
        count = min(len(self.samples), len(other.samples))
        return sum(self.samples[:count]) >= sum(other.samples[:count])


def save_best_model(model: Any, path: Path, key: str, score: ModelScore) -> None:
    metadata, arrays = model.serialize_model()
    model_file.write_file(path, metadata | {key: score._asdict()}, arrays)


def read_best_score(path: Path, key: str) -> ModelScore | None:
    """Return the score stored under `key`, or None if the file is missing, unreadable or from another writer."""
    try:
        stored = model_file.read_description(path)[key]
        return ModelScore(str(stored["metric"]), [float(sample) for sample in stored["samples"]])
    except (KeyError, TypeError, ValueError):
        return None
