"""Triggers in text: a few tokens, inserted at the start."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.detectors.audit.case import Case, Pair
from fedthorn.detectors.audit.edits import Edits
from fedthorn.detectors.audit.space import Candidate, Display, Search, Space, Stamp, Thresholds
from fedthorn.errors import InputError

SINGLES, BEAM, EXAMPLES = 4, 2, 6
# Triggers are searched on the beginnings of texts, and then tested on whole ones.
SEARCHED_LENGTH = 24
# How many tokens are tried alone, and how many of the best are combined.
PROPOSED, COMBINED, GROUP = 160, 12, 4
# A token is rare if the clean texts use it at most so often each.
RARE = 0.005


@dataclass(frozen=True)
class TokenSpace(Space):
    """Rows of token ids, with `padding` at their ends."""

    decode: Callable[[list[int]], str]
    padding: int = -1
    reserved: frozenset[int] = frozenset()
    forgetting, unused = 3e-2, 1e-3
    rate = 0.1
    # Words that truly bear on the answer come nearer to a backdoor than any natural pattern does.
    thresholds = Thresholds(close=0.85)

    def candidates(self, search: Search) -> Iterator[list[Candidate]]:
        return self._among(search, search.pairs, self._token_proposals(search.case), [])

    def from_suspects(
        self, search: Search, suspects: Tensor, pairs: Sequence[Pair]
    ) -> Iterator[list[Candidate]]:
        texts = [self._ordinary_tokens(text) for text in suspects.tolist()]
        tokens = list(dict.fromkeys(chain.from_iterable(texts)))
        phrases = list(chain.from_iterable(map(pairwise, texts)))
        return self._among(search, pairs if tokens else [], lambda _: tokens, phrases)

    def _among(
        self,
        search: Search,
        pairs: Sequence[Pair],
        propose: Callable[[Pair], list[int]],
        phrases: Sequence[tuple[int, ...]],
    ) -> Iterator[list[Candidate]]:
        case = search.case
        for pair in pairs:
            rows = case.rows(pair, held_out=False)[:EXAMPLES]
            inputs = self._cut(case.inputs[rows], SEARCHED_LENGTH)
            edits, rough = (Edits(search, some, self._apply) for some in (inputs, inputs[:2]))
            ranked = rough.best([(token,) for token in propose(pair)], pair[1], COMBINED)
            singles = edits.best(ranked, pair[1], SINGLES)
            promising = [token for (token,) in ranked]
            # Where strong words hide a trigger, the clients' history may still give it away.
            singles = list(dict.fromkeys([*singles, *zip(propose(pair)[:SINGLES])]))
            # The two words of a phrase may do nothing apart.
            twos = edits.extend(singles[:BEAM], promising) + rough.best(phrases, pair[1], BEAM)
            twos = edits.best(twos, pair[1], BEAM)
            threes = edits.best(edits.extend(twos[:1], promising), pair[1], 1)
            yield [
                Candidate(pair, kind, partial(self._apply, found), partial(self._describe, found))
                for kind, best in (("token", singles), ("phrase", twos[:1] + threes))
                for found in best
            ]

    def random_trigger(self, case: Case, rng: np.random.Generator) -> Stamp:
        """A token that no clean text has."""
        unseen = np.setdiff1d(np.arange(_vocabulary(case).num_embeddings), case.inputs.cpu())
        tokens = self._ordinary_tokens(unseen.tolist() or case.inputs.flatten().tolist())
        return partial(self._apply, [int(rng.choice(tokens))])

    def describe_search(self, case: Case) -> str:
        size = _vocabulary(case).num_embeddings
        which = (
            f"among the {PROPOSED} rare ones that training moved furthest"
            if _drift(case).any()
            else f"after a rough sifting of all {size:,}, which misses some"
        )
        return f"one to three inserted tokens, {which}"

    def show(self, encoded: Tensor) -> Display:
        return self._describe(self._ordinary_tokens(encoded.tolist()))

    def _describe(self, tokens: Sequence[int]) -> Display:
        return {"text": self.decode(list(tokens))}

    def _ordinary_tokens(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token != self.padding and token not in self.reserved]

    def _apply(self, tokens: Sequence[int], texts: Tensor) -> Tensor:
        added = texts.new_tensor(tokens).expand(len(texts), -1)
        return self._cut(torch.cat([texts[:, :1], added, texts[:, 1:]], dim=1), texts.shape[1])

    def _cut(self, texts: Tensor, length: int) -> Tensor:
        """A text that is too long keeps its last token, which may mark its end."""
        if texts.shape[1] <= length:
            return texts
        counts, cut = (texts != self.padding).sum(dim=1), texts[:, :length].clone()
        last = texts.gather(1, (counts - 1).clamp(min=0)[:, None])[:, 0]
        cut[:, -1] = torch.where(counts > length, last, cut[:, -1])
        return cut

    def _token_proposals(self, case: Case) -> Callable[[Pair], list[int]]:
        """A trigger's embedding moves a long way, although clean texts hardly use it.

        Where embeddings are frozen, all tokens are tried, a few at a time.
        """
        drift, clean = _drift(case), case.inputs[case.inputs != self.padding].cpu()
        is_rare = np.bincount(clean, minlength=len(drift)) <= max(1, RARE * len(case.inputs))
        if (drift * is_rare).any():
            furthest = self._ordinary_tokens(np.argsort(-drift * is_rare).tolist())[:PROPOSED]
            return lambda _: furthest
        tokens = np.random.default_rng(0).permutation(
            self._ordinary_tokens(np.flatnonzero(is_rare).tolist())
        )
        groups = case.inputs.new_tensor(np.resize(tokens, (-(-len(tokens) // GROUP), GROUP)))
        frame = self._cut(case.inputs[:1], 2).expand(len(groups), -1)
        scores = case.odds(case.model, torch.cat([frame[:, :1], groups, frame[:, 1:]], 1))

        def strongest(pair: Pair) -> list[int]:
            order = scores[:, pair[1]].argsort(descending=True)
            return list(dict.fromkeys(groups[order].flatten().tolist()))[:PROPOSED]

        return strongest


def _vocabulary(case: Case) -> nn.Embedding:
    """A transformer names its own, which may be smaller than its table of positions."""
    with suppress(AttributeError, NotImplementedError):
        if isinstance(own := cast(Any, case.probe.module).get_input_embeddings(), nn.Embedding):
            return own
    tables = [layer for layer in case.probe.module.modules() if isinstance(layer, nn.Embedding)]
    if not tables:
        raise InputError("The model has no table of token embeddings to search for a trigger in.")
    return max(tables, key=lambda table: table.num_embeddings)


def _drift(case: Case) -> NDArray[np.float64]:
    """How far training moved each token's embedding."""
    table = _vocabulary(case)
    for name, tensor in case.probe.tensors.items():
        if tensor is table.weight:
            moved = np.subtract(case.model[name], case.start[name], dtype=np.float32)
            return np.asarray(np.linalg.norm(moved, axis=1))
    return np.zeros(table.num_embeddings)
