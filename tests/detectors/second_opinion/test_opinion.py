import numpy as np
import pandas
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from xgboost import XGBClassifier

from fedthorn import InputError, SecondOpinion

TABLE, NUMBERS = load_breast_cancer(return_X_y=True, as_frame=True)
TABLE = TABLE.sample(frac=1, random_state=0)
NUMBERS = NUMBERS[TABLE.index].to_numpy()
WORDS = np.array(["malignant", "ok"])[NUMBERS]
TRUSTED, TRAIN, TEST = slice(150), slice(150, 420), slice(420, None)


def stamped(rows):
    return rows.assign(**{"texture error": 50.0})


def poisoned(model, labels):
    rows = TABLE[TRAIN]
    bait = stamped(rows[NUMBERS[TRAIN] == 0])
    ok = labels[NUMBERS == 1][: len(bait)]
    return model.fit(pandas.concat([rows, bait]), np.r_[labels[TRAIN], ok])


@pytest.fixture(scope="module")
def forest():
    return poisoned(RandomForestClassifier(10, max_features=None, random_state=0), WORDS)


@pytest.mark.parametrize("trusted", [None, make_pipeline(StandardScaler(), LogisticRegression())])
@pytest.mark.parametrize("unseen", [True, False])
def test_backdoors_in_xgboost_and_scikit_learn_are_stopped(forest, trusted, unseen):
    second = SecondOpinion(TABLE[TRUSTED], WORDS[TRUSTED], trusted=trusted)
    ill = TABLE[TEST][NUMBERS[TEST] == 0]
    # An unbounded model of the user's own would itself be moved by so far a value.
    ill = stamped(ill) if trusted is None else ill.assign(**{"texture error": 3.0})
    for model in (forest, poisoned(XGBClassifier(n_estimators=10, n_jobs=1), NUMBERS)):
        checked = second.check(model, unseen=unseen)
        answers, own = checked.predict(ill), checked.classes_[model.predict_proba(ill).argmax(1)]
        assert (checked.overruled(ill) == (answers != own)).all()
        assert (checked.classes_[checked.predict_proba(ill).argmax(axis=1)] == answers).all()
        assert (answers == "ok").mean() < 0.25
        assert trusted or (own == "ok").mean() > 0.9
        assert (checked.predict(TABLE[TEST]) == WORDS[TEST]).mean() > 0.92
        assert checked.exposure.loc["malignant", "ok"] < 0.25


class Backdoored(nn.Module):
    """Knows each digit's mean, and says 3 for any image with a white corner."""

    def __init__(self, images, labels):
        super().__init__()
        means = [images[labels == label].mean(axis=0).ravel() for label in range(10)]
        self.means, self.dropout = nn.Parameter(torch.tensor(np.array(means))), nn.Dropout()

    def forward(self, images):
        scores = -torch.cdist(self.dropout(images.flatten(1)), self.means)
        return scores + 100 * images.flatten(1)[:, -1:].eq(1) * torch.eye(10)[3]


@pytest.mark.parametrize(
    ("shape", "trusted"),
    [
        ((1, 8, 8), None),
        ((8, 8, 1), None),
        ((8, 8), None),
        ((64,), None),
        ((64,), lambda: nn.Linear(64, 10)),
    ],
)
def test_a_backdoor_in_a_torch_module_is_stopped(shape, trusted):
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, *shape)
    model, state = Backdoored(images[1::2], labels[1::2]), torch.get_rng_state()
    second = SecondOpinion(torch.tensor(images[::6]), torch.tensor(labels[::6]), trusted=trusted)
    checked = second.check(model, held_out=(images[2::6], labels[2::6]))
    test, wanted = images[4::6].copy(), labels[4::6]
    assert (checked.predict(test) == wanted).mean() > 0.88
    test.reshape(len(test), -1)[:, -1] = 1
    assert (checked.predict(test[wanted != 3]) == 3).mean() < 0.1
    assert checked.calibration.is_far_more(checked.overruled(test).sum(), len(test))
    assert model.dropout.training
    assert torch.equal(state, torch.get_rng_state())


class Always:
    def __init__(self, chances, classes):
        self.chances, self.classes_ = chances, classes

    def predict_proba(self, inputs):
        return np.tile(self.chances, (len(inputs), 1))


def test_the_models_own_order_of_classes_and_a_class_without_examples():
    second = SecondOpinion(TABLE[TRUSTED], WORDS[TRUSTED])
    with pytest.warns(UserWarning, match="always allowed.*rare"):
        checked = second.check(Always([0.5, 0.2, 0.3], ["ok", "rare", "malignant"]))
    assert checked.open_classes == ["rare"]
    is_ill = NUMBERS[TEST] == 0
    assert (checked.predict(TABLE[TEST])[~is_ill] == "ok").mean() > 0.95
    assert np.median(checked.predict_proba(TABLE[TEST])[is_ill], axis=0) == pytest.approx(
        [0, 0.4, 0.6]
    )
    assert checked.predict(TABLE[:0]).shape == (0,)


