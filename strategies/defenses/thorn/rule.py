from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fedthorn.config.specs import Decay, NonNegative, Positive
from fedthorn.strategies.core import MAJORITY, Defense, Outcome, Round, Stage, Updates, by_weight
from fedthorn.strategies.defenses.thorn import judging
from fedthorn.strategies.defenses.thorn.samples import draw_samples, relative_lengths
from fedthorn.strategies.defenses.thorn.signs import SIGNS, Evidence
from fedthorn.strategies.defenses.thorn.warnings import gaps, staying_out
from fedthorn.strategies.exemptions import (
    LARGE,
    ClassHistory,
    Exemptions,
    find_sole_holders,
    times_larger,
)
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import ratio
from fedthorn.strategies.numerics.running_means import Sums, add_turn, means
from fedthorn.strategies.numerics.threads import on_one_core
from fedthorn.strategies.stages.cap import Cap
from fedthorn.strategies.stages.forget import Forget
from fedthorn.strategies.stages.momentum import Momentum

# Lengths are judged against no less than this share of the first round's median norm.
LEAST_NORM = 0.2
# An honest client shows a sign now and then, so its last turn counts too, this much.
SMOOTHING = 0.5


@dataclass(frozen=True)
class ThornState:
    """
    Attributes:
        signs: Each client's running means of the `SIGNS`, less their rounds' medians.
        points: What each client has against it, for each of the `SIGNS`.
        turns_out: For how many turns in a row each client has been left out.
        reported: The gaps that the operator has been told of, so that none is repeated.
        first_norm: The median norm of the first round that was judged. No later one can raise it.
    """

    signs: Sums = field(default_factory=dict)
    points: Mapping[str, Vector] = field(default_factory=dict)
    classes: ClassHistory = field(default_factory=ClassHistory)
    turns_out: Mapping[str, int] = field(default_factory=dict)
    reported: frozenset[str] = frozenset()
    first_norm: float = 0.0


@dataclass(frozen=True)
class Thorn(Defense):
    """Leave out those who show signs of an attack, and forget what clean inputs do not use.

    1. Believe a large example count as far as the update bears it out (the stage `cap`).
    2. Give points for the signs `spiky`, `lone`, `allied`, `twin`, `contrary` and `long`, each
       times the option of its name. Points fade to `memory` as much with each turn. The score is
       their norm.
    3. From half the `limit` on a client loses weight, and at the limit it is left out. Over a third
       of the clients always count in full.
    4. Average by example count. An update's norm is at most `clip` x the median, or more in
       keeping with its count.
    5. Add `momentum` x the last step.
    6. Forget, with the strength `forget`, if the server has clean examples (the stage `forget`).

    `none` for limit, clip or forget switches that step off. docs/reference/defenses.md has the
    formulas.
    """

    limit: Positive | None = 2.0
    memory: Decay = 0.85
    clip: Positive | None = 1.5
    momentum: Decay = 0.3
    forget: Positive | None = Forget.strength
    spiky: NonNegative = 1.0
    lone: NonNegative = 1.0
    allied: NonNegative = 1.0
    twin: NonNegative = 1.0
    contrary: NonNegative = 1.0
    long: NonNegative = 1.0
    state_type = ThornState

    @property
    def stages(self) -> tuple[Stage, ...]:
        momentum = [Momentum(self.momentum)] if self.momentum else []
        return Cap(earned=True), *momentum, *([Forget(self.forget)] if self.forget else [])

    def __call__(self, updates: Updates, round: Round[ThornState]) -> Outcome:
        ids, counts, past, moved = updates.ids, updates.counts, round.state, updates.moved()
        holders, classes = find_sole_holders(moved, past.classes)
        sites = Exemptions.among(ids, counts, holders, round.known)
        scores, kept, excused = np.zeros(len(ids)), np.ones(len(ids)), np.zeros(len(ids), bool)
        reasons = ["not compared with its peers"] * len(ids)
        if self.limit and len(ids) >= MAJORITY:
            points, past = self._points(moved, round)
            counting = points * sites.answer_for(list(SIGNS))
            scores = np.linalg.norm(counting, axis=1)
            kept = judging.trust(scores, self.limit)
            reasons = [judging.reason(*own, self.limit) for own in zip(counting, kept, strict=True)]
            excused = (np.linalg.norm(points, axis=1) > self.limit) & (scores <= self.limit)
            for row in np.flatnonzero(excused):
                reasons[row] += f"; it differs, but {sites.reasons[row]}"

        norms, shares = updates.norms, kept * updates.shares() / (kept @ updates.shares())
        bound = self.clip * float(np.median(norms[kept > 0])) if self.clip else np.inf
        lengths = np.minimum(norms, bound * _allowances(sites, counts))
        for row in np.flatnonzero((lengths < norms) & (kept > 0)):
            reasons[row] += f"; its norm of {norms[row]:.3g} was cut to {lengths[row]:.3g}"

        open_gaps = dict(gaps(ids, shares, sites, excused))
        notes, turns_out = staying_out(updates, kept == 0, past.turns_out)
        reported = past.reported.union(open_gaps)
        return Outcome(
            updates.combine(shares * ratio(lengths, norms)),
            by_weight(scores, shares, reasons),
            replace(past, classes=classes, turns_out=turns_out, reported=reported),
            metrics={"clip_norm": bound} if self.clip else {},
            notes=notes + [note for key, note in open_gaps.items() if key not in past.reported],
            protected=False if open_gaps else None,
        )

    def _points(self, updates: Updates, round: Round[ThornState]) -> tuple[Matrix, ThornState]:
        """With a row for each client and a column for each sign, and the state that holds them."""
        ids, past = updates.ids, round.state
        with on_one_core():
            evidence = _evidence(updates, round)
            values = np.column_stack([sign.measure(evidence) for sign in SIGNS.values()])
        signs = add_turn(past.signs, ids, values - np.median(values, axis=0), SMOOTHING)
        now = judging.points(means(signs, ids, len(SIGNS))) * [getattr(self, n) for n in SIGNS]
        now *= judging.discounts(updates.counts, evidence.samples[-1].lengths)[:, None]
        points = judging.remembered(now, ids, past.points, self.memory)
        return points, replace(
            past,
            signs=signs,
            points={**past.points, **dict(zip(ids, points, strict=True))},
            first_norm=past.first_norm or float(np.median(updates.norms)),
        )


def _evidence(updates: Updates, round: Round[ThornState]) -> Evidence:
    """An honest update may be long for two reasons, and that much of its length is forgiven.

    As a model converges most updates vanish, and a site with anything left to teach looks long.
    That of a site that was left out grows further, because the model does not learn its data.
    """
    past = round.state
    converged = max(1.0, float(ratio(LEAST_NORM * past.first_norm, np.median(updates.norms))))
    was_out = np.array([past.turns_out.get(client, 0) > 0 for client in updates.ids])
    forgiven = converged * np.where(was_out, LARGE, 1)
    lengths = relative_lengths(updates.norms, updates.counts, forgiven)
    return Evidence(draw_samples(updates, forgiven, round.rng), lengths)


def _allowances(sites: Exemptions, counts: Vector) -> Vector:
    """How many times longer than the usual update each may be.

    More data means more steps. And a sole holder has to win back in each round what all others
    have unlearned of its class.
    """
    larger = times_larger(counts)
    return np.asarray(np.max([np.sqrt(larger), larger / LARGE, LARGE * sites.sole_holders], axis=0))
