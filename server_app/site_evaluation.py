"""Accuracy as the sites report it, where the server has no test set."""

from collections.abc import Iterable
from statistics import median

from flwr.app import Message

from fedthorn.models.evaluation import UNMEASURED
from fedthorn.runs.figures import OF_EACH_OUTPUT, headline
from fedthorn.runs.formats import Record
from fedthorn.strategies.core.validation import finite_number

# With fewer reports, one lie moves the median as far as it likes.
MIN_REPORTS = 3
# Of the figures that are no shares.
_BOUNDS = {"mae": (0, 1e200), "baseline_mae": (0, 1e200), "r2": (-1e200, 1)}


def median_figures(replies: Iterable[Message], classes: int) -> Record:
    """Each figure's median over the sites, unweighted, since counts are claims too; and notes."""
    records = (r.content.metric_records.get("metrics") for r in replies if r.has_content())
    claims = [record for record in records if record]
    figures: Record = {name: _median(name, (c.get(name) for c in claims)) for name in UNMEASURED}
    for name in OF_EACH_OUTPUT:
        lists = (claim.get(name) for claim in claims)
        rows = [row for row in lists if isinstance(row, list) and len(row) == classes]
        medians = [_median(name, (row[at] for row in rows)) for at in range(classes)]
        figures[name] = medians if any(value is not None for value in medians) else None
    # Sites differ in their commonest class, so their shares overstate what one guess achieves.
    figures["majority_share"] = None
    if not headline(figures) and figures["mae"] is None:
        why = f"it takes {MIN_REPORTS} sites' figures to outvote one that lies"
        figures["notes"] = [f"Accuracy is not reported: {why}."]
    return figures


def _median(name: str, claims: Iterable[object]) -> float | None:
    low, high = _BOUNDS.get(name, (0, 1))
    valid = [n for n in map(finite_number, claims) if n is not None and low <= n <= high]
    return median(valid) if len(valid) >= MIN_REPORTS else None
