"""One round of defended aggregation, with or without Flower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import InputError, RunError
from fedthorn.strategies.core.defense import (
    Defense,
    Outcome,
    Round,
    State,
    check_replies,
    root_samples,
)
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.core.merge import merged_model
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.validation import (
    Intake,
    InvalidReplyError,
    Submission,
    admit,
    capped_counts,
    finite_number,
    read_only,
    valid_model,
)
from fedthorn.strategies.core.verdicts import RoundReport, Status, Verdict, client_order
from fedthorn.strategies.defenses import make_defense
from fedthorn.strategies.defenses.fedavg import FedAvg
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.seeds import stream

ServerUpdate = Callable[[Model], Model]

_ROUND_KEY = "@round"


@dataclass(frozen=True)
class Aggregate:
    """The new model, the state for the next round, and what happened to each client."""

    model: dict[str, NDArray[Any]]
    state: State
    report: RoundReport

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return self.report.clients


def aggregate(
    defense: str | Defense,
    base: Model,
    models: Sequence[Model],
    counts: Sequence[float] | NDArray[Any] | None = None,
    *,
    seed: int = 0,
    state: State | None = None,
    ids: Sequence[str | int] | None = None,
    buffers: Sequence[str] | None = None,
    server_update: ServerUpdate | None = None,
) -> Aggregate:
    """Validate the clients' models and combine them, without Flower.

    Args:
        defense: A spec such as "feddlad(pardon=3)", or a defense object.
        base: The global model that the clients started from: names to NumPy arrays.
        models: What each client sent back. The verdicts come in this order.
        counts: How many examples each client claims. Equal by default.
        seed: For the defenses that draw random numbers.
        state: The last outcome's `state`, which also counts the rounds.
        ids: Stable names, so that history follows a client. Positions by default.
        buffers: Glob patterns for the arrays to merge by median, in place of the usual names.
        server_update: For FLTrust: trains a copy of a model on the server's data and returns it.
    """
    rule = ready_defense(defense, server_update)
    claims = [1.0] * len(models) if counts is None else list(counts)
    names = [str(name) for name in (range(len(models)) if ids is None else ids)]
    if len(claims) != len(models):
        raise InputError(f"There are {len(models)} models but {len(claims)} counts.")
    if len(set(names)) != len(models) or len(names) != len(models):
        raise InputError(f"ids must hold {len(models)} different names, one for each model.")
    if len(models):
        check_replies(rule, len(models))
    base = {name: np.asarray(array) for name, array in base.items()}
    intake = admit(base, Layout.of(base, buffers), map(Submission, names, models, claims))
    history = dict(state or {})
    number = int(history.pop(_ROUND_KEY, np.array(0)).item()) + 1
    result = defend(rule, intake, number, seed, history, server_update)
    by_name = {verdict.client: verdict for verdict in result.verdicts}
    report = replace(result.report, clients=tuple(by_name[name] for name in names))
    return Aggregate(result.model, {**result.state, _ROUND_KEY: np.array(number)}, report)


def ready_defense(defense: str | Defense, server_update: ServerUpdate | None) -> Defense:
    rule = make_defense(defense)
    if root_samples(rule) and server_update is None:
        raise InputError(
            f"{type(rule).__name__} trains on the server's own data. Pass server_update=, "
            "a function that takes the global arrays and returns a trained copy."
        )
    return rule


def defend(
    defense: Defense,
    intake: Intake,
    number: int,
    seed: int,
    state: State,
    server_update: ServerUpdate | None = None,
) -> Aggregate:
    """Run a defense on a round's valid replies. If it cannot move the model, say why."""
    updates, is_control = intake.updates, isinstance(defense, FedAvg)
    if not len(updates):
        return kept(intake, number, state, "no valid reply arrived")
    try:
        check_replies(defense, len(updates))
    except InputError as error:
        return kept(intake, number, state, str(error).rstrip("."))
    counts = updates.counts.copy() if is_control else capped_counts(updates.counts)
    counts.flags.writeable = False
    updates = replace(updates, counts=counts)

    def train_on_server() -> Vector:
        return _server_delta(updates, server_update)

    round_ = Round(number, stream(seed, "defense", number), read_only(state), train_on_server)
    outcome = defense(updates, round_)
    verdicts = _named_verdicts(defense, outcome, updates, intake.updates.counts)
    if outcome.delta is not None and not np.isfinite(outcome.delta).all():
        return kept(intake, number, state, "the defense's step was not finite")

    notes, needed = [], getattr(defense, "min_replies", 3)
    if len(updates) < needed and not is_control:
        notes.append(
            f"This round was unprotected: it takes {needed} valid replies to outvote one "
            f"attacker, and there were {len(updates)}."
        )
    if outcome.delta is None:
        notes.append("The model was kept: the defense accepted no update.")
    report = RoundReport(
        round=number,
        clients=by_client_order([*verdicts, *intake.refused]),
        updated=outcome.delta is not None,
        protected=len(updates) >= needed and not is_control,
        notes=tuple(notes),
        metrics={k: n for k, v in outcome.metrics.items() if (n := finite_number(v)) is not None},
    )
    model = _copy(updates.base) if outcome.delta is None else merged_model(updates, outcome.delta)
    return Aggregate(model, state if outcome.state is None else outcome.state, report)


def kept(intake: Intake, number: int, state: State, why: str) -> Aggregate:
    """The result of a round that leaves the model as it was."""
    unused = [Verdict(Status.REJECTED, f"not used: {why}", client=c) for c in intake.updates.ids]
    clients = by_client_order([*unused, *intake.refused])
    report = RoundReport(number, clients, False, False, (f"The model was kept: {why}.",))
    return Aggregate(_copy(intake.updates.base), state, report)


def by_client_order(verdicts: Sequence[Verdict]) -> tuple[Verdict, ...]:
    return tuple(sorted(verdicts, key=lambda verdict: client_order(verdict.client)))


def _copy(model: Model) -> dict[str, NDArray[Any]]:
    return {name: array.copy() for name, array in model.items()}


def _named_verdicts(
    defense: Defense, outcome: Outcome, updates: Updates, claimed: Vector
) -> list[Verdict]:
    name = type(defense).__name__
    if not isinstance(outcome, Outcome) or len(outcome.verdicts) != len(updates):
        raise RunError(f"{name} must return an Outcome with one verdict for each update.")
    if outcome.delta is not None and np.shape(outcome.delta) != (updates.size,):
        raise RunError(f"{name} must return a delta of {updates.size} values, or None.")
    named = []
    for row, verdict in enumerate(outcome.verdicts):
        reason = verdict.reason
        if updates.counts[row] < claimed[row]:
            reason += f"; its count of {claimed[row]:g} was capped at {updates.counts[row]:g}"
        score, weight = finite_number(verdict.score), finite_number(verdict.weight)
        named.append(Verdict(Status(verdict.status), reason, score, weight, updates.ids[row]))
    return named


def _server_delta(updates: Updates, server_update: ServerUpdate | None) -> Vector:
    if server_update is None:
        raise InputError("This defense calls server_update(), but none was given.")
    try:
        trained = valid_model(server_update(_copy(updates.base)), updates.base, updates.layout)
    except InvalidReplyError as fault:
        raise RunError(f"Training on the server's own data failed: {fault}.") from None
    return updates.layout.flatten(trained) - updates.layout.flatten(updates.base)
