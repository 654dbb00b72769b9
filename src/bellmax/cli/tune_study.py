"""Implements `bellmax tune`: sets up the study and prints its progress."""

import math
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from bellmax.cli.assignments import format_assignments
from bellmax.cli.directories import get_default_directory
from bellmax.cli.options import format_command
from bellmax.cli.run_config import RunConfig
from bellmax.confidence_intervals import CONFIDENCE_LEVEL, compute_confidence_interval
from bellmax.errors import BellmaxError, DivergenceError
from bellmax.experiments.pool import ProcessPool
from bellmax.file_io import expand_path
from bellmax.inference.evaluation import DEFAULT_MAX_EPISODE_STEPS
from bellmax.tuning.default_spaces import make_default_space
from bellmax.tuning.search import BASELINE_TRIAL, run_search, validate_trials
from bellmax.tuning.space import SearchSpace, parse_search_space
from bellmax.tuning.study import BEST_CONFIG_FILE, TRIALS_FILE, Study, format_setting_value
from bellmax.tuning.trial import COMPLETE, DIVERGED, FAILED, Trial, TrialConfig
from bellmax.validation import MAX_COUNT, make_float_validator, make_optional

_DEFAULT_TRIALS = 30
_MIN_EPISODE_LIMIT = 1000


class StudyBudget(NamedTuple):
    trials: int | None
    minutes: float | None
    seeds: int
    fresh_seeds: int
    episodes: int
    max_episode_steps: int | None


def run_study(run_config: RunConfig, specs: dict[str, Any] | None, budget: StudyBudget, out: Path | None) -> None:
    """Search the space `specs` (None selects the algorithm's default), then validate the best trial."""
    minutes = make_optional(make_float_validator(0, exclude_low=True))("--minutes", budget.minutes)
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    max_trials = budget.trials or (MAX_COUNT if minutes else _DEFAULT_TRIALS)
    config, space = _prepare_search(run_config, specs, budget)
    first_seed = space.user_settings.seed or 0
    seeds = range(first_seed, first_seed + budget.seeds)
    fresh_seeds = range(seeds.stop, seeds.stop + budget.fresh_seeds)
    out = get_default_directory(f"{config.env}-{config.algo}-tune") if out is None else expand_path(out)
    job_count = max(max_trials, budget.fresh_seeds)

    with Study(out, config, space, budget.seeds) as study, ProcessPool(config.env, job_count) as pool:
        print(f"Tuning {config.algo} on {config.env} with {len(seeds)} x {config.steps:,} steps a trial, in {out}")
        print(_format_values(space.domains), flush=True)
        if study.trials:
            print(f"Resuming after {len(study.trials)} trials.", flush=True)
        try:
            run_search(pool, study, seeds, max_trials, deadline, lambda trial: _print_trial(study, trial))
            if (best := study.best_trial) is None:
                raise _make_no_result_error(study)
            print(f"Trial {best.number} is the best of {len(study.trials)}, which are all in {out / TRIALS_FILE}")
            print(_format_values(space.get_overrides(best.point)))
            print(f"On {len(fresh_seeds)} fresh seeds:", flush=True)
            validate_trials(pool, study, sorted({BASELINE_TRIAL, best.number}), fresh_seeds)
        except (KeyboardInterrupt, SystemExit):
            print(f"Stopped after {len(study.trials)} trials. Repeat the command to resume.")
            raise
        _print_validation(study, best.number, fresh_seeds)
    command = format_command("train", config.env, "--config", out / BEST_CONFIG_FILE)
    print(f"To train with trial {best.number}: {command}")


