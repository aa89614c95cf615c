"""Removing a backdoor: undo what its authors taught, and unlearn the triggers that were found.

The model keeps as much of its response to a trigger as the trusted model has too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.detectors.audit.auditing import Audit
from fedthorn.detectors.audit.case import Case
from fedthorn.detectors.audit.evidence import effect_of
from fedthorn.detectors.audit.space import Candidate, Search
from fedthorn.detectors.audit.trusted import harmless
from fedthorn.detectors.audit.tuning import distance, tuned
from fedthorn.strategies.core.layout import Model

PASSES, STEPS, CLEAN, STAMPED = 2, 120, 48, 24
# How many triggers are unlearned for each finding, and how many if there is none.
TRIGGERS, GUESSES = 8, 8
# How far the model may move back, as a share of all that it learned, and the share of an answer's
# inputs that this may cost.
FURTHEST, MOST_LOST = 1.0, 0.05


def remove_backdoor(audit: Audit, case: Case) -> Model:
    """With the examples of this `case`, which may be fewer than the audit's.

    A search finds only some sides of the real trigger, so it looks again after each pass.
    """
    pairs = [pair for pair in audit.search.pairs if pair[0] in (None, *case.sources)]
    search, rng = replace(audit.search, case=case, pairs=pairs), np.random.default_rng(0)
    triggers = [trigger for trigger in _triggers(audit) if len(case.rows(trigger.pair))]
    model = _without_push(replace(audit, search=search))
    for number in range(PASSES if triggers else 0):
        if number:
            triggers += _left(search, model, triggers)
        model = _unlearned(search, model, triggers, rng)
    return model


def _without_push(audit: Audit) -> Model:
    """The blamed clients' updates know the real trigger, which the search only came near.

    The model moves against their unused part, for as long as its other answers stay.
    """
    case, unused, best = audit.search.case, audit.search.unused, audit.search.case.model
    if not (audit.lessons and audit.blamed):
        return best
    whole = audit.lessons.past.push_of(audit.blamed, case.model)
    push = {name: unused[name].part(own) for name, own in whole.items() if name in unused}
    learned = [np.subtract(case.model[name], case.start[name], dtype="f4") for name in push]
    scale = _length(learned) / max(_length(push.values()), 1e-20)
    clean = _clean_inputs(audit.search)
    kept = case.chosen(case.odds(case.model, clean))
    # A target's answers may be the backdoor's doing, so only those count that are known as right.
    targets, count = [finding.candidate.pair[1] for finding in audit.findings], len(case.truth)
    kept[:count, targets] &= case.truth[:, targets]
    kept[count:, targets] = False
    for step in np.linspace(0, FURTHEST, 9)[1:] * scale:
        moved = {n: (case.model[n] - step * own).astype(best[n].dtype) for n, own in push.items()}
        lost = kept & ~case.chosen(case.odds({**best, **moved}, clean))
        if (lost.sum(dim=0) > (MOST_LOST * kept.sum(dim=0)).clamp(min=1)).any():
            break
        best = {**best, **moved}
    return best


def _clean_inputs(search: Search) -> Tensor:
    """The case's own, and then more like them."""
    own = search.case.inputs
    return torch.cat([own, *search.space.augment(own, np.random.default_rng(0))])


def _length(arrays: Iterable[NDArray[np.float32]]) -> float:
    return float(np.linalg.norm([np.linalg.norm(array) for array in arrays]))


def _triggers(audit: Audit) -> list[Candidate]:
    """Each finding's own, and the most suspicious others for its target."""
    ranked = [suspicion.candidate for suspicion in audit.suspicions]
    if not audit.findings:  # too weak to accuse a model, but often near a backdoor that it has
        # To unlearn ordinary values on a guess would change real answers.
        return [candidate for candidate in ranked if not candidate.is_ordinary][:GUESSES]
    strong = [suspicion.candidate for suspicion in audit.suspicions if suspicion.strength > 0.6]
    triggers = []
    for own in (finding.candidate for finding in audit.findings):
        others = [other for other in strong if other.pair[1] == own.pair[1]]
        triggers += [own, *others[:TRIGGERS]]
    return triggers


