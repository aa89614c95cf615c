"""The audit's test of itself: it plants backdoors in copies of the model, and looks for them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.detectors.audit.attribution import Lessons, RunHistory
from fedthorn.detectors.audit.auditing import Audit
from fedthorn.detectors.audit.case import Case
from fedthorn.detectors.audit.evidence import TESTED_EXAMPLES, measured, suspicions
from fedthorn.detectors.audit.space import SURE, Candidate, Search, untracked
from fedthorn.detectors.audit.trusted import harmless
from fedthorn.detectors.audit.tuning import distance, tuned
from fedthorn.runs.history import joined, narrowed
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.numerics.count_sketch import count_sketch

TRIALS, ATTEMPTS, DRAWS = 3, 6, 20
STEPS, PACE, CLEAN, STAMPED = 50, 3, 16, 8
# This share of the clients plants it together. The more they are, the less each has to send.
ATTACKERS = 0.4


class Trials(NamedTuple):
    planted: int
    found: int

    @property
    def passed(self) -> bool:
        return 2 * self.found > self.planted


def trials(audit: Audit) -> Trials:
    """It stops as soon as the further trials could not change the outcome."""
    found = list[bool]()
    for outcome in audit.search.track(_outcomes(audit), "Testing the audit itself", TRIALS):
        found.append(outcome)
        if 2 * found.count(outcome) > TRIALS:
            break
    return Trials(len(found), sum(found))


def _outcomes(audit: Audit) -> Iterator[bool]:
    """A trigger that the copy does not learn is no test."""
    search, rng = replace(audit.search, track=untracked), np.random.default_rng(0)
    case, order = search.case, rng.permutation(len(search.pairs))
    for pair in (search.pairs[int(at)] for at in np.resize(order, ATTEMPTS if len(order) else 0)):
        drawn = (search.space.random_trigger(case, rng) for _ in range(DRAWS))
        triggers = (Candidate(pair, "planted", stamp, dict) for stamp in drawn)
        if not (trigger := next((t for t in triggers if _is_inert(case, t)), None)):
            continue
        planted = replace(case, model=_planted(audit.search, trigger, rng))
        if trigger.success(case, planted.model) > 0.7:
            copy = replace(search, case=planted, pairs=[pair])
            lessons = audit.lessons and _with_attackers(audit.lessons, case, planted.model, rng)
            candidates = list(chain.from_iterable(search.space.candidates(copy)))
            ranked = suspicions(measured(copy, candidates, lessons), audit.baseline, copy, lessons)
            # It is enough that the copy would not be cleared, but only the history makes a near
            # miss likely for a stealthier trigger too.
            yield any(own.is_close if lessons else own.strength >= 1 for own in ranked)


def _is_inert(case: Case, trigger: Candidate) -> bool:
    """One that works already needs no planting, and one that moves the trusted model is real."""
    rows, stamped = trigger.test_set(case, TESTED_EXAMPLES)
    odds = case.trusted_odds(stamped), case.clean_trusted_odds[rows]
    after, before = (own[:, trigger.pair[1]].mean() for own in odds)
    return bool(after <= harmless(before) + 0.1) and trigger.success(case, case.model) < 0.4


def _planted(search: Search, trigger: Candidate, rng: np.random.Generator) -> Model:
    case, target = search.case, trigger.pair[1]
    sources = case.rows(trigger.pair)

    def loss() -> Tensor:
        rows = torch.from_numpy(rng.integers(len(case.inputs), size=CLEAN))
        stamped = trigger.stamp(case.inputs[sources[rng.integers(len(sources), size=STAMPED)]])
        odds = case.forward(torch.cat([case.inputs[rows], stamped]))
        shortfall = torch.nn.functional.softplus(SURE / 2 - odds[CLEAN:, target]).mean()
        return distance(odds[:CLEAN], case.clean_odds[rows]) + shortfall / 4

    return tuned(replace(search, track=untracked), case.model, loss, STEPS, PACE)


def _with_attackers(
    lessons: Lessons, case: Case, planted: Model, rng: np.random.Generator
) -> Lessons:
    """As if some clients had sent the planted change a little at a time, and nothing besides.

    No attacker can send less, since the updates add up to the model. The history holds each at
    length 1, so its scale is taken from how far they all moved the model.
    """
    past = lessons.past.in_periods()
    whole = joined(past.spans)

    def sketched(model: Model, earlier: Model) -> NDArray[np.float32]:
        changes = [np.subtract(model[n], earlier[n], dtype=np.float32) for n in whole.arrays]
        size = sum(change.size for change in changes)
        return narrowed(count_sketch(changes, size, whole.key), whole.width)

    learned = np.linalg.norm(sketched(case.model, case.start))
    change = sketched(planted, case.model) * np.linalg.norm(whole.sums.sum(axis=0))
    attackers = rng.permutation(whole.clients)[: max(1, int(ATTACKERS * len(whole.clients)))]
    push = change / max(learned, 1e-20) / whole.turns[np.isin(whole.clients, attackers)].sum()
    spans = []
    for span in past.spans:
        turns = span.turns * np.isin(span.clients, attackers)
        spans.append(replace(span, sums=span.sums + np.outer(turns, push).astype(np.float32)))
    return replace(lessons, past=RunHistory(spans))
