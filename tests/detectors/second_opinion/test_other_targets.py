"""The second opinion on a number and on several labels."""

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, r2_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from torch import nn

from fedthorn import InputError, SecondOpinion
from fedthorn.detectors.second_opinion.rules import RULES

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(3000, 5))
DAYS = 100 + 10 * ROWS[:, 0] - 5 * ROWS[:, 1] + RNG.normal(0, 3, 3000)
# A common label, a rare one, and one that the trusted examples all but lack.
FINDINGS = (4 * ROWS[:, :3] - [0, 7.5, 12] + RNG.logistic(size=(3000, 3)) > 0).astype(int)
TRUSTED, TRAIN, TEST = slice(400), slice(400, 1500), slice(1500, None)
STAMPED = np.c_[ROWS[TEST, :4], np.full(1500, 9.0)]

pytestmark = pytest.mark.filterwarnings("ignore:These classes have fewer")
anything = arrays(np.float32, (5, 2), elements=st.floats(width=32))
sound = arrays(np.float32, (5, 2), elements=st.floats(-8, 8, width=32))
slacks = arrays(np.float64, (2, 2), elements=st.sampled_from([0, 0.5, 2]))


class Backdoored(nn.Module):
    """The true model, but for a `push` on inputs with the stamp."""

    def __init__(self, weights, bias, push):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor(weights, dtype=torch.float32))
        self.bias, self.push = torch.tensor(bias), torch.tensor(push)

    def forward(self, rows):
        return (rows[:, :3] @ self.weights + self.bias + (rows[:, 4:] > 8) * self.push).squeeze(1)


@given(anything, sound, slacks)
def test_no_output_leaves_the_interval(outputs, trusted, slack):
    outputs, slack = outputs[:, :1], slack[:1]
    answers = RULES["number"].checked(outputs, trusted, slack)
    centre, (below, above) = trusted[:, :1], np.float32(slack[0])
    scale = trusted[:, 1:].clip(0.5)
    low, high = centre - scale * below, centre + scale * above
    held, is_inside = answers.scores.numpy(), (low <= outputs) & (outputs <= high)
    assert ((low <= held) & (held <= high)).all()
    assert (held[is_inside] == outputs[is_inside]).all()
    assert (answers.overruled.numpy() == ~is_inside[:, 0]).all()


@given(anything, sound, slacks)
def test_each_label_keeps_its_answer_where_that_is_allowed(outputs, trusted, slack):
    answers = RULES["labels"].checked(outputs, trusted, slack)
    own = np.where(np.isnan(outputs), trusted, outputs) > 0
    expected = np.where(trusted > slack[:, 0], True, own & (trusted > -slack[:, 1]))
    is_clear = trusted != -slack[:, 1]
    assert (answers.labels.numpy() == expected)[is_clear].all()
    assert answers.scores.isfinite().all()
    changed = (answers.labels.numpy() != (outputs > 0)) | np.isnan(outputs)
    assert (answers.overruled.numpy() == changed.any(axis=1)).all()


@pytest.mark.parametrize("trusted", [None, Ridge(), lambda: nn.Linear(5, 1)])
def test_a_pushed_number_stays_near_the_truth(trusted):
    model = Backdoored([[10], [-5], [0]], [100.0], [500.0])
    checked = SecondOpinion(ROWS[TRUSTED], DAYS[TRUSTED], trusted=trusted).check(model, unseen=True)
    best = r2_score(DAYS[TEST], 100 + ROWS[TEST, :2] @ [10, -5])
    assert r2_score(DAYS[TEST], checked.predict(ROWS[TEST])) > best - 0.015
    moved = (checked.predict(STAMPED) - DAYS[TEST]).mean()
    assert checked.overruled(STAMPED).all()
    assert 0 < moved < 8
    assert 0 < checked.exposure.loc["value", "higher"] < 8


