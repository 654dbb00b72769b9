"""Renders the report's HTML page."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple
from xml.etree.ElementTree import Element

from bellmax.confidence_intervals import CONFIDENCE_LEVEL
from bellmax.generated_files import FILE_MARKER
from bellmax.reports.comparison import Comparison, CrossEnvComparison, Improvement
from bellmax.reports.diagnosis import FAILURE_CATEGORIES, INSUFFICIENT_DATA, Diagnosis, format_number
from bellmax.reports.figures import MAX_COLORED_GROUPS, Chart
from bellmax.reports.groups import RunGroup, find_differing_settings
from bellmax.reports.markup import make_element, make_table, serialize_document
from bellmax.reports.policy_diagnosis import diagnose_policy_updates
from bellmax.reports.records import RunRecord, ScoreColumns

_MAX_FINDINGS = 20
_MIN_RELIABLE_SEEDS = 10
_INTERVAL_HEADER = f"{CONFIDENCE_LEVEL:.0%} interval"


class EnvSection(NamedTuple):
    env: str
    ranked: list[RunGroup]
    comparison: Comparison
    charts: list[Chart]
    has_one_chart: bool  # only the first chart is rendered


def list_findings(diagnoses: Mapping[RunRecord, Diagnosis]) -> list[str]:
    """Return one line for each problem of each run, most severe failures first, followed by summary lines."""
    failed = [run for category in FAILURE_CATEGORIES for run in diagnoses if diagnoses[run].category == category]
    runs = dict.fromkeys([*failed, *diagnoses])
    lines = [f"{run.path} {problem.text}" for run in runs for problem in _list_problems(run, diagnoses[run])]
    if len(lines) > _MAX_FINDINGS:
        lines[_MAX_FINDINGS:] = [f"The table of runs has {len(lines) - _MAX_FINDINGS:,} more like these."]
    undiagnosed = sum(diagnosis == INSUFFICIENT_DATA for diagnosis in diagnoses.values())
    if not lines and undiagnosed < len(diagnoses):
        lines.append("No run shows signs of diverging, collapsing or failing to improve.")
    if undiagnosed:
        lines.append(f"{_format_count(undiagnosed, 'run')} logged too few returns to judge.")
    if unclear := sum(diagnosis.category == "unclear" for diagnosis in diagnoses.values()):
        lines.append(f"{_format_count(unclear, 'run')} had no significant gain.")
    if count := sum(run.is_unfinished for run in diagnoses):
        lines.append(f"{_format_count(count, 'run')} stopped early or had not ended yet. The last score is used.")
    return lines


def _list_problems(run: RunRecord, verdict: Diagnosis) -> list[Diagnosis]:
    return [verdict] * (verdict.category in FAILURE_CATEGORIES) + diagnose_policy_updates(run, verdict)


def render_page(
    sections: Sequence[EnvSection], cross_env: CrossEnvComparison | None, diagnoses: Mapping[RunRecord, Diagnosis]
) -> bytes:
    groups = [group for section in sections for group in section.ranked]
    head = make_element(
        "head",
        make_element("meta", charset="utf-8"),
        make_element("meta", name="generator", content=FILE_MARKER),
        make_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        make_element("title", "Bellmax report"),
        make_element("link", rel="icon", href="data:,"),
        make_element("style", files("bellmax.reports").joinpath("page.css").read_text("utf-8")),
    )
    counts = map(_format_count, map(len, (diagnoses, groups, sections)), ("run", "group", "env"))
    body = make_element(
        "body",
        make_element("h1", "Bellmax report"),
        _make_note("{} in {}, on {}. The runs of a group differ only in their seeds.".format(*counts)),
        make_element("ul", *(make_element("li", line) for line in list_findings(diagnoses))),
        *(_render_cross_env_section(cross_env) if cross_env else ()),
        *(element for section in sections for element in _render_env_section(section)),
        make_element("h2", "Runs"),
        _make_runs_table(groups, diagnoses),
    )
    return serialize_document(make_element("html", head, body, lang="en"))


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _make_note(text: str) -> Element:
    return make_element("p", text, class_="note")


def _render_cross_env_section(cross_env: CrossEnvComparison) -> Iterator[Element]:
    yield make_element("h2", "Across envs")
    yield _make_note(f"Over {', '.join(cross_env.envs)}. Returns are normalized: {cross_env.scale}.")
    yield from _render_scores(cross_env.comparison, "Method", "Normalized return")
    yield from _render_improvements(cross_env.comparison)


def _render_scores(comparison: Comparison, name_header: str, score_header: str) -> Iterator[Element]:
    if not comparison.scores:
        return
    rows = []
    for name, run_count, iqm, has_interval in comparison.scores:
        value, low, high = map(format_number, iqm)
        rows.append((name, f"{run_count:,}", value, f"{low} to {high}" if has_interval else "one seed"))
    yield make_table((name_header, "Runs", score_header, _INTERVAL_HEADER), rows)
    if any(score.has_interval for score in comparison.scores):
        yield _make_note(
            "Numbers and thick lines are interquartile means over seeds, with bootstrap intervals. "
            f"With fewer than about {_MIN_RELIABLE_SEEDS} seeds, such intervals are too narrow."
        )


def _render_improvements(comparison: Comparison) -> Iterator[Element]:
    if comparison.improvements:
        yield make_element("h3", "Probability of improvement")
        header = "A run of", "Beats one of", "Probability", _INTERVAL_HEADER, "Difference"
        yield make_table(header, map(_format_improvement, comparison.improvements))


def _format_improvement(improvement: Improvement) -> tuple[str, ...]:
    better, worse, (probability, low, high), has_enough_seeds = improvement
    result = (
        "too few seeds to tell" if not has_enough_seeds else "not significant" if low <= 0.5 <= high else "significant"
    )
    return better, worse, f"{probability:.0%}", f"{low:.0%} to {high:.0%}", result


def _render_env_section(section: EnvSection) -> Iterator[Element]:
    yield make_element("h2", section.env)
    yield from _render_scores(section.comparison, "Group", f"Final {section.ranked[0].score_columns.label}")
    if section.comparison.scores:
        yield _make_note(_describe_ranking(section.ranked))
    yield make_element("div", *map(_make_figure, section.charts), class_="figures")
    if notes := list(_iter_figure_notes(section)):
        yield _make_note(" ".join(notes))
    yield from _render_improvements(section.comparison)
    if len(section.ranked) > 1:
        yield make_element("h3", "Settings that differ")
        yield _make_settings_table(section.ranked)


def _describe_ranking(groups: Sequence[RunGroup]) -> str:
    """State which score ranks the runs of one env."""
    columns = groups[0].score_columns
    runs = [run for group in groups for run in group.runs if len(run.get_scores(columns))]
    unevaluated_count = sum(run.get_last_value(columns.greedy) is None for run in runs)
    training = f"the training {columns.label}, which includes exploration and lags behind the policy"
    if unevaluated_count == len(runs):
        return f"No run has a greedy evaluation, so the runs are ranked by {training}."
    text = "The runs are ranked by their last greedy evaluation."
    if unevaluated_count:
        text += f" For {_format_count(unevaluated_count, 'run')} without one, the score is {training}."
    if capped_count := sum(bool(run.get_last_value("eval_capped")) for run in runs):
        text += f" In {_format_count(capped_count, 'run')}, it includes episodes that were truncated before their end."
    return text


def _make_figure(chart: Chart) -> Element:
    source = "data:image/png;base64," + base64.b64encode(chart.png).decode()
    image = make_element("img", src=source, alt=f"Figure: {chart.name}")
    return make_element("figure", image, make_element("figcaption", chart.caption))


def _iter_figure_notes(section: EnvSection) -> Iterator[str]:
    runs = [run for group in section.ranked for run in group.runs]
    if any(len(group.runs) > 1 for group in section.ranked):
        yield "Thin lines are single seeds. A line is dotted where some of its seeds have ended."
    if len(section.ranked) > MAX_COLORED_GROUPS:
        yield f"The best {MAX_COLORED_GROUPS} groups are in color."
    if section.has_one_chart:
        yield "For this env's other figures, report fewer envs at a time."
        return
    if missing_count := sum("q_mean" in run.columns and run.get_last_value("q_predicted") is None for run in runs):
        yield (
            f"{_format_count(missing_count, 'run')} logged no predicted Q, which requires a replay buffer, "
            "2,000 steps, and a version of Bellmax that logs it."
        )
    if missing_count := sum(bool(run.settings.get("distribution")) and run.distribution is None for run in runs):
        yield f"{_format_count(missing_count, 'distributional run')} saved no distribution."
    if any(run.settings.get("soft") for run in runs):
        yield "With soft=True, as in SAC, Q includes the entropy bonus, and the realized return does not."


def _make_settings_table(groups: Sequence[RunGroup]) -> Element:
    names = find_differing_settings(groups)
    if not names:
        return _make_note("None: these groups repeat the same settings and seeds.")
    cells = [[str(group.settings.get(name, "-")) for name in names] for group in groups]
    if len(groups) > len(names):
        return make_table(["Group", *names], [[group.name, *row] for group, row in zip(groups, cells, strict=True)])
    return make_table(["Setting", *(group.name for group in groups)], zip(names, *cells, strict=True))


def _make_runs_table(groups: Sequence[RunGroup], diagnoses: Mapping[RunRecord, Diagnosis]) -> Element:
    def make_row(run: RunRecord, columns: ScoreColumns) -> list[Element | str]:
        diagnosis, evaluations = diagnoses[run], run.get_values(columns.greedy)
        steps = f"{run.steps:,.0f}" + f" of {run.get_numeric_setting('steps', 0):,.0f}" * run.is_unfinished
        changed = [name for name in run.changed if name != "steps"]
        problems = _list_problems(run, diagnosis)
        categories = ", ".join(dict.fromkeys(item.category for item in (diagnosis, *problems)))
        details = " ".join(problem.text for problem in problems)
        return [
            str(run.path),
            make_element("span", categories, class_="trouble" * bool(problems), title=details),
            format_number(run.get_last_value(columns.greedy)),
            format_number(evaluations.max() if len(evaluations) else None),
            format_number(run.get_last_value(columns.training)),
            steps,
            format_number(run.get_last_value("seconds")),
            str(run.seed),
            f"resumed with another {', '.join(changed)}" * bool(changed),
        ]

    header = "Run", "Verdict", "Last evaluation", "Best evaluation", "Training score", "Steps", "Seconds", "Seed", ""
    return make_table(header, (make_row(run, group.score_columns) for group in groups for run in group.runs))
