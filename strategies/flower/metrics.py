"""Making clients' metrics safe for Flower's aggregation functions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy

from flwr.app import Message, MetricRecord, RecordDict

from fedthorn.strategies.core.validation import (
    LARGEST_VALUE,
    InvalidReplyError,
    capped_counts,
    finite_number,
    valid_count,
)
from fedthorn.strategies.flower.replies import claimed_count, records_of


def clean_metrics(replies: Iterable[Message], count_key: str) -> list[Message]:
    """Copies of the usable replies, each with one MetricRecord, all with the same keys.

    A metric stays if most clients report it in the same form. Whoever lacks it gets the value of
    the median client, so that one client can neither remove a metric nor add one.
    Counts are capped.
    """
    usable, counts = [], []
    for reply in replies:
        with suppress(InvalidReplyError):
            if not reply.has_error():
                counts.append(valid_count(claimed_count(reply.content, count_key)))
                usable.append(reply)
    if not usable:
        return []
    claims = [_finite_metrics(reply.content) for reply in usable]
    forms = Counter((key, _length(value)) for claim in claims for key, value in claim.items())
    records = [MetricRecord() for _ in usable]
    for (key, length), votes in forms.items():
        if 2 * votes > len(usable):
            fits = [key in claim and _length(claim[key]) == length for claim in claims]
            values = sorted(claim[key] for claim, fit in zip(claims, fits, strict=True) if fit)
            for record, claim, fit in zip(records, claims, fits, strict=True):
                record[key] = claim[key] if fit else values[len(values) // 2]
    names = Counter(next(iter(records_of(reply.content, MetricRecord))) for reply in usable)
    name = names.most_common(1)[0][0]
    cleaned = []
    for reply, record, count in zip(usable, records, capped_counts(counts), strict=True):
        record[count_key] = int(count) if count.is_integer() and count < 2**53 else float(count)
        cleaned.append(with_content(reply, RecordDict({name: record})))
    return cleaned


def with_content(reply: Message, content: RecordDict) -> Message:
    duplicate = copy(reply)
    duplicate.content = content
    return duplicate


def _finite_metrics(content: RecordDict) -> dict[str, float | list[float]]:
    found: dict[str, float | list[float]] = {}
    for record in records_of(content, MetricRecord).values():
        for key, value in record.items():
            numbers: Sequence[float] = value if isinstance(value, list) else [value]
            if all(finite_number(n) is not None and abs(n) < LARGEST_VALUE for n in numbers):
                found[key] = [float(n) for n in value] if isinstance(value, list) else value
    return found


def _length(value: float | list[float]) -> int | None:
    return len(value) if isinstance(value, list) else None
