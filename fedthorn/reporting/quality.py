"""How good a run's model is, for a reader who knows none of the measures."""

import math

from fedthorn.reporting.blocks import Block, details, note, table, text, warnings
from fedthorn.reporting.cautions import (
    ABOVE_CHANCE,
    chance_level,
    class_name,
    counted,
    near_chance,
)
from fedthorn.reporting.run_facts import RunFacts
from fedthorn.reporting.site_figures import site_table
from fedthorn.reporting.thresholds import threshold_blocks
from fedthorn.runs.figures import APP_METRICS
from fedthorn.runs.formats import Record
from fedthorn.runs.local_paths import has_own_data

MAX_APP_METRICS = 24
MAX_CLASSES = 12
# The name, format and meaning of each figure.
MEASURES = {
    "accuracy": ("Accuracy", ".1%", "The share of answers that are right."),
    "balanced_accuracy": (
        "Balanced accuracy",
        ".1%",
        "The same, if all answers were equally common.",
    ),
    "auc": ("AUC", ".3f", "How well it ranks the cases: 1 is perfect, and 0.5 is chance."),
    "average_precision": (
        *("Average precision", ".3f"),
        "How many of the cases that it flags are real, over all thresholds: 1 is perfect.",
    ),
    "f1": ("F1 score", ".3f", "It is 1 if no case is missed and none is flagged wrongly."),
    "mae": ("Mean absolute error", ",.5g", "How far off it is on average, in the answer's units."),
    "r2": ("R²", ".3f", "The share of the variation that it explains: 1 is all, and 0 is none."),
}
# Where the summary has the figure of a model that knows nothing, and what that model does.
_BASELINES = {
    "accuracy": ("majority_share", "Always giving the commonest class gets"),
    "average_precision": ("baseline_average_precision", "Guessing gets"),
    "mae": ("baseline_mae", "Always giving the median is off by"),
}
_ALONE = "“Alone” is a model of that site's data only. Brackets hold 95% intervals."
# A site is poorly served if its accuracy, on enough examples, lies this far below the overall one.
POORLY_SERVED, ENOUGH_EXAMPLES = 0.15, 20
_SECOND_OPINION = "In use, a safeguard called the second opinion overrules some of its answers."


def only_guesses(summary: Record) -> bool:
    if (r2 := summary.get("r2")) is not None:
        return bool(r2 < ABOVE_CHANCE)
    if (guess := summary.get("baseline_average_precision")) and summary["accuracy"] is None:
        return bool((summary.get("average_precision") or 0) < guess * (1 + ABOVE_CHANCE))
    return chance_level(summary) is not None


def mostly_missed(run: RunFacts) -> list[str]:
    """The classes that the answers in use get wrong more often than right, worst first."""
    recalls = _checked(run).get("recalls") or run.summary["recalls"] or ()
    low = sorted((r, at) for at, r in enumerate(recalls) if r is not None and r < 0.5)
    return [f"{1 - recall:.0%} of “{class_name(run.summary, at)}”" for recall, at in low]


def mostly_false_alarms(run: RunFacts) -> list[str]:
    """The rare classes that the default answers give wrongly more often than rightly."""
    tables = _checked(run).get("thresholds") or run.summary.get("thresholds") or {}
    return [
        f"{1 - row['precision']:.0%} for “{name}”"
        for name, rows in tables.items()
        for row in rows
        if row["threshold"] is None and row["precision"] is not None and row["precision"] < 0.5
    ]


def poorly_served(run: RunFacts) -> list[str]:
    """The sites at which the model does far worse than overall, worst first."""
    overall = run.summary["accuracy"]
    sites = run.summary.get("sites", {}) if run.party == "site" and overall else {}
    low = sorted(
        (own, site)
        for site, entry in sites.items()
        if (own := entry.get("accuracy")) is not None
        and entry["examples"] >= ENOUGH_EXAMPLES
        and own < overall - POORLY_SERVED
    )
    return [f"{own:.1%} at {run.name(site)}" for own, site in low]


