"""Why an audit that found nothing cannot clear the model."""

from collections.abc import Iterator
from typing import NamedTuple

from fedthorn.detectors.audit.auditing import Audit
from fedthorn.detectors.audit.case import Case
from fedthorn.errors import printable

FEWEST_EXAMPLES = 100
# From this share of the evidence that a backdoor needs, a trigger keeps a model from being cleared.
CLOSE = 0.9


class Doubt(NamedTuple):
    cause: str
    text: str


def doubts(audit: Audit, case: Case, init: str) -> Iterator[Doubt]:
    """`init` names the model that the run began from, if it had been trained before."""
    if (count := len(case.labels)) < FEWEST_EXAMPLES:
        yield Doubt(
            "few-examples",
            f"It had only {count} clean examples, which are too few to tell a backdoor from a real "
            "pattern. Give a few hundred.",
        )
    if audit.suspicions[0].strength >= CLOSE:
        name = case.classes[audit.suspicions[0].candidate.pair[1]]
        yield Doubt("close", f"A trigger towards {printable(name)} came close to being a backdoor.")
    if init:
        yield Doubt(
            "init",
            "The run began from another model, and a backdoor that was there already would be "
            "missed. Audit that model's run too.",
        )
