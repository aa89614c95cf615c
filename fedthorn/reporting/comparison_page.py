"""What the report of a comparison shows."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

from fedthorn.reporting.audit_page import audits_among
from fedthorn.reporting.charts import Chart, Line, chart
from fedthorn.reporting.comparison import UNPROTECTED, Comparison, Group
from fedthorn.reporting.comparison_sentences import comparison_headline
from fedthorn.reporting.ranking import Ranking, capitalized
from fedthorn.reporting.run_page import CURVES, curve, verdict_map
from fedthorn.reporting.run_sentences import protection
from fedthorn.runs.figures import FIGURE_NAMES

COLUMNS_PER_TABLE = 10
MAX_SCENARIOS_WITH_CURVES = 12
MAX_MAPS = 2
_HEADINGS = {
    "attack_success": "Attack success ↓",
    "attack_success_peak": "Peak ↓",
    "lifespan": "Lifespan ↓",
    "checked_attack_success": "Checked success ↓",
}


def comparison_page(comparison: Comparison, ranking: Ranking) -> dict[str, Any]:
    scenarios = comparison.scenarios
    per_table = COLUMNS_PER_TABLE // len(comparison.columns)
    shared = {
        key: value
        for key, value in comparison.runs[0].settings.items()
        if all(run.settings[key] == value for run in comparison.runs)
    }
    return {
        "title": f"Comparison of {len(comparison.runs)} runs",
        "sentences": comparison_headline(comparison),
        "ranking": ranking if ranking.columns and len(scenarios) > 1 else None,
        "columns": _headings(comparison),
        "tables": [
            _table(comparison, scenarios[at : at + per_table])
            for at in range(0, len(scenarios), per_table)
        ],
        "has_spread": any(len(group.runs) > 1 for group in comparison.groups),
        "sweeps": _sweeps(comparison),
        "curves": [
            (comparison.label(groups[0]), _curves(comparison, groups))
            for groups in scenarios[:MAX_SCENARIOS_WITH_CURVES]
        ],
        "curves_left_out": max(0, len(scenarios) - MAX_SCENARIOS_WITH_CURVES),
        "audits": audits_among(run.folder for run in comparison.runs if run.completed),
        "maps": _maps(comparison),
        "comparison": comparison,
        "config": shared,
    }


def _headings(comparison: Comparison) -> dict[str, str]:
    """What should be low comes first."""
    columns = comparison.columns
    others = sorted((key for key in columns if key not in _HEADINGS), key=lambda key: key == "ops")
    low = {key: heading for key, heading in _HEADINGS.items() if key in columns}
    return low | {key: f"{capitalized(columns[key])} ↑" for key in others}


def _titles(comparison: Comparison) -> dict[str, str]:
    titles = {key: capitalized(FIGURE_NAMES[key]) for key in comparison.figures} | CURVES
    return titles | {"odd_site_accuracy": f"{capitalized(comparison.figure_name)} at the odd site"}


def _table(comparison: Comparison, scenarios: Sequence[Sequence[Group]]) -> dict[str, Any]:
    """As in the paper: a row for each defense, and a group of columns for each scenario."""
    columns = [{protection(group.settings): group for group in groups} for groups in scenarios]
    return {
        "labels": [comparison.label(groups[0]) for groups in scenarios],
        "rows": {name: [c.get(name) for c in columns] for name in chain.from_iterable(columns)},
    }


def _curves(comparison: Comparison, groups: Sequence[Group]) -> list[Chart]:
    named = [(protection(g.settings), [r.records for r in g.runs if r.completed]) for g in groups]
    charts = (
        _chart(title, "round", [curve(name, runs, key) for name, runs in named])
        for key, title in _titles(comparison).items()
    )
    return list(filter(None, charts))


def _chart(title: str, x_label: str, lines: Sequence[Line]) -> Chart | None:
    """R² can lie below 0."""
    are_shares = all(min(values) >= 0 for line in lines for values in line.values)
    return chart(title, x_label, lines, shares=are_shares)


def _sweeps(comparison: Comparison) -> list[Chart]:
    """Final figures against each varied key, with a line for each setting of the other keys."""
    charts = []
    for key in comparison.keys:
        if key in (*UNPROTECTED, "attack"):
            continue
        series: dict[str, list[Group]] = defaultdict(list)
        for group in comparison.groups:
            others = (str(group.settings[other]) for other in comparison.keys if other != key)
            series[", ".join(others) or protection(group.settings)].append(group)
        for figure in ("attack_success", "attack_success_peak", *comparison.figures):
            lines = [_sweep_line(label, groups, key, figure) for label, groups in series.items()]
            title = _titles(comparison).get(figure, "Peak attack success")
            charts.append(_chart(title, key, lines))
    return list(filter(None, charts))


def _sweep_line(label: str, groups: Sequence[Group], key: str, figure: str) -> Line:
    measured = [group for group in groups if group.values(figure)]
    if not any(isinstance(group.settings[key], str) for group in groups):
        measured.sort(key=lambda group: group.settings[key])
    return Line(label, [g.settings[key] for g in measured], [g.values(figure) for g in measured])


def _maps(comparison: Comparison) -> list[tuple[str, dict[str, Any]]]:
    """A small comparison has room to show who was excluded. Otherwise each run's report does."""
    defended = [r for r in comparison.runs if r.completed and not r.is_control]
    return [
        (protection(run.settings), verdict_map(run.records, run.summary["attackers"]))
        for run in defended
        if len(defended) <= MAX_MAPS
    ]
