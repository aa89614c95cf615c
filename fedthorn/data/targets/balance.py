"""Class weights, so that a rare class or label is learned and flagged.

With p the shares of the classes, an example of class c counts p[c] ^ -WEIGHTING in the loss, which
is taken on the outputs + (1 - WEIGHTING) log p: logit adjustment, after Menon et al., 2021. The
outputs then aim at the scores of equally common classes, and the outputs + log p at the true
probabilities. The latter holds whatever p is, so a wrong p moves only the default threshold.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.specs import listed_names
from fedthorn.data import personal
from fedthorn.data.examples import Labels
from fedthorn.data.targets import labels as spelling
from fedthorn.data.targets.precision import threshold_rows
from fedthorn.data.targets.target import Scored, TargetSettings
from fedthorn.errors import InputError, printable

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Shares = NDArray[np.float64]

# A class is rare under this part of an even share: 5% among two classes, and 1% among ten.
RARE = 0.1
# A class of fewer rows cannot be learned, and may be a slip of the pen. It gets no weight.
FEWEST_ROWS = 10
# At 1, one rare example throws the model off. At 0, weight decay undoes what so few teach.
WEIGHTING = 0.3
MOST_TABLES = 20
_LEAST_CLAIM = 1e-4


@dataclass(frozen=True)
class Weighted(Scored):
    """A target whose outputs stand for classes or labels, of which some may be rare.

    Attributes:
        shares: The share of the examples that have each, or 0 for one that gets no weight.
        thresholds: The probability from which an output is flagged, by its position.
    """

    class_weight: str = "none"
    shares: tuple[float, ...] = ()
    thresholds: tuple[tuple[int, float], ...] = ()

    @abstractmethod
    def even_share(self, outputs: int) -> float: ...

    @abstractmethod
    def log_prior(self, outputs: int) -> tuple[float, ...]:
        """What to add to the outputs for the logits of the probabilities."""

    @abstractmethod
    def _weights(self, outputs: int) -> Shares:
        """How much an example of each counts in the loss."""

    @abstractmethod
    def rankings(
        self, outputs: NDArray[Any], labels: Labels, at: int
    ) -> tuple[Shares, NDArray[np.bool_], NDArray[np.bool_]]:
        """Of one output: its log-odds, which rows have it, and which it flags."""

    def under(self, config: TargetSettings) -> Self:
        given = "" if config.class_weight == "none" else config.class_shares
        try:
            shares = tuple(map(float, listed_names(given)))
        except ValueError:
            shares = (-1,)
        if shares and not (all(0 <= share <= 1 for share in shares) and any(shares)):
            raise InputError("Write class-shares as numbers from 0 to 1, as in 0.005,0.995.")
        return replace(self, class_weight=config.class_weight, shares=shares)

    def settings_for(self, where: str, labels: Labels) -> dict[str, object]:
        counts = np.array(self.counts(labels, 0))
        if self.shares and len(self.shares) != len(counts):
            raise InputError(
                f"class-shares has {len(self.shares)} shares, and {where} needs {len(counts)}. "
                "Leave it out, and they are counted."
            )
        return self.settings_for_shares(counts * (counts >= FEWEST_ROWS) / len(labels))

    def settings_for_shares(self, shares: Shares) -> dict[str, object]:
        is_wanted = self._rare(shares) if self.class_weight == "auto" else shares.any()
        if self.class_weight == "none" or not is_wanted:
            return {}
        return {"class-shares": ",".join(f"{share:.3g}" for share in shares)}

    @property
    def lacks_shares(self) -> bool:
        return self.class_weight != "none" and not self.shares

    def rare(self, labels: Labels | None = None) -> list[int]:
        """Without weights, a test set's `labels` say which they are."""
        if self.class_weight != "none" or labels is None:
            return self._rare(np.array(self.shares))
        counts = np.array(self.counts(labels, 0))
        return self._rare(counts * (counts > 1) / len(labels))

    def with_thresholds(self, given: float | Mapping[str, float], names: Sequence[str]) -> Self:
        if isinstance(given, Mapping):
            found = {spelling.class_number("class", k, names): v for k, v in given.items()}
        elif not (found := dict.fromkeys(self.rare(), given)):
            raise InputError(
                "The run has no rare class, so say which class the threshold is for, as in "
                f"--threshold '{printable(names[-1])}={printable(given)}'."
            )
        for value in found.values():
            if not isinstance(value, int | float | np.floating) or not 0 < value <= 1:
                raise InputError(
                    f"A threshold is a probability above 0, such as 0.2, not {printable(value)}."
                )
        return replace(self, thresholds=tuple((at, float(found[at])) for at in sorted(found)))

    def threshold_tables(
        self, outputs: Callable[[], NDArray[Any]], labels: Labels, names: Sequence[str]
    ) -> dict[str, list[dict[str, Any]]]:
        if not (len(labels) and (rare := self.rare(labels)[:MOST_TABLES])):
            return {}
        scores = outputs()
        tables = {names[at]: threshold_rows(*self.rankings(scores, labels, at)) for at in rare}
        return {name: rows for name, rows in tables.items() if rows}

    def _padded(self, outputs: int) -> Shares:
        """A deployment's sites may add classes to those that the server counted."""
        return np.concatenate([self.shares, np.zeros(outputs)])[:outputs]

    def _rare(self, shares: Shares) -> list[int]:
        limit = RARE * self.even_share(max(1, int(np.count_nonzero(shares))))
        return [at for at, share in enumerate(shares) if 0 < share < limit]


@lru_cache(maxsize=4)
def loss_terms(target: Weighted, outputs: int, device: "torch.device") -> tuple["Tensor", "Tensor"]:
    """The offsets of the outputs in the loss, and the weights."""
    import torch

    offsets = (1 - WEIGHTING) * np.array(target.log_prior(outputs))
    both = torch.tensor(np.stack([offsets, target._weights(outputs)]), dtype=torch.float32)
    return both[0].to(device), both[1].to(device)


def told_shares(counts: Sequence[int], rows: int) -> list[float]:
    """What a site says of its classes: to the nearest power of two, and nothing of tiny ones."""
    return [2.0 ** round(np.log2(n / rows)) if n >= personal.FEWEST else 0.0 for n in counts]


def agreed_shares(claims: Sequence[object], outputs: int) -> Shares:
    """The mean of the sites' claims, where a few cannot make a rare class pass for a common one.

    A median would not do, since most sites may hold none of a class.
    """
    sound = [
        claim
        for claim in claims
        if isinstance(claim, list)
        and len(claim) == outputs
        and all(isinstance(share, float) and 0 <= share <= 1 for share in claim)
    ]
    shares, liars = np.zeros(outputs), max(1, len(sound) // 4) * (len(sound) > 2)
    for at, column in enumerate(np.array(sound).T):
        if len(held := np.sort(column[column > 0])):
            outvoted = held[max(0, len(held) - 1 - liars)]
            most = max(outvoted, RARE / max(2, outputs))
            shares[at] = max(held.clip(max=most).sum() / len(sound), _LEAST_CLAIM)
    return shares
