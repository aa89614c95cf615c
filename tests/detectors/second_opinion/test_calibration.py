"""The oracle is a known population: many fresh rows show what a calibration truly costs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedthorn.detectors.second_opinion.calibration import Calibration
from fedthorn.detectors.second_opinion.folds import Trial
from fedthorn.detectors.second_opinion.for_classes import ForClasses
from fedthorn.detectors.second_opinion.slack import Scored
from fedthorn.errors import InputError

calibrate = ForClasses().calibrate

EVEN = (0.25, 0.25, 0.25, 0.25)


def population(rows, seed, shares=EVEN):
    """The trusted model sees one noisy view of the label, and the checked one that and another."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(range(len(shares)), np.round(rows * np.array(shares)).astype(int))
    first, second = (
        signal
        * (signal * np.eye(len(shares))[labels] + rng.normal(size=(len(labels), len(shares))))
        for signal in (2, 1.2)
    )
    return Scored(labels, first + second, first + np.log(shares) / 2)


def trial_of(rows):
    learned = 0.4 * np.eye(rows.trusted.shape[1])[rows.labels]
    return Trial(rows.labels, rows.trusted, rows.trusted + learned)


def truth(rows, slack):
    allowed = rows.trusted >= rows.trusted.max(axis=1, keepdims=True) - slack
    before, after = rows.model.argmax(axis=1), np.where(allowed, rows.model, -np.inf).argmax(axis=1)
    return allowed, (before == rows.labels) * 1.0 - (after == rows.labels), before != after


def test_the_cost_exposure_and_overruled_share_hold_on_fresh_rows():
    fresh, costs, bounds, errors = population(20_000, 99), [], [], []
    for seed in range(12):
        rows = population(400, seed)
        found = calibrate(trial_of(rows), rows.model, 0.01, unseen=True)
        allowed, lost, overruled = truth(fresh, found.slack)
        costs.append(lost.mean())
        bounds.append(found.cost_at_most)
        exposure = np.array([allowed[fresh.labels == source].mean(axis=0) for source in range(4)])
        errors.append(np.nanmean(found.exposure - exposure))
        assert found.cost == pytest.approx(truth(rows, found.slack)[1].mean())
        assert found.expected_overruled == pytest.approx(overruled.mean(), abs=0.025)
        assert not found.is_far_more(overruled.sum(), len(overruled))
    # A check that allows everything would cost nothing, so most of the budget must be used.
    assert 0.005 < np.mean(costs) < 0.01
    assert max(costs) < 0.02
    assert (np.array(costs) <= bounds).sum() >= 11
    assert abs(np.mean(errors)) < 0.01


@pytest.mark.parametrize("unseen", [True, False])
@pytest.mark.parametrize("rare", [0.02, 0.06])
def test_a_rare_class_keeps_its_recall(unseen, rare):
    shares = (1 - rare, rare)
    fresh, lost = population(50_000, 99, shares), []
    for seed in range(12):
        rows = population(400, seed, shares)
        slack = calibrate(trial_of(rows), rows.model, 0.01, unseen=unseen).slack
        lost.append(truth(fresh, slack)[1][fresh.labels == 1].mean())
    assert np.mean(lost) <= 0.05


ROWS = population(200, 0)


@given(arrays(np.float32, ROWS.model.shape, elements=st.floats(width=32)), st.floats(0, 1))
def test_no_model_widens_the_slack_beyond_what_trusted_data_sets(noise, share_perfect):
    is_perfect = np.random.default_rng(0).random((200, 1)) < share_perfect
    scores = np.where(is_perfect, 50 * np.eye(4)[ROWS.labels], noise)
    slack = calibrate(trial_of(ROWS), scores, 0.05, unseen=True).slack
    gaps = ROWS.trusted.max(axis=1) - ROWS.trusted[range(200), ROWS.labels]
    # The conformal 95% quantiles: the 191st of 200, and the 49th of a class's 50.
    caps = [max(np.sort(gaps)[190], np.sort(gaps[ROWS.labels == c])[48]) for c in range(4)]
    assert (slack <= np.add(caps, 1e-3)).all()


def test_rows_that_the_model_may_have_seen_do_not_set_the_slack():
    trial, memorised = trial_of(ROWS), 50 * np.eye(4)[ROWS.labels]
    found = calibrate(trial, memorised, 0.01)
    assert found.cost is None
    assert (found.slack == calibrate(trial, ROWS.model, 0.01).slack).all()
    assert (found.slack < calibrate(trial, memorised, 0.01, unseen=True).slack).all()
    held_out = population(2000, 1)
    found = calibrate(trial, memorised, 0.01, held_out=held_out)
    assert found.cost == pytest.approx(truth(held_out, found.slack)[1].mean())


def test_classes_with_few_examples_or_none_stay_open():
    rows = population(300, 0, (0.5, 0.49, 0.01, 1e-9))
    found = calibrate(trial_of(rows), rows.model, 0.01, unseen=True)
    assert found.open_classes == [2, 3]
    assert (found.exposure[:2, 2:] == 1).all()
    assert np.isnan(found.exposure[2:]).all()


def test_far_more_needs_both_twice_the_share_and_enough_rows():
    found = Calibration(np.zeros(2), np.zeros((2, 2)), None, 0.1, 20, 500, 0.9, 0.5)
    assert found.is_far_more(30, 100)
    assert found.is_far_more(5, 5)
    assert not found.is_far_more(1, 1)
    assert not found.is_far_more(9, 100)
    assert not found.is_far_more(7_500, 100_000)
    assert not found.is_far_more(0, 0)


def test_it_is_rebuilt_from_arrays_and_json():
    found = calibrate(trial_of(ROWS), ROWS.model, 0.01, unseen=True)
    arrays, facts = found.stored()
    again = Calibration.rebuilt(arrays, json.loads(json.dumps(facts, allow_nan=False)))
    np.testing.assert_equal(vars(again), vars(found))
    with pytest.raises(InputError, match="damaged"):
        Calibration.rebuilt(arrays | {"slack": np.full(4, np.nan)}, facts)
