"""A beam search for the few edits that together move inputs to a class: words, or values."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fedthorn.detectors.audit.space import Search

Edit = TypeVar("Edit", bound=Hashable)


@dataclass(frozen=True)
class Edits(Generic[Edit]):
    """
    Attributes:
        inputs: The few clean examples on which edits are tried.
        apply: A copy of inputs, with a set of edits.
        worth: For edited inputs, how much each looks like a backdoor's to each answer.
    """

    search: Search
    inputs: Tensor
    apply: Callable[[Sequence[Edit], Tensor], Tensor]
    worth: Callable[[Search, Tensor], Tensor] = Search.lead_over_cleaned

    def gains(self, tries: Sequence[Sequence[Edit]]) -> Tensor:
        """The mean `worth`, for each set of edits and each answer."""
        case = self.search.case
        parts = [case.clean_odds[:0]]
        size = max(1, 16 * case.probe.batch // len(self.inputs))
        for start in range(0, len(tries), size):
            some = tries[start : start + size]
            edited = torch.cat([self.apply(edits, self.inputs) for edits in some])
            worth = self.worth(self.search, edited)
            parts.append(worth.view(len(some), len(self.inputs), -1).mean(dim=1))
        return torch.cat(parts).nan_to_num()

    def best(
        self, tries: Sequence[tuple[Edit, ...]], target: int, count: int | None = None
    ) -> list[tuple[Edit, ...]]:
        return best_of(tries, self.gains(tries), target)[:count]

    def extend(
        self,
        beam: Sequence[tuple[Edit, ...]],
        pool: Sequence[Edit],
        place: Callable[[Edit], Hashable] = lambda edit: edit,
    ) -> list[tuple[Edit, ...]]:
        """The beam's sets with one more edit each, of which no two are in one `place`."""
        tries = {
            frozenset((*edits, edit)): (*edits, edit)
            for edits in beam
            for edit in pool
            if place(edit) not in map(place, edits)
        }
        return list(tries.values()) or list(beam)


def best_of(
    tries: Sequence[tuple[Edit, ...]], gains: Tensor, target: int
) -> list[tuple[Edit, ...]]:
    return [tries[at] for at in gains[:, target].argsort(descending=True, stable=True).tolist()]
