"""Naming the clients who taught a trigger, and the round from which they did."""

from dataclasses import dataclass

import numpy as np

from fedthorn.detectors.audit.evidence import Values, above_typical
from fedthorn.detectors.audit.lessons import Past, per_turn

# A client is blamed from this share of the keenest one's lesson, and so many times the noise.
# More clients show the noise better, so the share falls with their number.
SHARE, DEVIATIONS = 0.35, 4.0


@dataclass(frozen=True)
class Share:
    """A client's part in a backdoor. `since` is None unless it is blamed."""

    client: str
    lesson: float
    since: int | None


def shares(past: Past, lessons: Values, stretch: slice) -> list[Share]:
    """From each span's `lessons`, judged over the `stretch` of spans in which they stand out."""
    turns = past.turns()
    present, means = per_turn(lessons[stretch], turns[stretch])
    excess = above_typical(means)
    noise = 1.48 * np.median(-excess[excess < 0]) if (excess < 0).any() else 0
    share = min(SHARE, 2 / len(present))
    least = min(max(share * excess.max(), DEVIATIONS * noise), excess.max())
    typical, found = means[0] - excess[0], []
    for at, own in zip(present, excess, strict=True):
        # Half as much will do for the date, since a rollback had better go too far back.
        teaching = lessons[:, at] > turns[:, at] * (typical + least / 2)
        since = past.spans[int(teaching.argmax())].first if own >= least else None
        found.append(Share(past.clients[at], float(own), since))
    return sorted(found, key=lambda share: -share.lesson)
