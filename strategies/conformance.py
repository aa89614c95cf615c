"""The checks that every defense must pass, ours and users' own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import safetensors.numpy

from fedthorn.errors import InputError
from fedthorn.strategies.chains import DefenseLike, declares, make_defense, parts_of
from fedthorn.strategies.conformance_network import SHAPES, TinyNetwork
from fedthorn.strategies.core.defense import State
from fedthorn.strategies.core.knowledge import Knowledge
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.core.pipeline import Aggregate, Pipeline, defend
from fedthorn.strategies.core.stage import Stage, is_stage
from fedthorn.strategies.core.validation import Submission, admit
from fedthorn.strategies.defenses.fedavg import FedAvg

_CLIENTS = 13


def check_defense(defense: DefenseLike | Stage) -> None:
    """Raise AssertionError, naming the broken rule, unless the defense or stage behaves.

    It must give the same result for the same seed, for any block size and for any client order,
    leave its inputs alone, keep its memory in a state that survives saving, and return a finite
    step for identical updates, for zero updates, and for one, two and three clients.
    A stage on its own is tried with the mean. One that sets `runs_model` gets a tiny network.
    """
    parts = parts_of(defense)
    name = "+".join(type(part).__name__ for part in parts)
    if all(map(is_stage, parts)):
        parts.insert(sum(hasattr(part, "on_updates") for part in parts), FedAvg())
    trial = _Trial(make_defense(parts), name)
    first = trial.run(trial.models)
    trial.expect_same(first, trial.run(trial.models), "changes between calls with the same seed")
    for columns in (1, 7):
        other = trial.run(trial.models, block_columns=columns)
        trial.expect_same(first, other, "depends on the block size", tolerance=1e-5)
    backwards = trial.run(trial.models, backwards=True)
    trial.expect_same(first, backwards, "depends on the order of clients", tolerance=1e-5)

    try:
        arrays = {name: np.asarray(value, order="C") for name, value in first.state.items()}
        saved = safetensors.numpy.load(safetensors.numpy.save(arrays))
    except Exception as error:
        raise trial.failure(f"returns a state that is not named NumPy arrays ({error})") from error
    later = trial.models[::-1]
    trial.expect_same(
        trial.run(later, number=2, state=first.state),
        trial.run(later, number=2, state=saved),
        "changes when its state is saved and loaded",
    )

    trial.run([trial.models[0]] * _CLIENTS, "identical updates")
    trial.run([trial.base] * _CLIENTS, "zero updates")
    for count in (1, 2, 3):
        try:
            trial.defense.check(count)
        except InputError:
            continue
        trial.run(trial.models[:count], f"{count} client(s)")


class _Trial:
    """A small made-up federation."""

    def __init__(self, defense: Pipeline, name: str) -> None:
        self.defense, self.name = defense, name
        rng = np.random.default_rng(0)
        self.base = {n: rng.normal(size=shape).astype(np.float32) for n, shape in SHAPES.items()}
        self.base["norm.running_var"] = np.full(4, 2, np.float32)
        drift = {name: rng.normal(scale=0.1, size=shape) for name, shape in SHAPES.items()}
        self.server_model, *self.models = [
            {
                name: (array + drift[name] + rng.normal(0, noise, array.shape)).astype(np.float32)
                for name, array in self.base.items()
            }
            for noise in rng.uniform(0.05, 0.15, _CLIENTS + 1)
        ]
        examples = TinyNetwork(rng.random((24, 4, 4)), np.arange(24) % 3)
        probe = examples if declares(defense, "runs_model") else None
        self.known = Knowledge(lambda _: self.server_model, probe)

    def failure(self, fault: str) -> AssertionError:
        return AssertionError(f"{self.name} {fault}.")

    def run(
        self,
        models: Sequence[Model],
        case: str = "ordinary updates",
        *,
        number: int = 1,
        state: State | None = None,
        block_columns: int | None = None,
        backwards: bool = False,
    ) -> Aggregate:
        submissions = [Submission(str(at), model, 20 + at) for at, model in enumerate(models)]
        intake = admit(self.base, Layout.of(self.base), submissions)
        updates = replace(intake.updates, block_columns=block_columns)
        if backwards:
            updates = updates.take(range(len(updates))[::-1])
        intake = replace(intake, updates=updates)
        try:
            result = defend(self.defense, intake, number, 0, state or {}, self.known)
        except Exception as error:
            fault = "writes to its inputs" if "read-only" in str(error) else f"fails on {case}"
            raise self.failure(f"{fault}: {type(error).__name__}: {error}") from error
        if any("not finite" in note or "NaN" in note for note in result.report.notes):
            raise self.failure(f"returns a step that is not finite for {case}")
        return result

    def expect_same(self, a: Aggregate, b: Aggregate, fault: str, tolerance: float = 0) -> None:
        close = all(np.allclose(a.model[n], b.model[n], rtol=0, atol=tolerance) for n in a.model)
        if not close or [v.status for v in a.verdicts] != [v.status for v in b.verdicts]:
            raise self.failure(f"gives a result that {fault}")
