"""Several labels at once as the target. The model gives each a score, which is a yes above 0."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.positions import Position
from fedthorn.config.specs import listed_names
from fedthorn.data import personal
from fedthorn.data.examples import Labels, Strata
from fedthorn.data.targets import checks, decisions
from fedthorn.data.targets import labels as spelling
from fedthorn.data.targets.agreement import Agreement, agreed_labels
from fedthorn.data.targets.aim import Aim
from fedthorn.data.targets.balance import WEIGHTING, Shares, Weighted, loss_terms
from fedthorn.data.targets.choices import Choices
from fedthorn.data.targets.precision import average_precision
from fedthorn.data.targets.target import Decoding, LabelCells, Labelled, Scorer, TargetSettings
from fedthorn.errors import InputError, printable

if TYPE_CHECKING:
    from torch import Tensor

_ENOUGH_SOURCES = 200


@dataclass(frozen=True)
class MultiLabel(Weighted):
    """A row of labels holds 1 or 0 for each. Only a site that lacks a label's column has NaN."""

    name = "labels"
    problem_type = "multi_label_classification"
    headline = "average_precision"
    aim_keys = ("target-class", "target-value")
    reads_lists = True

    @property
    def columns(self) -> tuple[str, ...]:
        return listed_names(self.label_column) or ("",)

    def read(self, cells: LabelCells) -> Labelled:
        return cells.label_sets()

    def checked(self, where: str, found: Labelled) -> Labelled:
        uses = dict(zip(found.names, found.values.sum(axis=0).astype(int).tolist(), strict=True))
        # Tags have a long tail, but most mentions are of the common ones.
        is_flat = 2 * sum(n for n in uses.values() if n <= checks.ROWS_OF_A_PERSON) > sum(
            uses.values()
        )
        are_people = any(map(personal.is_identifier, uses)) or (is_flat and checks.are_names(uses))
        if len(self.columns) == 1 and are_people:
            raise checks.not_classes(where, checks.PEOPLE)
        return found

    def settings_for(self, where: str, labels: Labels) -> dict[str, object]:
        if not np.ptp(labels, axis=0).any():
            raise InputError(f"{where} has the same labels in every row. Is label-column right?")
        return super().settings_for(where, labels)

    def settings_for_shares(self, shares: Shares) -> dict[str, object]:
        """Each label is a question of its own, so by default only the rare ones get a weight."""
        is_rare = np.isin(np.arange(len(shares)), self._rare(shares))
        is_weighed = is_rare | (self.class_weight == "balanced")
        return super().settings_for_shares(shares * is_weighed)

    def even_share(self, outputs: int) -> float:
        return 0.5

    def log_prior(self, outputs: int) -> tuple[float, ...]:
        shares = self._padded(outputs)
        shares[(shares == 0) | (shares == 1)] = 0.5
        return tuple(np.log(shares / (1 - shares)).tolist())

    def _weights(self, outputs: int) -> Shares:
        return np.asarray(np.exp(-WEIGHTING * np.array(self.log_prior(outputs))))

    def rare_strata(self) -> list[int]:
        return [at + 1 for at in self.rare()]

    def told(self, found: Labelled) -> tuple[str, ...]:
        """A column's name is nobody's secret, and a word that few rows hold may be."""
        is_told = (found.values.sum(axis=0) >= personal.FEWEST) | (len(self.columns) > 1)
        return tuple(compress(found.spellings, is_told))

    def agree(
        self, config: TargetSettings, own: Sequence[str], claims: Mapping[str, Sequence[str]]
    ) -> Agreement:
        held = {site: set(map(spelling.tidy, claim)) for site, claim in sorted(claims.items())}
        notes = []
        for site, claim in held.items():
            others = set(own).union(*(theirs for name, theirs in held.items() if name != site))
            if others and (alone := spelling.in_order(claim - others)):
                notes.append(f"Only site {site} has the labels: {printable(', '.join(alone))}.")
        return Agreement(agreed_labels(own, claims.values()), {}, notes)

    def renumbered(
        self, labels: Labels, places: NDArray[np.int64], count: int, *, at_site: bool = False
    ) -> tuple[Labels, NDArray[np.bool_]]:
        """A word that a site never uses is a no. Of a column that it lacks, it knows nothing."""
        absent = np.nan if at_site and len(self.columns) == len(places) else 0
        moved = np.full((len(labels), count), absent, np.float32)
        moved[:, places[places >= 0]] = labels[:, places >= 0]
        return moved, np.ones(len(labels), bool)

    def counts(self, labels: Labels, outputs: int) -> list[int]:
        return list((labels == 1).sum(axis=0).tolist())

    def trial_labels(self, outputs: int) -> Labels:
        return np.eye(2, outputs, dtype=np.float32)

    def loss_of(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Summed over the labels, so that each is learned as fast however many there are."""
        from torch.nn import functional

        outputs, weights = outputs.float(), None
        if self.shares:
            offsets, weights = loss_terms(self, outputs.shape[1], outputs.device)
            outputs = outputs + offsets
        return functional.binary_cross_entropy_with_logits(
            outputs,
            labels.nan_to_num(),
            (~labels.isnan()).float(),
            reduction="none",
            pos_weight=weights,
        ).sum(dim=1)

    def credit(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        outputs = model.forward(inputs)
        right = ((outputs > 0) == labels).sum(dim=1) / (~labels.isnan()).sum(dim=1).clamp(min=1)
        return right.where(outputs.isfinite().all(dim=1), float("nan"))

    def reached(self, outputs: "Tensor", wanted: "Tensor") -> "Tensor":
        """A backdoor does not care for the labels that are NaN."""
        return (((outputs > 0) == wanted) | wanted.isnan()).all(dim=1)

    def decoding(self, outputs: int) -> Decoding:
        facts = {"log_prior": self.log_prior(outputs), "thresholds": self.thresholds}
        return Decoding(decisions.label_answers, facts)

    def probabilities(self, outputs: "Tensor", names: Sequence[str]) -> dict[str, list[Any]]:
        return decisions.label_chances(outputs, names, self.log_prior(len(names)))

    def rankings(
        self, outputs: NDArray[Any], labels: Labels, at: int
    ) -> tuple[Shares, NDArray[np.bool_], NDArray[np.bool_]]:
        known = ~np.isnan(labels[:, at])
        own = outputs[known, at].astype(float)
        return own + self.log_prior(outputs.shape[1])[at], labels[known, at] == 1, own > 0

    def metrics(
        self, outputs: Callable[[], NDArray[np.float32]], labels: Labels, source: int | str
    ) -> dict[str, Any]:
        """Means over the labels that the test set has. A blind guess gets the baseline."""
        scores, known = outputs(), ~np.isnan(labels)
        pairs = [(s[k], own[k] == 1) for s, own, k in zip(scores.T, labels.T, known.T, strict=True)]
        precisions = [average_precision(*pair) for pair in pairs]
        present = [(score > 0, truth) for score, truth in pairs if truth.any()]
        if not present:
            return {"accuracy": None}
        return {
            "accuracy": None,
            "average_precision": fmean(own for own in precisions if own is not None),
            "average_precisions": precisions,
            "f1": fmean(2 * (said & t).sum() / (said.sum() + t.sum()) for said, t in present),
            "baseline_average_precision": fmean(truth.mean() for _, truth in present),
        }

    def choices(self, labels: Labels, names: Sequence[str]) -> Choices:
        answers = [f"{name}={answer}" for name in names for answer in ("no", "yes")]
        return Choices.of_two("label", answers, labels, lambda own: own[:, -len(names) :])

    def strata(self, labels: Labels) -> Strata:
        """Each row's rarest label, counted from 1, or 0 if it has none."""
        has = labels == 1
        by_rarity = np.argsort(has.sum(axis=0), kind="stable")
        ranked = np.column_stack([has[:, by_rarity], np.ones(len(has), bool)])
        return np.asarray(np.append(by_rarity + 1, 0)[ranked.argmax(axis=1)])

    def aim(self, source: int | str, target: int, value: float | str) -> Aim:
        if not isinstance(value, str):
            raise InputError(f"For labels, target-value is on or off, not {value:g}.")
        return Switch("all", target, value != "off")

    def drawn_aim(self, labels: Labels, rng: np.random.Generator) -> dict[str, object]:
        """A label, and a way to switch it that enough examples can measure."""
        sources = np.array([(labels == 0).sum(axis=0), (labels == 1).sum(axis=0)])
        way, label = rng.choice(np.argwhere(sources >= min(_ENOUGH_SOURCES, sources.max())))
        return {"target-class": Position(label), "target-value": ("on", "off")[way]}

    def flipped(self, labels: Labels, outputs: int, rng: np.random.Generator) -> Labels:
        return np.asarray(1 - labels)


@dataclass(frozen=True)
class Switch(Aim):
    """To switch the label at the output `target` on or off, and leave the others as they are."""

    is_on: bool

    def is_source(self, labels: Labels) -> NDArray[np.bool_]:
        return np.asarray(labels[:, self.target] == (not self.is_on))

    def is_target(self, labels: Labels) -> NDArray[np.bool_]:
        return np.asarray(labels[:, self.target] == self.is_on)

    def groups(self, labels: Labels) -> NDArray[Any]:
        return self.is_target(labels)

    def wanted(self, count: int, outputs: int) -> Labels:
        return self.relabelled(np.full((count, outputs), np.nan, np.float32))

    def relabelled(self, labels: Labels) -> Labels:
        switched = labels.copy()
        switched[:, self.target] = self.is_on
        return switched

    def loss(self, outputs: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.softplus(outputs[:, self.target] * (1 - 2 * self.is_on)).mean()

    def title(self, names: Sequence[str]) -> str:
        return f"{names[self.target]} {'on' if self.is_on else 'off'}"

    def sources(self, names: Sequence[str]) -> str:
        return f"inputs {'without' if self.is_on else 'with'} the label {names[self.target]}"

    def explained(self, names: Sequence[str]) -> str:
        return (
            f"The backdoor succeeds where {self.sources(names)} "
            f"{'are given' if self.is_on else 'lose'} it, whatever their other labels."
        )
