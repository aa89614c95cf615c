"""Accuracy as the sites report it, where the server has no test set."""

from collections.abc import Iterable
from statistics import median

from flwr.app import Message

from fedthorn.runs.folder import Record
from fedthorn.strategies.core.validation import finite_number
from fedthorn.tasks.evaluation import UNMEASURED

# With fewer reports, one lie moves the median as far as it likes.
MIN_REPORTS = 3


def median_figures(replies: Iterable[Message]) -> tuple[Record, list[str]]:
    """Each figure's median over the sites, unweighted, since counts are claims too; and notes."""
    claims = [
        reply.content.metric_records.get("metrics") for reply in replies if reply.has_content()
    ]
    figures: Record = {}
    for name in UNMEASURED:
        numbers = (finite_number(claim.get(name)) for claim in claims if claim)
        valid = [number for number in numbers if number is not None and 0 <= number <= 1]
        figures[name] = median(valid) if len(valid) >= MIN_REPORTS else None
    if figures["accuracy"] is not None:
        return figures, []
    return figures, [
        f"Accuracy is not reported: it takes {MIN_REPORTS} sites' figures to outvote one that lies."
    ]