def quality(run: RunFacts) -> list[Block]:
    if not (figures := quality_table(run)).rows:
        who = "Your app reported no figures" if run.is_own_app else "It was not measured"
        return [text(f"{who}, so nothing is known of how good it is overall."), *_at_each_site(run)]
    if run.is_own_app:
        return [text("These are the latest figures that your app reported."), figures]
    return [
        text(*_measured_on(run), _SECOND_OPINION if len(figures.columns) > 3 else None),
        figures,
        text(_by_class(run)),
        *warnings([near_chance(run.summary)]),
        *threshold_blocks(run.summary),
        *_at_each_site(run),
    ]


def quality_table(run: RunFacts) -> Block:
    summary = run.summary
    if run.is_own_app:
        reported = [
            (name, "not finite" if value is None else f"{value:.4g}", source)
            for key, source in APP_METRICS.items()
            for name, value in summary.get(key, {}).items()
            if not isinstance(value, list)
        ]
        return table(("Figure", "Value", "Measured by"), reported[:MAX_APP_METRICS])
    checked = _checked(run)
    has_checked = any(checked.get(key) is not None for key in MEASURES)
    rows = []
    for key, (name, form, meaning) in MEASURES.items():
        if summary.get(key) is None:
            continue
        if run.target == "response":
            meaning = "The share of a response's words that it predicts from those before them."
        elif key in _BASELINES and (guess := summary.get(_BASELINES[key][0])) is not None:
            meaning += f" {_BASELINES[key][1]} {guess:{form}}."
        values = [summary[key], *[checked.get(key)] * has_checked]
        rows.append([name, *("" if v is None else f"{v:{form}}" for v in values), meaning])
    columns = ["Without the second opinion", "With it"] if has_checked else ["Value"]
    return table(["Figure", *columns, "What it means"], rows)


def _checked(run: RunFacts) -> Record:
    """A site's own copy measured its checked answers on other examples than the model's."""
    return {} if run.opinion.get("private") else run.opinion


def _at_each_site(run: RunFacts) -> list[Block]:
    """Made-up clients' figures tell a reader nothing, unless they also trained alone."""
    is_wanted = run.party == "site" or run.settings.get("site-baselines")
    if not (is_wanted and (sites := site_table(run.summary))):
        return []
    explained = note(
        "These figures are without the second opinion." if run.opinion else None,
        "Each is the site's own claim, which the server cannot check." if run.is_deployed else None,
        _ALONE if "Alone" in sites["columns"] else None,
    )
    shown = [text(sites["headline"]), table(sites["columns"], sites["rows"]), explained]
    return shown + details([" ".join(sites["notes"])])


def _measured_on(run: RunFacts) -> list[str]:
    size, accuracy = run.summary.get("test_examples"), run.summary["accuracy"]
    if run.is_deployed and not size and run.settings["dataset"].startswith("site-"):
        return [
            "Each site measured it on examples that it had held back. These are the medians of "
            "the sites' own claims, which the server cannot check."
        ]
    examples = counted(size, "test example") if size else "test examples"
    sentences = [f"It was measured on {examples} that it was not trained on."]
    if has_own_data(run.settings):
        even = ", even from those that were left out" * bool(run.settings["without"])
        whose = f"all sites' data{even}" if run.summary.get("client_names") else "the same data"
        sentences.append(f"They come from {whose}, and share any fault or tampering in it.")
    if size and accuracy is not None and run.target == "class":
        share = (accuracy * size + 2) / (size + 4)  # Agresti and Coull's, which holds near 100%
        margin = 196 * math.sqrt(share * (1 - share) / (size + 4))
        sentences.append(
            f"By chance alone, its accuracy may be off by {margin:.1f} percentage points or more."
        )
    return sentences


def _by_class(run: RunFacts) -> str | None:
    key, form, lead = "recalls", ".0%", "The share of cases that it recognises"
    if run.target == "labels":
        key, form, lead = "average_precisions", ".2f", "Average precision"
    checked = _checked(run).get(key)
    values, lead = (
        checked or run.summary.get(key),
        lead + " with the second opinion" * bool(checked),
    )
    known = sorted((v, at) for at, v in enumerate(values or ()) if v is not None)
    if not known or run.target == "response":
        return None
    which = f", for the {MAX_CLASSES} worst" * (len(known) > MAX_CLASSES)
    shown = (f"{v:{form}} for “{class_name(run.summary, at)}”" for v, at in known[:MAX_CLASSES])
    return f"{lead}{which}: {', '.join(shown)}."
