"""What each site gets from the model, and whether it would do as well alone."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fedthorn.errors import printable
from fedthorn.runs.figures import FIGURE_NAMES
from fedthorn.runs.formats import Record
from fedthorn.runs.site_figures import MISSING, NO_BASELINE, SITES, SMALL_GAIN, TOO_FEW

MOST_LINES = 12
# For a row of the table, and for a count of sites.
_VERDICTS = {
    "gains": ("gains", "did better with the federation"),
    "as-well-alone": ("does as well alone", "did as well alone"),
    "better-alone": ("does better alone", "did better alone"),
    "unclear": ("too few rows to tell", "had too few rows to tell"),
}


def site_table(summary: Record) -> dict[str, Any] | None:
    """Plain text for a page or a model card. None if the run has no figures of its sites."""
    sites = {site: entry for site, entry in summary.get(SITES, {}).items() if entry}
    if not sites:
        return None
    name = next((entry["figure"] for entry in sites.values() if "figure" in entry), "accuracy")
    compared = any("alone" in entry for entry in sites.values())
    columns = ["Site", "Held-out rows", f"Federated {FIGURE_NAMES[name]}"]
    columns += ["Alone", "Gain", "Verdict"] if compared else []
    rows = [_row(site, entry, name, compared) for site, entry in sites.items()]
    return {
        "headline": _comparison(sites) if compared else _range(sites, name),
        "columns": columns,
        "rows": [row + [""] * (len(columns) - len(row)) for row in rows],
        "notes": _notes(summary, sites, compared),
    }


def site_lines(summary: Record) -> list[str]:
    """For the terminal. Made-up clients are left to the report, unless they trained alone."""
    is_asked = summary.get("settings", {}).get("site-baselines")
    are_real = summary.get("deployed") or summary.get("client_names")
    if not (is_asked or are_real) or not (table := site_table(summary)):
        return []
    labels = [column[0].lower() + column[1:] for column in table["columns"]]
    lines = [table["headline"]]
    for site, rows, *cells in table["rows"] if len(table["rows"]) <= MOST_LINES else ():
        shown = [f"{label} {cell}" for label, cell in zip(labels[2:5], cells, strict=False) if cell]
        told = f"on {rows} rows, {', '.join(shown)}" if rows else cells[0]
        lines.append(f"  {site}: {': '.join([told, *filter(None, cells[3:])])}.")
    return lines + _cautions(summary, summary[SITES])


def _row(site: str, entry: Record, name: str, compared: bool) -> list[str]:
    site, gain = printable(site, 60), entry.get("gain")
    if MISSING in entry:
        return [site, "", f"no figures, since {entry[MISSING]}"]
    row = [site, f"{entry['examples']:,}", _cell(name, entry)]
    if "alone" not in entry:
        why = entry.get(NO_BASELINE)
        return [*row, "", "", f"no figures alone, since {why}"] if why and compared else row
    gained = _shown(name, gain["value"], gain["interval"], "+") if gain else ""
    return [*row, _cell(name, entry["alone"]), gained, _VERDICTS[_verdict(entry)][0]]


def _verdict(entry: Record) -> str:
    return str(entry["gain"]["verdict"]) if "gain" in entry else "unclear"


def _cell(name: str, figures: Record) -> str:
    if name in figures:
        return _shown(name, figures[name], figures.get("interval"))
    plain = figures.get("accuracy")
    return "unknown" if plain is None else f"unknown (plain accuracy {plain:.1%})"


def _shown(name: str, value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    """A change has a `sign`."""
    is_percent = name.endswith("accuracy")
    scale, digits, unit = (100, 1, " points" if sign else "%") if is_percent else (1, 2, "")
    middle, *ends = (f"{scale * x:{sign}z.{digits}f}" for x in (value, *(interval or ())))
    return f"{middle}{unit} ({' to '.join(ends)})" if ends else f"{middle}{unit}"


def _range(sites: Record, name: str) -> str:
    values = {site: entry[name] for site, entry in sites.items() if name in entry}
    if not any("examples" in entry for entry in sites.values()):
        return "No site has figures of its own."
    if not values:
        return f"No site holds back enough rows to tell its {FIGURE_NAMES[name]}."
    worst, best = min(values, key=values.__getitem__), max(values.values())
    lowest = f"{_shown(name, values[worst], None)} at {printable(worst, 60)}"
    spread = (
        f"runs from {lowest} to {_shown(name, best, None)}" if len(values) > 1 else f"is {lowest}"
    )
    return f"On each site's own rows, {FIGURE_NAMES[name]} {spread}."


def _comparison(sites: Record) -> str:
    counts = Counter(_verdict(entry) for entry in sites.values() if "alone" in entry)
    parts = [f"{counts[key]} {words}" for key, (_, words) in _VERDICTS.items() if counts[key]]
    parts += [f"{others} gave no figures"] if (others := len(sites) - counts.total()) else []
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    text = f"Of {len(sites)} site{'s' * (len(sites) > 1)}, {listed}."
    compared = [entry for entry in sites.values() if "gain" in entry]
    ahead = [entry for entry in compared if entry["gain"]["value"] <= 0]
    if "unclear" in map(_verdict, ahead):
        among = "them" if len(compared) == len(sites) else f"the {len(compared)} that were compared"
        text += f" At {len(ahead)} of {among}, the site's own model scored at least as high."
    return text


def _notes(summary: Record, sites: Record, compared: bool) -> list[str]:
    notes = ["The figures are of the unchecked model, on rows that no model trained on."]
    if not (summary.get("deployed") or summary.get("client_names")):
        notes.append(
            "These clients are made up, so each is measured on test rows in its own mix of labels."
        )
    if any(entry["figure"] not in entry for entry in sites.values() if "figure" in entry):
        notes.append("A figure is unknown where a site holds back too few rows of some kind.")
    if compared:
        notes.append(
            "Alone, a site trains the same model on its own rows, from the same start and for up "
            "to as many rounds. Brackets hold 95% intervals, which cover the choice of rows but "
            f"not the luck of training. A site does as well alone if a gain over {SMALL_GAIN}, or "
            f"{100 * SMALL_GAIN:.0f} points, is ruled out."
        )
    elif not summary.get("settings", {}).get("site-baselines"):
        notes.append("To see whether a site would do as well alone, add site-baselines=true.")
    return notes + _cautions(summary, sites)


def _cautions(summary: Record, sites: Record) -> list[str]:
    cautions = []
    if summary.get("deployed") and any("examples" in entry for entry in sites.values()):
        cautions.append("Each site's figures are its own claim, which the server cannot check.")
    if summary.get("sites_hold_out") is False and any(
        entry.get(MISSING) == TOO_FEW for entry in sites.values()
    ):
        cautions.append(
            "Where the server has the test set, sites hold rows of their own back only in a run "
            "that begins with site-baselines=true."
        )
    failures = [entry[NO_BASELINE] for entry in sites.values() if NO_BASELINE in entry]
    if failures and not any("alone" in entry for entry in sites.values()):
        cautions.append(f"No site has figures of training alone. For the first, {failures[0]}.")
    return cautions
