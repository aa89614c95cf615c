"""Every array that is published has passed a privacy wrapper's clipping and noise."""

import numpy as np
import pytest
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
from flwr.serverapp.strategy import FedAdam, FedAvg
from flwr.supercore.privacy_accounting import (
    NeighboringRelation,
    PrivacyConfig,
    PrivacySpent,
    SamplingMethod,
)

from fedthorn import AnomalyGate, Defended, InputError, Thorn
from tests.detectors.test_gate import BASE, HONEST, MODELS, round_detector
from tests.strategies.federations import Sites, flat, huge
from tests.support import assert_same_model, content, one_round

RNG = np.random.default_rng(0)


class Accountant:
    """Flower's protocol, at an epsilon of one for each release."""

    config = PrivacyConfig(
        1e-5, 10, NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION
    )
    releases = 0

    def compose(self, event):
        self.releases += 1

    def get_privacy_spent(self):
        return PrivacySpent(self.releases, 1e-5, self.releases, "counting")

    def state_dict(self):
        return {"releases": self.releases}

    def load_state_dict(self, state):
        self.releases = state["releases"]


def step(strategy, models, base=BASE):
    model, _ = one_round(strategy, base, [m if m is None else content(m) for m in models])
    return flat(model[name] - BASE[name] for name in BASE), model


@pytest.mark.parametrize("defense", ["thorn", "median", "clip+fedavg", "fedavg(momentum=0.5)"])
def test_only_exclusion_is_allowed_around_the_wrapper(defense):
    with pytest.raises(InputError, match="may only leave clients out"):
        Defended(Private(FedAvg(), 1, 1, 10), defense)
    with pytest.raises(InputError, match="may only leave clients out"):
        AnomalyGate(Private(FedAvg(), 1, 1, 10), on_alarm=defense)


@pytest.mark.parametrize("response", ["exclude", "damp", "log"])
@pytest.mark.parametrize("detector", ["default", round_detector(0.4)], ids=["named", "unnamed"])
def test_a_round_with_an_alarm_is_clipped_and_noised(detector, response):
    quiet, noisy = (
        AnomalyGate(Private(FedAvg(), noise, 0.1, 10), detector, on_alarm=response)
        for noise in (0, 1)
    )
    clipped, noised = step(quiet, MODELS)[0], step(noisy, MODELS)[0]
    assert quiet.reports[0].gate.alarm
    assert bool(quiet.reports[0].excluded) == (response == "exclude")
    assert 0.05 < np.linalg.norm(clipped) <= 0.1
    assert (noised - clipped).std() == pytest.approx(0.1 / 10, rel=0.15)


def test_buffers_are_noised_and_variances_floored():
    def statistics():
        mean, variance = RNG.normal(size=(2, 500)).astype("float32")
        return {"running_mean": mean, "running_var": variance**2 / 100, "steps": np.arange(3)}

    models = [model | statistics() for model in HONEST]
    _, model = step(AnomalyGate(Private(FedAvg(), 1, 9, 9)), models, BASE | statistics())
    for name in ("running_mean", "running_var"):
        assert not np.any([model[name] == own[name] for own in models])
    assert model["running_mean"].std() > 1
    assert model["running_var"].min() == np.float32(1e-5)
    assert model["steps"].dtype == np.int64


def test_a_mask_does_not_switch_the_clipping_off():
    mask = {"mask": np.array([0, -np.inf], "float32")}
    gate = AnomalyGate(Private(FedAvg(), 0, 0.1, 9))
    moved, model = step(gate, [own | mask for own in HONEST], BASE | mask)
    assert 0.05 < np.linalg.norm(moved) <= 0.1
    assert list(model["mask"]) == [0, -np.inf]


def test_a_client_that_changes_nothing_cannot_end_the_run():
    moved, _ = step(Defended(Private(FedAvg(), 0, 1e6, 2), "fedavg"), [BASE, HONEST[0]])
    np.testing.assert_allclose(2 * moved, flat(HONEST[0][n] - BASE[n] for n in BASE), atol=1e-6)


@pytest.mark.parametrize("tenth", [MODELS[9], {}, None], ids=["excluded", "invalid", "silent"])
def test_under_an_accountant_whoever_is_left_out_counts_as_no_change(tenth):
    accountant = Accountant()
    gate = AnomalyGate(Private(FedAvg(), 1e-12, 1e3, 10, accountant=accountant))
    replies = [content(m, 10 + at) for at, m in enumerate(HONEST)]
    model, _ = one_round(gate, BASE, [*replies, None if tenth is None else content(tenth)])
    assert_same_model(model, {n: (sum(m[n] for m in HONEST) + BASE[n]) / 10 for n in BASE}, 1e-5)
    assert accountant.releases == 1

    resumed = AnomalyGate(Private(FedAvg(), 1e-12, 1e3, 10, accountant=Accountant()))
    resumed.restore(gate.snapshot())
    assert resumed.privacy_spent().epsilon == 1


def test_moments_that_have_not_passed_the_noise_are_never_stored():
    defended = Defended(Private(FedAdam(), 1, 1, 9), "fedavg")
    step(defended, HONEST)
    assert list(defended.snapshot()["strategy"]) == ["refusal"]
    with pytest.raises(InputError, match="have not passed the privacy noise"):
        defended.restore(defended.snapshot())


def test_the_wrapper_can_go_outside_ours():
    inner = Thorn()
    model, _ = Sites(forge=huge).run(Private(inner, 0.01, 2, 7))
    assert len(inner.reports) == 3
    assert abs(model).max() < 5


@pytest.mark.xfail(strict=True, reason="once clipped, this update shows none of thorn's signs")
def test_a_huge_update_is_left_out_behind_the_wrappers_clipping():
    inner = Thorn()
    Sites(forge=huge).run(Private(inner, 0.01, 2, 7))
    assert all([out.client for out in report.excluded] == ["100"] for report in inner.reports)
