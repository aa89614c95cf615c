"""Each part of a pipeline has its own typed state, and tells the others only through fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedthorn import Defense, Effect, InputError, Outcome, Reference, Stage, Verdict, aggregate
from fedthorn.errors import RunError
from fedthorn.strategies.core.state import from_arrays, to_arrays
from tests.support import assert_same_model

ZERO, ONES = {"w": np.zeros(1)}, [{"w": np.ones(1)}] * 3


@dataclass(frozen=True)
class Tally:
    turns: Mapping[str, int] = field(default_factory=dict)
    seen: frozenset[str] = frozenset()
    last: float | None = None


@dataclass(frozen=True)
class Tallies:
    own: Tally = field(default_factory=Tally)
    others: Mapping[str, Tally] = field(default_factory=dict)
    is_done: bool = False


NAMES = st.text("ab/@ é", max_size=4)
NUMBERS = st.floats(allow_nan=False)
TALLY = st.builds(Tally, st.dictionaries(NAMES, st.integers(0, 99)), st.frozensets(NAMES), NUMBERS)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.builds(Tallies, TALLY, st.dictionaries(st.sampled_from("xy"), TALLY), st.booleans()))
def test_a_state_survives_a_checkpoint_whatever_the_clients_are_called(state):
    stored = safetensors.numpy.save(to_arrays(state))
    assert from_arrays(Tallies, safetensors.numpy.load(stored)) == state


def median(updates, round, **fields):
    return Outcome(updates.median(), [Verdict("aggregated", "")] * len(updates), **fields)


class Counting(Stage):
    state_type = Tally

    def on_step(self, step, updates, round):
        last = (round.state.last or 0) + 1
        note = str(last)
        return Effect(step, state=replace(round.state, last=last), notes=[note])


def test_a_stage_has_its_own_state():
    class Counted(Defense):
        stages = (Counting(),)

        def __call__(self, updates, round):
            assert round.state.keys() <= {"last"}
            state = {"last": round.state.get("last", 0) + np.array(10)}
            return median(updates, round, state=state)

    for defense in (Counted(), [Counted(), Counting()]):
        first = aggregate(defense, ZERO, ONES)
        second = aggregate(defense, ZERO, ONES, state=first.state)
        assert second.report.notes[-1] == "2.0"
    assert aggregate([median, Counting()], ZERO, ONES).report.notes[-1] == "1"


def test_a_users_own_state_of_an_earlier_release_comes_back():
    def remembering(updates, round):
        return median(updates, round, notes=[str(dict(round.state))])

    old = {"own": np.array(7), "last-step": np.array([2], "f4"), "@most-asked": np.array(3)}
    old["@stage/Momentum-1/last-step"] = old.pop("last-step")
    result = aggregate([remembering, "momentum(beta=0.5)"], ZERO, ONES, state=old)
    assert (result.model["w"], result.report.notes[-1]) == (2, "{'own': array(7)}")
    with pytest.raises(InputError, match="newer fedthorn"):
        aggregate("median", ZERO, ONES, state={**result.state, "@format": np.array(99)})


def test_a_state_of_the_wrong_type_is_named():
    with pytest.raises(RunError, match="named arrays, or set state_type"):
        aggregate(lambda updates, round: median(updates, round, state=Tally()), ZERO, ONES)


def test_hooks_and_declarations_count_without_a_base_class():
    class Halve:
        def on_step(self, step, updates, round):
            return Effect(step / 2)

    class Weak:
        protects, __call__ = False, staticmethod(median)

    replies = [{"w": np.full(1, value)} for value in (1.0, 2.0, 4.0)]
    assert aggregate([median, Halve()], ZERO, replies).model["w"] == 1
    assert aggregate(median, ZERO, replies).report.protected
    assert not aggregate(Weak(), ZERO, replies).report.protected


def train(defense):
    """From the second round, the first of five sites undoes the others."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(30, 24), torch.nn.ReLU(), torch.nn.Linear(24, 3))
    reference = Reference(net, torch.randn(200, 30) * torch.logspace(0, -2, 30))
    model = {name: tensor.numpy().copy() for name, tensor in net.state_dict().items()}
    rng, state = np.random.default_rng(1), None
    steps = {name: rng.normal(0, 0.02, array.shape) for name, array in model.items()}
    for first in (1, -1, -1, -1):
        replies = [
            {n: np.float32(a + rng.normal(sign * steps[n], 0.005)) for n, a in model.items()}
            for sign in (first, 1, 1, 1, 1)
        ]
        result = aggregate(defense, model, replies, [100] * 5, state=state, reference=reference)
        model, state = result.model, result.state
    assert result.report.excluded
    return model


def test_naming_thorns_own_stages_changes_nothing():
    model, momentum = train("thorn"), "momentum(beta=0.3)"
    for spec in ("thorn+forget", f"thorn+{momentum}+forget", "cap(earned=true)+thorn"):
        assert_same_model(train(spec), model)
