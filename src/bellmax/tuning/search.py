"""Schedules a study's jobs on the process pool: first the trials, then the validation seeds."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bellmax.experiments.pool import Job, ProcessPool
from bellmax.tuning.sampling import suggest_point
from bellmax.tuning.study import Study
from bellmax.tuning.trial import FAILED, Trial, run_trial, run_validation_seed

BASELINE_TRIAL = 0  # the trial with the starting settings
_MIN_TRIALS_FOR_PRUNING = 4


def run_search(
    pool: ProcessPool, study: Study, seeds: range, max_trials: int, deadline: float, on_trial: Callable[[Trial], None]
) -> None:
    """Run trials until `study` has `max_trials`, its space is exhausted, or `time.monotonic()` passes `deadline`."""
    running: dict[int, Trial] = {}

    def record_result(trial: Trial, start_time: float, get_result: Callable[[], Trial]) -> None:
        try:
            trial = get_result()
        except Exception as error:
            seconds = round(time.monotonic() - start_time, 2)
            trial = Trial(trial.number, trial.point, FAILED, seconds=seconds, error=_format_error(error))
        del running[trial.number]
        study.add_trial(trial)
        on_trial(trial)

    def iter_jobs() -> Iterator[Job]:
        for number in itertools.filterfalse(study.trials.__contains__, itertools.count()):
            point: dict[str, Any] | None = study.space.get_baseline_point()
            if number != BASELINE_TRIAL:
                if len(study.trials) + len(running) >= max_trials or time.monotonic() >= deadline:
                    return
                point = suggest_point(study.space, [*study.trials.values(), *running.values()], (seeds[0], number))
            if point is None:
                return
            trial = running[number] = Trial(number, point)
            marks = [] if number == BASELINE_TRIAL else [other.marks for other in study.trials.values()]
            thresholds = compute_pruning_thresholds(marks)
            work = partial(run_trial, study.config, trial, _get_trial_settings(study, trial), seeds, thresholds)
            yield Job(work, partial(record_result, trial, time.monotonic()))

    pool.run_jobs(iter_jobs())


def _format_error(error: Exception) -> str:
    """Return the type and the message of `error` as one line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


def compute_pruning_thresholds(marks: list[list[float]]) -> list[float]:
    """Return the pruning threshold of each stage, from the intermediate scores `marks[trial][stage]`.

    It is the median of the trials that reached the stage, or the lower quartile at the noisier halfway stage 0.
    """
    thresholds = []
    for stage in itertools.count():
        reached = [scores[stage] for scores in marks if stage < len(scores)]
        if len(reached) < _MIN_TRIALS_FOR_PRUNING:
            break
        thresholds.append(float(np.quantile(reached, 0.5 if stage else 0.25, method="lower")))
    return thresholds


def validate_trials(pool: ProcessPool, study: Study, numbers: list[int], seeds: range) -> None:
    """Evaluate the trials `numbers` on held-out `seeds`, which avoids the selection bias of the search."""

    def record_result(number: int, seed: int, get_result: Callable[[], dict[str, Any]]) -> None:
        try:
            row = get_result()
        except Exception as error:
            row = {"score": None, "capped": 0, "error": _format_error(error)}
        study.add_validation_result(number, {"seed": seed} | row)

    def iter_jobs() -> Iterator[Job]:
        for number in numbers:
            settings = _get_trial_settings(study, study.trials[number])
            for seed in sorted(set(seeds) - set(study.get_validation_results(number))):
                work = partial(run_validation_seed, study.config, settings | {"seed": seed})
                yield Job(work, partial(record_result, number, seed))

    pool.run_jobs(iter_jobs())


def _get_trial_settings(study: Study, trial: Trial) -> dict[str, Any]:
    return dataclasses.asdict(study.space.make_settings({} if trial.number == BASELINE_TRIAL else trial.point))
