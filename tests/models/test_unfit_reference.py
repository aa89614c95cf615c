"""Reference examples that are not like the clients' data."""

import numpy as np
import pytest
import torch
from torch import nn

from fedthorn import InputError, Reference, aggregate

INPUTS = torch.randn(1600, 12, generator=torch.Generator().manual_seed(0))
INPUTS[:, 11] = 0  # which is there for a trigger
LABELS = INPUTS[:, :3].argmax(dim=1)
CLEAN, TEST = INPUTS[800:1100], slice(1100, None)


def network():
    module = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 3))
    module[0].weight.data[:, 11] = 0
    return module


def federate(examples, defense="thorn", attackers=0, trigger=4, rounds=6):
    """Gives the accuracy, the share of answers that the trigger changes, and the reports."""
    torch.manual_seed(0)
    module, reference, state, reports = network(), Reference(network(), examples), None, []
    model = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    for _ in range(rounds):
        replies = []
        for client, rows in enumerate(torch.arange(800).split(200)):
            inputs, labels = INPUTS[rows], LABELS[rows]
            if client < attackers:
                inputs[::5, 11], labels[::5] = trigger, 0
            module.load_state_dict(model)
            optimizer = torch.optim.SGD(module.parameters(), 0.3)
            for batch in torch.randperm(200).split(40):
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(inputs[batch]), labels[batch]).backward()
                optimizer.step()
            replies.append({name: tensor.clone() for name, tensor in module.state_dict().items()})
        result = aggregate(defense, model, replies, state=state, reference=reference)
        model, state = result.model, result.state
        reports.append(result.report)
    module.load_state_dict(model)
    answers = module(INPUTS[TEST]).argmax(1)
    stamped = module(INPUTS[TEST].index_fill(1, torch.tensor(11), 4)).argmax(1)
    return (answers == LABELS[TEST]).float().mean(), (stamped != answers).float().mean(), reports


def with_cells(place, value):
    examples = CLEAN.clone()
    examples[place] = value
    return examples


@pytest.mark.parametrize("defense", ["thorn", "fedavg+forget(shift=0.05)"])
@pytest.mark.parametrize(
    "examples",
    [
        pytest.param(with_cells(np.s_[:, 5], 5e4 + 2e4 * CLEAN[:, 5]), id="unscaled"),
        pytest.param(with_cells(np.s_[:, 5], 300 * CLEAN[:, 5]), id="another unit"),
        pytest.param(with_cells(np.s_[:, 5], 999), id="a code for a missing column"),
        pytest.param(with_cells(np.s_[7, 5], -99999), id="a code for a missing cell"),
        pytest.param(with_cells(np.s_[:, 1], 0), id="a column of zeros"),
        pytest.param(CLEAN[:2].repeat(100, 1), id="copies of two rows"),
    ],
)
def test_forgetting_is_held_back_and_says_so_before_it_wrecks_the_model(examples, defense):
    accuracy, _, reports = federate(examples, defense)
    assert accuracy > 0.9
    assert not reports[-1].protected
    assert (
        sum("forgetting is held back" in note for report in reports for note in report.notes) == 1
    )


@pytest.mark.parametrize(("attackers", "trigger"), [(1, 4), (2, 4), (2, 40)])
def test_half_of_the_clients_cannot_switch_forgetting_off(attackers, trigger):
    _, changed, reports = federate(CLEAN, "fedavg+forget", attackers, trigger)
    assert not any("orgetting" in note for report in reports for note in report.notes)
    assert changed < 0.02


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (with_cells(np.s_[7, 5], np.nan), None, r"nan at \[7, 5\]"),
        (with_cells(np.s_[9, 0], -np.inf), None, r"-inf at \[9, 0\]"),
        (CLEAN.double() * 1e300, None, "inputs hold"),
        (CLEAN[:, :11], None, "fails on its inputs"),
        (CLEAN.long(), None, "fails on its inputs"),
        (CLEAN * 1j, None, "real numbers"),
        (CLEAN[:0], None, "at least two"),
        (CLEAN, LABELS[:300] + 1, "labels go up to 3"),
        (CLEAN, np.full(300, np.inf), "class numbers"),
        (CLEAN, np.eye(3)[LABELS[:300]], "class numbers"),
    ],
)
def test_examples_that_the_module_cannot_take_are_refused_at_once(inputs, labels, message):
    with pytest.raises(InputError, match=message):
        Reference(network(), inputs, labels)


def test_a_module_may_fill_in_missing_values_itself():
    module = network()
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].nan_to_num())
    assert len(Reference(module, with_cells(np.s_[7, 5], np.nan))) == 300


def test_a_class_that_is_too_rare_among_the_examples_is_named():
    base = {name: tensor.numpy() for name, tensor in network().state_dict().items()}
    models = [base | {"2.bias": base["2.bias"] + at} for at in range(5)]

    def report(rare):
        reference = Reference(network(), CLEAN, np.r_[[1] * rare, [0, 2] * 150][:300])
        return aggregate("thorn", base, models, reference=reference).report

    assert (report(4).protected, report(5).protected) == (False, True)
    assert "too few examples of class 1" in report(4).notes[0]


def test_few_examples_of_wide_inputs_are_not_taken_for_unfit():
    rng, module = np.random.default_rng(0), nn.Linear(60, 4)
    inputs = np.float32(rng.normal(size=(540, 60)) * 0.85 ** np.arange(60))
    base = {name: 0 * tensor.numpy() for name, tensor in module.state_dict().items()}
    errors = np.float32(rng.normal(size=(5, 4, 100)))
    own = zip(errors, inputs[40:].reshape(5, 100, 60), strict=True)
    models = [{"weight": e @ x / 1e3, "bias": e.sum(axis=1) / 1e3} for e, x in own]

    def kept(budget):
        spec, reference = f"fedavg+forget(shift={budget})", Reference(module, inputs[:40])
        return aggregate(spec, base, models, reference=reference).model["weight"]

    np.testing.assert_allclose(kept("auto"), kept("none"), atol=1e-7)


def test_a_secure_sum_shows_examples_that_are_far_off():
    rng, module = np.random.default_rng(0), nn.Linear(12, 3)
    base = {name: 0 * tensor.numpy() for name, tensor in module.state_dict().items()}
    summed = {name: np.float32(rng.normal(size=array.shape)) for name, array in base.items()}
    reference = Reference(module, with_cells(np.s_[:, 5], 5e4 * CLEAN[:, 5]))
    outcome = aggregate("thorn", base, [summed] * 4, reference=reference)
    assert any("forgetting is held back" in note for note in outcome.report.notes)
    np.testing.assert_allclose(outcome.model["weight"], summed["weight"], rtol=0.05)


@pytest.mark.parametrize(("lacking", "is_told"), [(0.05, False), (0.15, False), (0.25, True)])
def test_clients_lose_at_most_the_budget_of_an_input_that_the_examples_lack(lacking, is_told):
    """With one output, the share that they would lose is the lacking input's of the energy."""
    weight = np.float32([[1 - lacking, lacking]]) ** 0.5
    models, base = [{"weight": weight * at} for at in (0.9, 1, 1.1)], {"weight": 0 * weight}
    reference = Reference(nn.Linear(2, 1, bias=False), CLEAN[:, [0, 11]])
    outcome = aggregate("fedavg+forget", base, models, reference=reference)
    assert outcome.model["weight"][0, 1] / weight[0, 1] == pytest.approx(1 - 0.02 / lacking, 1e-2)
    assert any("held back" in note for note in outcome.report.notes) == is_told
