"""Times `bellmax report` on synthetic runs of a million steps, generated from a trained template run."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from processes import COMMAND, measure_runtime, run_command

ROW_COUNT = 1000
# name: (run count, number of distinct settings, number of distinct envs)
CASES = {
    "seeds": (50, 1, 1),
    "groups": (50, 5, 1),
    "settings": (50, 50, 1),
    "suite": (50, 5, 5),
    "envs": (50, 1, 50),
    "many-seeds": (500, 1, 1),
    "many-settings": (500, 500, 1),
}


def make_runs(template, directory, run_count, n_settings, n_envs):
    rng, steps = np.random.default_rng(0), 1000 * np.arange(1, ROW_COUNT + 1)
    header, settings = (template / "metrics.csv").read_text().splitlines()[0], (template / "settings.toml").read_text()
    for index in range(run_count):
        variant, env = index % n_settings, index // n_settings % n_envs
        path = directory / f"env-{env}" / f"variant-{variant}" / f"seed-{index}"
        path.mkdir(parents=True)
        changes = {"env": f'"Env{env}-v0"', "steps": steps[-1], "seed": index, "gamma": 0.99 - variant / 10_000}
        unchanged_lines = [line for line in settings.splitlines() if line.partition(" ")[0] not in changes]
        (path / "settings.toml").write_text("\n".join([*(f"{k} = {v}" for k, v in changes.items()), *unchanged_lines]))
        shutil.copy(template / "distribution.json", path)
        learning_curve = 500 * (1 - np.exp(-steps / rng.uniform(1e5, 4e5)))
        counter_columns = {"steps": steps, "episodes": steps // 100, "seconds": steps / rng.uniform(2e4, 3e4)}
        columns = [
            counter_columns.get(name, learning_curve + rng.uniform(1, 50, ROW_COUNT)) for name in header.split(",")
        ]
        np.savetxt(path / "metrics.csv", np.transpose(columns), "%.7g", ",", header=header, comments="")


def measure_reports(options):
    """Seconds from process start to report distributional runs of 1,000 rows each. The best of the repeats."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_command(
            [COMMAND, "train", "CartPole-v1", "--algo", "c51", "--steps", 2000, "--out", directory / "template"]
        )
        for case in options.only or CASES:
            make_runs(directory / "template", directory / case, *CASES[case])
            report_path = directory / f"{case}.html"
            seconds = [
                measure_runtime([COMMAND, "report", directory / case, "--out", report_path])
                for _ in range(options.repeats)
            ]
            run_count, n_settings, n_envs = CASES[case]
            size = report_path.stat().st_size / 1e6
            print(f"{run_count} runs, {n_settings} settings, {n_envs} envs: {min(seconds):.1f} s, {size:.1f} MB")