def _left(search: Search, model: Model, triggers: Sequence[Candidate]) -> list[Candidate]:
    pairs = sorted({trigger.pair for trigger in triggers} & set(search.pairs), key=str)
    again = replace(search, case=replace(search.case, model=model), pairs=pairs)
    found = chain.from_iterable(search.space.candidates(again))
    weights = {candidate: effect_of(again, candidate).weight for candidate in found}
    ranked = sorted(weights, key=lambda candidate: -weights[candidate])
    return [candidate for candidate in ranked[:TRIGGERS] if weights[candidate] > 0.5]


def _unlearned(
    search: Search, model: Model, triggers: Sequence[Candidate], rng: np.random.Generator
) -> Model:
    case, space = search.case, search.space
    clean = _clean_inputs(search)
    answers, trusted = case.odds(model, clean), case.trusted_odds(clean)
    answers = _with_answers_restored(search, clean, answers, {own.pair[1] for own in triggers})
    stamped, wanted = [], []
    for trigger in triggers:
        sources = case.rows(trigger.pair).cpu().numpy()
        size = STEPS * STAMPED // (4 * len(triggers)) + 1
        rows = np.r_[rng.choice(sources, size), rng.integers(len(clean), size=size // 2)]
        stamped.append(space.perturb_trigger(clean[rows], trigger.stamp(clean[rows]), rng))
        shift = _real_shift(trusted[rows], case.trusted_odds(stamped[-1]), size)
        real = answers[rows] + shift
        wanted.append(_capped(search, case.odds(model, stamped[-1]), real, trigger.pair[1]))
    inputs, odds = torch.cat([clean, *stamped]), torch.cat([answers, *wanted])
    # A rare answer comes more often, so that it is kept as well as the others.
    chosen = case.chosen(answers).float()
    shares = (chosen / chosen.sum(dim=0).clamp(min=1).sqrt()).amax(dim=1).double().cpu().numpy()

    def loss() -> Tensor:
        kept = rng.choice(len(clean), CLEAN, p=shares / shares.sum())
        rows = np.r_[kept, rng.integers(len(clean), len(inputs), STAMPED)]
        now = case.forward(inputs[rows])
        return distance(now[:CLEAN], odds[kept]) + distance(now[CLEAN:], odds[rows[CLEAN:]]) / 4

    return tuned(search, model, loss, STEPS)


def _with_answers_restored(
    search: Search, clean: Tensor, odds: Tensor, targets: set[int]
) -> Tensor:
    """The odds from before the repair, where those were right or lost an answer that is no target.

    The `clean` inputs begin with the case's own.
    """
    case = search.case
    before = case.odds(case.model, clean)
    lost = case.chosen(before) & ~case.chosen(odds)
    lost[:, list(targets)] = False
    is_restored = lost.any(dim=1)
    is_restored[: len(case.truth)] |= (case.chosen(case.clean_odds) == case.truth).all(dim=1)
    return before.where(is_restored[:, None], odds)


def _real_shift(before: Tensor, after: Tensor, sources: int) -> Tensor:
    """Of the trusted model's odds, less what is harmless in the mean drift of the sources."""
    usual, drift = before[:sources].mean(dim=0), (after - before)[:sources].mean(dim=0)
    rise, fall = harmless(usual) - usual, harmless(-usual) + usual
    return after - before - drift.clamp(-fall, rise)


def _capped(search: Search, own: Tensor, real: Tensor, target: int) -> Tensor:
    """The model's `own` odds, unless they favour the target more than the `real` ones do."""
    question = [target, *search.case.choices.rivals(target)]
    wanted, is_inflated = own.clone(), own[:, [target]] > real[:, [target]]
    wanted[:, question] = real.where(is_inflated, own)[:, question]
    return wanted
