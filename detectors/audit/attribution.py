"""Which clients trained a trigger into the model: those whose updates point its way."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.detectors.audit.gradients import CleanGradients, Sketches, unit
from fedthorn.detectors.audit.space import Candidate, Search
from fedthorn.runs.history import Span, joined
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.verdicts import client_order
from fedthorn.strategies.numerics.count_sketch import unsketched

Values = NDArray[np.float64]

EXAMPLES, PERIODS, AT_ONCE = 12, 3, 64
# A client is blamed from this share of the highest alignment, and so many times the noise.
# More clients show the noise better, so the share falls with their number.
SHARE, DEVIATIONS = 0.35, 4.0


@dataclass(frozen=True)
class Share:
    """A client's part in a backdoor. `since` is None unless it is blamed."""

    client: str
    alignment: float
    since: int | None


@dataclass(frozen=True)
class RunHistory:
    """Spans whose sketches can all be compared with the last one's."""

    spans: Sequence[Span]

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        last, width = spans[-1], min(span.width for span in spans)
        alike = (s for s in spans if (s.key, list(s.arrays)) == (last.key, list(last.arrays)))
        return cls([span.at_most(width) for span in alike])

    @property
    def periods(self) -> list[slice]:
        """The whole run, and then each span alone, since an attack may be short."""
        return [slice(None), *(slice(at, at + 1) for at in range(len(self.spans)))]

    @cached_property
    def clients(self) -> list[str]:
        return sorted({name for span in self.spans for name in span.clients}, key=client_order)

    def in_periods(self) -> Self:
        """With its spans merged into a few of about equal length."""
        rounds = self.spans[-1].last
        parts = groupby(self.spans, lambda span: (span.last - 1) * PERIODS // rounds)
        return replace(self, spans=[joined(list(spans)) for _, spans in parts])

    def between(self, first: int, last: int) -> slice:
        inside = [at for at, span in enumerate(self.spans) if first <= span.first <= last]
        return slice(inside[0], inside[-1] + 1)

    @cached_property
    def update_counts(self) -> Values:
        return np.stack([self.by_client(span, span.turns) for span in self.spans])

    def by_client(self, span: Span, values: NDArray[np.generic]) -> Values:
        own = dict(zip(span.clients, values, strict=True))
        return np.array([own.get(client, 0) for client in self.clients], float)

    def push_of(self, clients: Collection[str], model: Model) -> dict[str, NDArray[np.float32]]:
        """By array, how these clients' mean update differs from that of the others."""
        span = joined(self.spans)
        means, are_named = span.sums / span.turns[:, None], np.isin(span.clients, list(clients))
        sketch = (means[are_named].mean(axis=0) - means[~are_named].mean(axis=0)).astype("f4")
        ends = np.cumsum([model[name].size for name in span.arrays])
        parts = np.split(unsketched(sketch, int(ends[-1]), span.key), ends[:-1])
        return {n: own.reshape(model[n].shape) for n, own in zip(span.arrays, parts, strict=True)}

    def shares(self, alignments: Values, period: slice) -> list[Share]:
        """For one trigger, judged over the `period` in which its `alignments` stand out."""
        present, typical, excess = self._excess(alignments, period)
        noise = 1.48 * np.median(-excess[excess < 0]) if (excess < 0).any() else 0
        share, found = min(SHARE, 2 / len(present)), []
        least = min(max(share * excess.max(), DEVIATIONS * noise), excess.max())
        for at, own in zip(present, excess, strict=True):
            # Half as much will do for the date, since a rollback had better go too far back.
            is_attacking = alignments[:, at] > self.update_counts[:, at] * (typical + least / 2)
            since = self.spans[int(is_attacking.argmax())].first if own >= least else None
            found.append(Share(self.clients[at], float(own), since))
        return sorted(found, key=lambda share: -share.alignment)

    def _excess(self, alignments: Values, period: slice) -> tuple[NDArray[np.intp], Values, Values]:
        """The clients of a period, the median of their mean alignments, and each one's excess.

        Chance weighs more in a few updates, so a client with fewer than most is scaled down.
        The median is the lower one, since half of the clients may attack.
        """
        present = np.flatnonzero(counts := self.update_counts[period].sum(axis=0))
        scale = np.sqrt(counts[present] * counts[present].clip(np.median(counts[present])))
        means = alignments[period].sum(axis=0)[..., present] / scale
        typical = np.quantile(means, 0.5, axis=-1, keepdims=True, method="lower")
        return present, typical, means - typical


@dataclass(frozen=True)
class Lessons:
    """What each client taught that the clean examples do not explain."""

    past: RunHistory
    clean: CleanGradients

    def in_periods(self) -> Self:
        return replace(self, past=self.past.in_periods())

    @cached_property
    def sums(self) -> Sketches:
        """Spans x clients x width."""
        place = {client: at for at, client in enumerate(self.past.clients)}
        sums = np.zeros((len(self.past.spans), len(place), self.clean.width), np.float32)
        for own, span in zip(sums, self.past.spans, strict=True):
            own[[place[client] for client in span.clients]] = self.clean.unexplained(span.sums)
        return sums

    def alignments(self, search: Search, candidates: Sequence[Candidate], step: str) -> Values:
        """Spans x candidates x clients: how far a client's updates went the trigger's way.

        That is the direction in which the weights would obey it more, less all that clean examples
        explain. Honest data has no reason to push that way.
        """
        case = search.case
        slopes = (
            self.clean.of(case, one.test_set(case, EXAMPLES)[1], [one.pair[1]])
            for one in search.track(candidates, step, len(candidates))
        )
        parts = []
        while some := list(islice(slopes, AT_ONCE)):
            directions = unit(self.clean.unexplained(unit(np.stack(some))))
            parts.append(directions @ self.sums.swapaxes(1, 2))
        return np.concatenate(parts, axis=1, dtype=float)

    def split(self, alignments: Values, period: slice) -> tuple[Values, Values]:
        """For each candidate, how far the highest few clients stand out, and the others' variance.

        Both are of cosines, so the size of an update hides nothing. The others are just over half.
        """
        present = np.flatnonzero(self.past.update_counts[period].sum(axis=0))
        lengths = np.linalg.norm(self.sums[period].sum(axis=0)[present], axis=1).clip(1e-20)
        cosines = np.sort(alignments[period].sum(axis=0)[:, present] / lengths)
        count = len(present)
        highest = cosines[:, ::-1][:, : max(1, count // 2)] - cosines[:, [(count - 1) // 2]]
        together = highest.cumsum(axis=1) / np.sqrt(np.arange(1, highest.shape[1] + 1))
        # By chance alone the sum grows with the number of clients.
        excess = together.max(axis=1) / max(count**0.25, count**0.5 / 2.5)
        return excess, cosines[:, : count // 2 + 1].var(axis=1, ddof=int(count > 1))