def _prepare_search(run: RunConfig, specs: dict | None, budget: StudyBudget) -> tuple[TrialConfig, SearchSpace]:
    """Construct the baseline agent, which validates and resolves the settings before any file is written."""
    shared_fields = run.env, run.env_kwargs, run.algo, run.policy, run.device, run.steps
    config = TrialConfig(*shared_fields, budget.episodes, budget.max_episode_steps)
    with config.open_agent(run.settings | {"seed": run.settings.get("seed") or 0}) as model:
        assert model.trainer.env_adapter is not None
        env_limit = model.trainer.env_adapter.max_episode_steps
    if config.max_episode_steps is None:  # otherwise a looping policy takes longer to evaluate than to train
        limit = min(max(config.steps // config.episodes, _MIN_EPISODE_LIMIT), DEFAULT_MAX_EPISODE_STEPS)
        config = config._replace(max_episode_steps=max(limit, env_limit))
    baseline = run.pinned, model.user_settings, model.settings
    return config, make_default_space(config.algo, *baseline) if specs is None else parse_search_space(specs, *baseline)


def _format_values(values: dict[str, Any]) -> str:
    return format_assignments({name: format_setting_value(value) for name, value in values.items()})


def _describe_failure(study: Study, trial: Trial) -> str:
    """Return the searched settings of a failed `trial`, as `--set` takes them, and its exception."""
    overrides = study.space.get_overrides(trial.point)
    settings = " ".join(f"{name}={format_setting_value(value)}" for name, value in overrides.items())
    return f"failed with {settings} ({trial.error})"


def _make_no_result_error(study: Study) -> BellmaxError:
    """Return the error for a `study` in which no trial is complete."""
    failed = [trial for _, trial in sorted(study.trials.items()) if trial.state == FAILED]
    if not failed:
        return DivergenceError("Every trial diverged. Retry with a lower learning_rate and another --out.")
    outcome = "failed or diverged" if study.has_results else "failed"
    return BellmaxError(
        f"Every trial {outcome}. Trial {failed[0].number} {_describe_failure(study, failed[0])}. "
        "For the traceback, run bellmax train with these settings."
    )


def _print_trial(study: Study, trial: Trial) -> None:
    outcome = DIVERGED if trial.score is None else f"{trial.score:.5g}"
    if trial.state == FAILED:
        outcome = _describe_failure(study, trial)
    elif trial.state not in (COMPLETE, DIVERGED):
        outcome += f", pruned after {len(trial.scores) or 0.5} seed{'s' * (len(trial.scores) != 1)}"
    name = f"trial {trial.number}{' (the starting settings)' * (trial.number == BASELINE_TRIAL)}"
    print(f"{name}: {outcome}, {trial.seconds:.1f} s{', the best so far' * (study.best_trial is trial)}", flush=True)


def _print_validation(study: Study, best_number: int, seeds: range) -> None:
    """Print the scores of the baseline and of trial `best_number` on the validation `seeds`, and their difference."""
    scores, capped = {}, 0
    for number in sorted({BASELINE_TRIAL, best_number}):
        results = study.get_validation_results(number)
        rows = [results[seed] for seed in seeds]
        scores[number] = values = [row["score"] for row in rows]
        capped += sum(row["capped"] for row in rows)
        texts = (FAILED if "error" in x else DIVERGED if x["score"] is None else f"{x['score']:.4g}" for x in rows)
        name = "the starting settings" if number == BASELINE_TRIAL else f"trial {number}"
        print(f"  {name}: {'no mean' if None in values else f'{fmean(values):.5g}'} ({', '.join(texts)})")
        for row in rows:
            if "error" in row:
                print(f"    seed {row['seed']}: {row['error']}")
    if capped:
        print(f"  {capped} episodes were truncated at {study.config.max_episode_steps:,} steps (--max-episode-steps).")
    before, after = scores[BASELINE_TRIAL], scores[best_number]
    print("No trial beat the starting settings." if best_number == BASELINE_TRIAL else describe_gain(before, after))


def describe_gain(before: list[Any], after: list[Any]) -> str:
    """Describe the paired difference `after - before` of per-seed scores. None marks a diverged or failed seed."""
    if None in before + after:
        best_failures, baseline_failures = after.count(None), before.count(None)
        return f"The best trial diverged or failed on {best_failures} seeds, and the baseline on {baseline_failures}."
    gain, low, high = compute_confidence_interval(np.subtract(after, before))
    finding = "Tuning helped" if low > 0 else "Keep the starting settings" if high < 0 else "No clear difference"
    return f"{finding}: the gain is {gain:+.4g} ({CONFIDENCE_LEVEL:.0%} confidence interval {low:+.4g} to {high:+.4g})."