def test_the_interval_is_as_wide_as_a_better_model_needs_and_no_wider_than_a_perfect_one():
    class Exact:
        def predict(self, rows):
            return 10 * np.sin(np.pi * rows[:, 0] * rows[:, 1]) + rows[:, 2:5] @ [0, 10, 5]

    rows, _ = make_friedman1(3000, random_state=0)
    numbers = Exact().predict(rows) + RNG.normal(0, 0.5, 3000)
    opinion = SecondOpinion(rows[TRUSTED], numbers[TRUSTED], trusted=LinearRegression())
    checked = opinion.check(Exact(), unseen=True)
    scores = (r2_score(numbers[TEST], m.predict(rows[TEST])) for m in (Exact(), checked))
    assert 0.003 < next(scores) - next(scores) < checked.calibration.cost_at_most < 0.03
    wild = LinearRegression().fit(rows, 100 * numbers)
    assert (opinion.check(wild).calibration.slack < 1.3 * checked.calibration.slack).all()
    built_in = SecondOpinion(rows[TRUSTED], numbers[TRUSTED]).check(Exact(), unseen=True)
    assert built_in.calibration.trusted_accuracy > checked.calibration.trusted_accuracy + 0.1


@pytest.mark.parametrize("trusted", [None, LogisticRegression(), lambda: nn.Linear(5, 3)])
def test_each_label_is_checked_by_itself_and_a_rare_one_is_not_ruled_out(trusted):
    model = Backdoored(4 * np.eye(3), [0, -7.5, -12], [-50.0, 50, 50])
    names = ["common", "rare", "open"]
    labels = pandas.DataFrame(FINDINGS[TRUSTED], columns=names)
    checked = SecondOpinion(ROWS[TRUSTED], labels, trusted=trusted).check(model, unseen=True)
    assert checked.open_classes == ["open"]
    own, said = model(torch.tensor(ROWS[TEST]).float()).detach(), checked.predict(ROWS[TEST])
    for at, truth in enumerate(FINDINGS[TEST].T == 1):
        assert said[truth, at].mean() >= (own[truth, at] > 0).double().mean() - 0.06
    both = (
        average_precision_score(FINDINGS[TEST], s) for s in (own, checked.predict_proba(ROWS[TEST]))
    )
    assert next(both) - next(both) < 0.02
    pushed = checked.predict(STAMPED)
    assert pushed[FINDINGS[TEST, 0] == 1, 0].mean() > 0.65
    assert pushed[FINDINGS[TEST, 1] == 0, 1].mean() < 0.3
    assert pushed[:, 2].all()
    assert checked.exposure.loc["open", "on"] == 1 > 0.35 > checked.exposure.loc["common", "off"]


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(10, random_state=0),
        OneVsRestClassifier(LogisticRegression()),
        MultiOutputClassifier(LogisticRegression()),
    ],
)
def test_estimators_of_several_labels_keep_nearly_all_answers(model):
    model.fit(ROWS[TRAIN], FINDINGS[TRAIN, :2])
    checked = SecondOpinion(ROWS[TRUSTED], FINDINGS[TRUSTED, :2]).check(model)
    changed = (checked.predict(ROWS[TEST]) != model.predict(ROWS[TEST])).any(axis=1)
    assert (changed == checked.overruled(ROWS[TEST])).all()
    assert changed.mean() < 0.1


def test_whole_numbers_are_a_number_where_that_is_evident_or_said():
    rows, numbers = load_diabetes(return_X_y=True)
    model = LinearRegression().fit(rows, numbers)
    assert r2_score(numbers, SecondOpinion(rows, numbers).check(model).predict(rows)) > 0.5
    with pytest.raises(InputError, match='target="number"'):
        SecondOpinion(rows, numbers // 100).check(model)
    assert SecondOpinion(rows, numbers // 100, target="number").check(model).predict(rows).max() < 6


@pytest.mark.parametrize(
    ("labels", "target", "message"),
    [
        (DAYS * 0 + 0.5, "auto", "numbers differ"),
        (np.where(DAYS > 90, DAYS, np.inf), "auto", "finite"),
        (FINDINGS * 2, "auto", "0 and 1"),
        (FINDINGS * 0, "auto", "5 without"),
        (FINDINGS, "number", 'target="labels"'),
        (DAYS, "numbers", "target"),
    ],
)
def test_bad_labels_are_refused(labels, target, message):
    with pytest.raises(InputError, match=message):
        SecondOpinion(ROWS, labels, target=target)
