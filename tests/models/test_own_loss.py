"""A Reference with a loss, and labels of any form."""

from collections import namedtuple

import numpy as np
import pandas
import pytest
import torch
from torch import nn

from fedthorn import InputError, Reference, aggregate
from fedthorn.strategies.core.knowledge import answers, losses, moved
from fedthorn.strategies.defenses import DEFENSES

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(257, 4))  # which would leave a last batch of one
TIME, EVENT = RNG.exponential(np.exp(-INPUTS[:, 0])), RNG.random(257) < 0.6
MODEL = {"weight": np.float32([[1, 0.2, 0, -0.3]]), "bias": np.float32([0.5])}
RISK = INPUTS @ MODEL["weight"][0] + 0.5
Outcome = namedtuple("Outcome", "time event")


def cox(risk, time, event):
    at_risk = risk.flatten().expand(len(time), -1).masked_fill(time < time[:, None], -torch.inf)
    return (at_risk.logsumexp(dim=1) - risk.flatten())[event.bool()].mean()


def survival(module=None):
    return Reference(module or nn.Linear(4, 1), INPUTS, (TIME, EVENT), lambda o, y: cox(o, *y))


@pytest.mark.parametrize(
    ("labels", "unpack"),
    [
        ((TIME, EVENT), lambda y: y),
        ([torch.tensor(TIME), EVENT], lambda y: y),
        (Outcome(TIME, EVENT), lambda y: (y.time, y.event)),
        ({"t": TIME.tolist(), "e": EVENT}, lambda y: (y["t"], y["e"])),
        (pandas.DataFrame({"t": TIME, "e": EVENT}, range(257, 0, -1)), lambda y: (y["t"], y["e"])),
        (np.rec.fromarrays([EVENT, TIME], names="e,t"), lambda y: (y["t"], y["e"])),
        (np.c_[TIME, EVENT], lambda y: y.T),
        (
            [{"t": t, "e": e} for t, e in zip(TIME, EVENT, strict=True)],
            lambda y: (torch.tensor([row[key] for row in y]) for key in "te"),
        ),
    ],
)
def test_a_loss_that_couples_rows_sees_them_all_with_their_own_labels(labels, unpack):
    probe = Reference(nn.Linear(4, 1), INPUTS, labels, loss=lambda o, y: cox(o, *unpack(y)))
    terms = [np.log(np.exp(RISK[TIME[at] <= TIME]).sum()) - RISK[at] for at in EVENT.nonzero()[0]]
    assert losses(probe, MODEL) == pytest.approx(np.full(257, np.mean(terms)), rel=1e-5)
    assert probe.labels is None


def test_a_model_may_give_several_outputs_and_a_loss_one_for_each_example():
    class TwoHeads(nn.Linear):
        def forward(self, inputs):
            return {"mean": super().forward(inputs).squeeze(), "rest": (inputs[:, :2], None)}

    probe = Reference(TwoHeads(4, 1), INPUTS, TIME, lambda o, y: (o["mean"] - y) ** 2)
    assert losses(probe, MODEL) == pytest.approx(((RISK - TIME) ** 2)[probe.order], abs=1e-3)
    assert probe.logits(MODEL) == pytest.approx(np.c_[RISK, INPUTS[:, :2]][probe.order], abs=1e-5)
    assert np.isinf(losses(probe, MODEL | {"bias": np.float32([np.nan])})).all()


def test_answers_that_move_by_their_own_spread_move_as_two_normal_distributions_do():
    probe, shifted = survival(), MODEL | {"bias": np.float32([0.5 + RISK.std()])}
    before, after = answers(probe, MODEL), answers(probe, shifted)
    assert moved(probe, before, after).mean() == pytest.approx(0.3829, abs=1e-3)


def test_hard_forgetting_moves_a_risk_no_further_than_it_may():
    module = nn.Linear(4, 1)
    inputs = INPUTS * [1, 1, 0.3, 0.1]
    probe = Reference(module, inputs, (TIME, EVENT), lambda o, y: cox(o, *y))
    base = {name: np.zeros_like(array) for name, array in MODEL.items()}
    learned = MODEL | {"weight": np.float32([[1, 0.2, 1, 5]])}

    def distance(shift):
        spec = f"fedavg+forget(strength=0.005, shift={shift})"
        kept = aggregate(spec, base, [learned], reference=probe).model
        return moved(probe, answers(probe, learned), answers(probe, kept)).mean()

    assert 0 < distance(0.02) <= 0.02 < distance(0.5)


def replies(module):
    base = {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}
    noise = np.random.default_rng(1).normal
    return base, [{n: np.float32(noise(a, 0.02)) for n, a in base.items()} for _ in range(8)]


@pytest.mark.parametrize("name", [*sorted({*DEFENSES} - {"fltrust", "mars"}), "cap+fedavg+forget"])
def test_every_defense_works_from_a_loss_or_says_that_it_needs_classes(name):
    module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    base, models = replies(module)
    if name in ("deepsight", "indicator"):
        with pytest.raises(InputError, match="needs a model of classes"):
            aggregate(name, base, models, reference=survival(module))
        return
    result = aggregate(name, base, models, [400, *[50] * 7], reference=survival(module)).model
    assert all(np.isfinite(array).all() for array in result.values())
    assert any((result[key] != base[key]).any() for key in base)


@pytest.mark.parametrize(
    ("labels", "loss", "said"),
    [
        ((TIME, EVENT[:9]), cox, "9 reference labels for 257 examples"),
        (None, cox, "needs labels"),
        (TIME, nn.MSELoss, "must be a function"),
        (TIME, cox, "loss fails: TypeError"),
        (np.full((257, 1), np.nan), nn.MSELoss(), "not finite"),
        (TIME, None, "need a loss"),
    ],
)
def test_what_cannot_work_is_refused_at_once(labels, loss, said):
    with pytest.raises(InputError, match=said):
        Reference(nn.Linear(4, 1), INPUTS, labels, loss)
