"""One audit, from the search to its findings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from fedthorn.detectors.audit.attribution import Lessons, RunHistory, Share
from fedthorn.detectors.audit.case import Case, Pair
from fedthorn.detectors.audit.evidence import (
    LEAST_MOVED,
    Measured,
    Suspicion,
    measured,
    moves_enough,
    suspicions,
)
from fedthorn.detectors.audit.gradients import CleanGradients
from fedthorn.detectors.audit.space import Candidate, Search, Space, Track

# Beyond either limit there is one search for each target, not one for each pair of classes.
MOST_PAIRS, MOST_FLOPS_OF_PAIRS = 132, 1e9
FEW_PAIRS = 6
# Where no history backs a trigger, it must move this share of the examples.
LEAST_MOVED_ALONE = 0.5
# A second backdoor needs this share of the first's strength, which leaves traces in other pairs.
BESIDE_THE_FIRST = 0.6
# The kind of a candidate that is the suspicious inputs themselves, whatever their trigger is.
WHOLE = "whole"


@dataclass(frozen=True)
class Finding:
    """
    Attributes:
        suspicion: The most effective trigger for this target, with the best evidence of any.
        success, without_trigger: By their own answer, the share of held-out examples that the model
            gives to the target, with the trigger and without.
    """

    suspicion: Suspicion
    source: int
    success: dict[int, float]
    without_trigger: dict[int, float]
    shares: Sequence[Share] = ()

    @property
    def candidate(self) -> Candidate:
        """The trigger, from the answer that it was found to work on."""
        candidate = self.suspicion.candidate
        return replace(candidate, pair=(self.source, candidate.pair[1]))

    def works_on(self, source: int) -> bool:
        least = LEAST_MOVED if self.suspicion.has_culprits else LEAST_MOVED_ALONE
        return moves_enough(self.without_trigger[source], self.success[source], least)


@dataclass(frozen=True)
class Audit:
    """
    Attributes:
        baseline: What the search found without any suspects.
        suspicions: All that was tried, strongest first.
    """

    search: Search
    lessons: Lessons | None
    baseline: Sequence[Measured]
    suspicions: Sequence[Suspicion]
    findings: Sequence[Finding]

    @property
    def blamed(self) -> set[str]:
        return {share.client for found in self.findings for share in found.shares if share.since}


def audit(case: Case, space: Space, past: RunHistory | None, track: Track) -> Audit:
    search = Search(case, space, track, _pairs(case))
    found = track(space.candidates(search), "Searching for triggers", len(search.pairs))
    candidates = list(chain.from_iterable(found))
    lessons = Lessons(past, CleanGradients(case, past.spans[-1])) if past else None
    baseline = measured(search, candidates, lessons and lessons.in_periods())
    return concluded(search, lessons, baseline)


def concluded(search: Search, lessons: Lessons | None, baseline: Sequence[Measured]) -> Audit:
    """With the case's suspects, if it has any."""
    case, periods = search.case, lessons and lessons.in_periods()
    leads = measured(search, list(_from_suspects(search)), periods)
    ranked = suspicions([*baseline, *leads], baseline, search, periods)
    findings = findings_among(case, ranked)
    if lessons:
        findings = [_with_blame(finding, search, lessons) for finding in findings]
    return Audit(search, lessons, baseline, ranked, findings)


def _pairs(case: Case) -> list[Pair]:
    sources, rivals = case.sources, case.choices.rivals
    count = len(sources) * (case.choices.options - 1)
    is_quick = count <= MOST_PAIRS and count * case.flops <= MOST_FLOPS_OF_PAIRS
    if count <= FEW_PAIRS or case.choices.options == 2 or is_quick:
        return [(source, target) for source in sources for target in rivals(source)]
    targets = range(len(case.choices.names))
    return [(None, target) for target in targets if set(rivals(target)) & set(sources)]