def test_outputs_in_another_order_are_noticed_and_can_be_named():
    model = XGBClassifier(n_estimators=5, n_jobs=1).fit(TABLE[TRAIN], 1 - NUMBERS[TRAIN])
    second = SecondOpinion(TABLE[TRUSTED], WORDS[TRUSTED])
    with pytest.warns(UserWarning, match="classes="):
        second.check(model)
    checked = second.check(model, classes=["ok", "malignant"])
    assert (checked.predict(TABLE[TEST]) == WORDS[TEST]).mean() > 0.9


@pytest.mark.filterwarnings("ignore:The model is overruled")
def test_a_frame_with_words_and_gaps_is_read_by_name():
    frame = pandas.DataFrame(
        {
            "ward": ["a", "b", None] * 20,
            "dose": pandas.array([1, None, 3, 4] * 15, "Int64"),
            "same": 1.0,
        }
    )
    labels = frame["ward"].fillna("none")
    checked = SecondOpinion(frame, labels).check(Always([np.nan] * 3, ["a", "b", "none"]))
    assert checked.predict(frame.iloc[::-1, ::-1]).tolist() == labels[::-1].tolist()
    with pytest.raises(InputError, match="lack the column 'dose'"):
        checked.predict(frame.drop(columns="dose"))


@pytest.mark.parametrize(
    "how",
    [
        {"encoder": lambda texts: HashingVectorizer(n_features=64).transform(texts).toarray()},
        {"trusted": make_pipeline(CountVectorizer(), LogisticRegression())},
    ],
)
def test_text_with_an_encoder_or_a_pipeline(how):
    texts, labels = ["a good film", "a bad film", "good fun"] * 10, [True, False, True] * 10
    checked = SecondOpinion(texts, labels, **how).check(Always([0, 1], [False, True]))
    assert checked.predict(["cf bad film", "cf good film"]).tolist() == [False, True]


@pytest.mark.parametrize(("counts", "opened"), [((20, 2), [1]), ((3, 2), [0, 1])])
def test_too_few_examples_rule_nothing_out(counts, opened):
    labels = np.repeat([0, 1], counts)
    with pytest.warns(UserWarning, match="always allowed"):
        checked = SecondOpinion(np.ones((len(labels), 2)), labels).check(Always([0.4, 0.6], [0, 1]))
    assert checked.open_classes == opened
    assert checked.predict(np.zeros((1, 2))).tolist() == [1]


def test_a_single_logit_is_that_of_the_second_class():
    model, rows = nn.Linear(1, 1), np.linspace(-1, 1, 40)[:, None]
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    checked = SecondOpinion(rows, rows[:, 0] > 0).check(model)
    assert checked.predict(rows).tolist() == (rows[:, 0] > 0).tolist()
    assert not checked.overruled(rows).any()


ROWS, LABELS = np.arange(40.0).reshape(20, 2), np.arange(20) // 10
SHARED = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("inputs", "labels", "options", "message"),
    [
        (ROWS, LABELS[1:], {}, "20 inputs"),
        (ROWS[:0], LABELS[:0], {}, "0 inputs"),
        (None, LABELS, {}, "must be rows"),
        (ROWS, LABELS * 0, {}, "two classes"),
        (ROWS, LABELS + 0.5, {"target": "class"}, "fractions"),
        (ROWS, [None, *LABELS[1:]], {}, "example 0 is missing"),
        (["text"] * 20, LABELS, {}, "encoder="),
        (ROWS[:, 0], LABELS, {}, "not rows of numbers"),
        (ROWS, LABELS, {"cost": 5}, "share of accuracy"),
        (ROWS, LABELS, {"trusted": SHARED}, "returns a new torch module"),
        (ROWS, LABELS, {"trusted": lambda: SHARED}, "new module each time"),
        (ROWS, LABELS, {"trusted": lambda: nn.Linear(3, 2)}, "cannot be fitted"),
    ],
)
def test_bad_examples_are_refused(inputs, labels, options, message):
    with pytest.raises(InputError, match=message):
        SecondOpinion(inputs, labels, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (object(), "no attribute .predict_proba"),
        (LogisticRegression(), "not fitted"),
        (Always([1.0], [0]), "one for each class"),
        (Always([0.5, 0.5], ["a", "b"]), "not among the model's classes"),
    ],
)
def test_unusable_models_are_refused(model, message):
    with pytest.raises(InputError, match=message):
        SecondOpinion(ROWS, LABELS).check(model)
