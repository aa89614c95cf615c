"""Why an audit that found nothing cannot clear the model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedthorn.detectors.audit.auditing import Audit
from fedthorn.detectors.audit.evidence import Suspicion
from fedthorn.detectors.audit.trials import Trials, trials
from fedthorn.detectors.second_opinion.folds import FEWEST
from fedthorn.errors import printable

FEWEST_EXAMPLES = 100
MOST_NAMED = 5


class Doubt(NamedTuple):
    cause: str
    text: str


def doubts(audit: Audit, known: Sequence[Doubt]) -> tuple[list[Doubt], Trials | None]:
    """Beside those that are `known` of the run. Where there is no other, the audit tests itself."""
    if audit.findings:
        return [], None
    if found := [*_evident(audit), *known]:
        return found, None
    tried = trials(audit)
    return ([] if tried.passed else [Doubt("missed", _failure(tried, audit))]), tried


def close_call(audit: Audit) -> Suspicion | None:
    close = (one for one in audit.suspicions if one.is_close)
    return None if audit.findings else next(close, None)


def _evident(audit: Audit) -> Iterator[Doubt]:
    case = audit.search.case
    noun, names = case.choices.noun, [printable(name, 60) for name in case.choices.names]
    counts = case.truth.sum(dim=0).tolist()
    rare = [names[at] for at, n in enumerate(counts) if n < FEWEST or at not in case.sources]
    if (count := len(case.inputs)) < FEWEST_EXAMPLES:
        yield Doubt(
            "few-examples",
            f"It had only {count} examples, which are too few to tell a backdoor from a real "
            "pattern. Audit again with a few hundred.",
        )
    elif rare:
        more = f" and {len(rare) - MOST_NAMED} more" * (len(rare) > MOST_NAMED)
        yield Doubt(
            "rare-answers",
            f"It had too few examples of {noun} {', '.join(rare[:MOST_NAMED])}{more}, so it "
            f"would miss a backdoor that changes those. Audit again with {FEWEST} or more of each.",
        )
    if close := close_call(audit):
        yield Doubt(
            "close",
            f"A trigger towards {noun} {names[close.candidate.pair[1]]} is suspicious, but it may "
            "also be a weak spot that nobody planted. Audit again with more examples.",
        )


def _failure(tried: Trials, audit: Audit) -> str:
    if not tried.planted:
        return (
            "It could not test itself, since it failed to plant a backdoor in a copy of the model."
        )
    cause = "" if audit.lessons else " The run kept no history of its clients' updates."
    return (
        f"To test itself, it planted {tried.planted} backdoor(s) in copies of this model, and "
        f"found {tried.found or 'none'} of them. So it could well have missed a real one.{cause}"
    )
