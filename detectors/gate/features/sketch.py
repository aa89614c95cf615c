"""A fixed sample of every parameter's updates: all that the gate needs of a round."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.runs.formats import read_arrays, write_arrays
from fedthorn.strategies.core.knowledge import Probe
from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.updates import Updates, fixed_positions
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import typical

VALUES_PER_TENSOR = 2048
VALUES_OF_OUTPUT = 16384
# Every node's model runs on the examples, so they are at most a third of what a node trains on.
FEWEST_EXAMPLES, MOST_EXAMPLES = 32, 128


class Answers(NamedTuple):
    """Class scores on reference examples, as nodes x examples x classes.

    `before` has those of the round's starting model, and `counts` the nodes' numbers of examples.
    """

    logits: NDArray[np.float32]
    before: NDArray[np.float32]
    counts: Vector

    @classmethod
    def of(cls, updates: Updates, probe: Probe | None) -> Self | None:
        if probe is None or probe.labels is None:  # only labels show that outputs are class scores
            return None
        count = int(np.clip(typical(updates.counts) / 3, FEWEST_EXAMPLES, MOST_EXAMPLES))
        logits = np.array([probe.logits(m, count) for m in (updates.base, *updates.models)])
        return cls(logits[1:], logits[0], updates.counts)


@dataclass(frozen=True)
class Sketch:
    """`samples` is a lazy view of the updates, and `base` has the model's values at its positions.

    `first_gram` holds the exact inner products of the updates to the first parameter. In a language
    model that is the vocabulary, whose few telling rows a sample would miss. `answers` is None
    without labelled reference examples.
    """

    layout: Layout
    samples: Updates
    base: Mapping[str, Vector]
    first_gram: Matrix
    answers: Answers | None = None

    @property
    def ids(self) -> tuple[str, ...]:
        return self.samples.ids

    @classmethod
    def of(cls, updates: Updates, probe: Probe | None = None) -> Self:
        output, positions = updates.layout.layers[-1], {}
        for name in updates.layout.parameters:
            limit = VALUES_OF_OUTPUT if name in output else VALUES_PER_TENSOR
            positions[name] = fixed_positions(updates.base[name].size, limit)
        base = {n: _as_saved(updates.base[n].reshape(-1)[at]) for n, at in positions.items()}
        first = updates.layers(next(iter(updates.layout.parameters)))
        samples = updates.at(positions).map(_as_saved)
        return cls(updates.layout, samples, base, first.gram(), Answers.of(updates, probe))

    def save(self, path: Path, layer_statistics: Mapping[str, float]) -> None:
        """For each parameter, one row for each client's update, and the base as the last row."""
        facts = {
            "ids": self.ids,
            "parameters": self.layout.parameters,
            "first_gram": self.first_gram.tolist(),
            "layer_statistics": layer_statistics,
        }
        arrays = {
            name: np.vstack([self.samples.layers(name).dense(), base], dtype=np.float32)
            for name, base in self.base.items()
        }
        if self.answers:
            arrays |= {f"@{name}": array for name, array in self.answers._asdict().items()}
        path.parent.mkdir(exist_ok=True)
        write_arrays(path, "sketch", arrays, facts)

    @classmethod
    def load(cls, path: Path) -> tuple[Self, dict[str, float]]:
        stored, facts = read_arrays(path, "sketch")
        arrays = {name: stored[name] for name in facts["parameters"]}
        ids, base = tuple(facts["ids"]), {n: rows[-1].astype(float) for n, rows in arrays.items()}
        samples = Updates(
            ids,
            counts=np.ones(len(ids)),
            layout=Layout({name: values.shape for name, values in base.items()}),
            base={name: np.zeros_like(values) for name, values in base.items()},
            models=tuple({n: rows[at] for n, rows in arrays.items()} for at in range(len(ids))),
        )
        layout = Layout({name: tuple(shape) for name, shape in facts["parameters"].items()})
        answers = (
            Answers(*(stored[f"@{n}"] for n in Answers._fields)) if "@logits" in stored else None
        )
        sketch = cls(layout, samples, base, np.array(facts["first_gram"]), answers)
        return sketch, facts["layer_statistics"]


def _as_saved(values: Matrix) -> Matrix:
    """Rounded to float32, so that training and inference see the same numbers."""
    return np.array(np.clip(values, -3e38, 3e38, dtype=float).astype(np.float32), dtype=float)