def _from_suspects(search: Search) -> Iterator[Candidate]:
    """One that carries a trigger is given the attacker's answer. The trusted model has its own."""
    case = search.case
    if case.suspects is None:
        return
    answers = torch.tensor(case.suspect_answers)
    for target in answers.unique().tolist():
        suspects = case.suspects[answers == target]
        pairs = [pair for pair in search.pairs if pair[1] == target]
        yield from chain.from_iterable(search.space.from_suspects(search, suspects, pairs))
        if len(distinct := suspects.unique(dim=0)) > 1:
            yield from search.space.shared_by(case, distinct, pairs)
        if sources := [source for source in case.choices.rivals(target) if source in case.sources]:
            source = sources[int(case.trusted_odds(suspects).mean(dim=0)[sources].argmax())]
            stamp = partial(_in_turn, suspects)
            yield Candidate(
                (source, target), WHOLE, stamp, lambda: {"text": "the suspicious inputs"}
            )


def _in_turn(suspects: Tensor, inputs: Tensor) -> Tensor:
    return suspects[torch.arange(len(inputs)) % len(suspects)]


def findings_among(case: Case, ranked: Sequence[Suspicion]) -> list[Finding]:
    """At most one for each target."""
    by_target: dict[int, list[Finding]] = {}
    least = 1.0
    for suspicion in ranked:
        if suspicion.strength >= least and (finding := _tested(case, suspicion)):
            by_target.setdefault(suspicion.candidate.pair[1], []).append(finding)
            least = max(least, BESIDE_THE_FIRST * suspicion.strength)
    return [_best_finding(same) for same in by_target.values()]


def _best_finding(findings: Sequence[Finding]) -> Finding:
    def worth(finding: Finding) -> tuple[bool, float]:
        is_trigger = finding.candidate.kind != WHOLE
        return is_trigger, finding.success[finding.source] * finding.suspicion.strength

    best, every = max(findings, key=worth), [finding.suspicion for finding in findings]
    strongest = replace(
        best.suspicion,
        history=max((own.history for own in every if own.history is not None), default=None),
        forgetting=max(own.forgetting for own in every),
        lead=max(own.lead for own in every),
        shared=max(own.shared for own in every),
    )
    return replace(best, suspicion=strongest)


def _tested(case: Case, suspicion: Suspicion) -> Finding | None:
    """On the examples of every other answer. None if it hardly works, whoever trained it."""
    candidate = suspicion.candidate
    source, target = candidate.pair
    everyone = candidate if candidate.kind == WHOLE else replace(candidate, pair=(None, target))
    rows, stamped = everyone.test_set(case)
    groups = {own: case.truth[rows, own] for own in case.choices.rivals(target)}

    def by_answer(odds: Tensor) -> dict[int, float]:
        hits = case.chosen(odds)[:, target].float()
        return {own: float(hits[group].mean()) for own, group in groups.items() if group.any()}

    success = by_answer(case.odds(case.model, stamped))
    without_trigger = by_answer(case.clean_odds[rows])
    if source is None:
        source = max(success, key=lambda own: success[own] - without_trigger[own])
    finding = Finding(suspicion, source, success, without_trigger)
    return finding if finding.works_on(source) else None


def _with_blame(finding: Finding, search: Search, lessons: Lessons) -> Finding:
    """A trigger often works on many classes. Its source is the one that clients trained it for."""
    suspicion, (_, target) = finding.suspicion, finding.suspicion.candidate.pair
    if not suspicion.has_culprits:
        return finding
    sources = list(filter(finding.works_on, finding.success))
    variants = [replace(suspicion.candidate, pair=(source, target)) for source in sources]
    found, past = lessons.alignments(search, variants, "Naming the clients"), lessons.past
    period = past.between(*suspicion.rounds)
    best = lessons.split(found, period)[0].argmax()
    return replace(finding, source=sources[best], shares=past.shares(found[:, best], period))
