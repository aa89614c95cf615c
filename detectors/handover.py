"""Passing a round's checked replies to a strategy that is not ours."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy

from fedthorn.strategies.aggregation import Aggregate, by_client_order, kept
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.merge import keep_positive, median_array
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.validation import Intake, InvalidReplyError, valid_model
from fedthorn.strategies.core.verdicts import RoundReport, Status, Verdict
from fedthorn.strategies.flower.metrics import clean_metrics
from fedthorn.strategies.flower.replies import Inbox
from fedthorn.strategies.flower.wire import decode


def hand_over(
    strategy: Strategy,
    number: int,
    inbox: Inbox,
    intake: Intake,
    replies: Mapping[str, Message],
    rate: float,
) -> tuple[Aggregate, MetricRecord | None]:
    """Flower's strategies trust their input, so they get uniform replies, with updates x `rate`."""
    updates = intake.updates
    if not len(updates):
        return kept(intake, number, {}, "no valid reply arrived"), None
    messages = clean_metrics((replies[client] for client in updates.ids), inbox.count_key)
    extras = [_other_records(inbox, replies[client].content) for client in updates.ids]
    holders = Counter(name for records in extras for name in records)
    for row, message in enumerate(messages):
        sent = inbox.array_record(replies[updates.ids[row]].content)
        ((name, own_metrics),) = message.content.metric_records.items()
        # A strategy may expect more records than these two, but one client cannot add any.
        message.content = RecordDict(
            {
                inbox.arrays_key: _uniform_record(updates, updates.models[row], sent, rate),
                **{key: r for key, r in extras[row].items() if 2 * holders[key] > len(extras)},
                name if name != inbox.arrays_key else f"{name}-metrics": own_metrics,
            }
        )
    with np.errstate(over="ignore", invalid="ignore"):
        arrays, metrics = strategy.aggregate_train(number, messages)

    name = type(strategy).__name__
    if not arrays:
        return kept(intake, number, {}, f"{name} returned no model"), metrics
    try:
        merged = _with_sound_buffers(updates, decode(arrays))
    except InvalidReplyError as fault:
        return kept(intake, number, {}, f"in the result of {name}, {fault}"), metrics
    passed = [Verdict(Status.AGGREGATED, f"passed to {name}", client=c) for c in updates.ids]
    report = RoundReport(number, by_client_order([*passed, *intake.refused]), True, False)
    return Aggregate(dict(merged), {}, report), metrics


def _other_records(inbox: Inbox, content: RecordDict) -> dict[str, ArrayRecord | ConfigRecord]:
    model = inbox.array_record(content)
    records: dict[str, ArrayRecord | ConfigRecord] = {
        **content.array_records,
        **content.config_records,
    }
    return {k: r for k, r in records.items() if r is not model and k != inbox.arrays_key}


def _uniform_record(updates: Updates, model: Model, sent: ArrayRecord, rate: float) -> ArrayRecord:
    """The base's order and dtypes. An array that is already right is shared, not copied."""
    record = ArrayRecord()
    for name, base in updates.base.items():
        declared = (sent[name].dtype, tuple(sent[name].shape))
        if rate < 1 and name in updates.layout.parameters:
            damped = (1 - rate) * base + rate * model[name]
            record[name] = Array(np.asarray(damped, dtype=base.dtype))
        elif model[name].dtype == base.dtype and declared == (str(base.dtype), base.shape):
            record[name] = sent[name]
        else:
            record[name] = Array(model[name].astype(base.dtype))
    return record


def _with_sound_buffers(updates: Updates, result: Model) -> Model:
    """Stock strategies average BatchNorm statistics, and turn counters into floats."""
    medians = {name: median_array(updates, name) for name in updates.layout.buffers}
    model = valid_model({**result, **medians}, updates.base, updates.layout)
    return {
        name: keep_positive(updates, name, model[name].astype(base.dtype))
        for name, base in updates.base.items()
    }
