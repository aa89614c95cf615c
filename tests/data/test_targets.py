"""Reading a number or several labels as people write them, and measuring a model of either."""

import json

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedthorn import InputError
from fedthorn.data.scales import Scale
from fedthorn.data.targets.multilabel import MultiLabel
from fedthorn.data.targets.number import Number
from fedthorn.runs.migrations import stored_settings
from fedthorn.tasks.catalog import load_raw_data
from fedthorn.tasks.federated_data import prepare
from tests.support import config
from tests.tasks.tables.support import saved

RNG = np.random.default_rng(0)
X = RNG.normal(size=300).round(7)
DAYS = (np.exp(X) * 900).round(2)
NAMES = np.array(["Cough", "Fever", "Rash"])
HAS = RNG.random((300, 3)) < [0.5, 0.3, 0.1]
SETS = [NAMES[row].tolist() for row in HAS]


def read(path, column, **settings):
    """The names, and the labels in the order of `X`."""
    raw = load_raw_data(config(dataset=path, **settings))
    inputs = raw.inputs.astype(float) if column == "text" else raw.inputs[:, 0]
    return raw.spellings, raw.labels[np.argsort(inputs)[X.argsort().argsort()]]


@pytest.fixture(params=["x", "text"])
def column(request):
    return request.param


@pytest.mark.parametrize(
    "write",
    ["{:.2f}", " {:,.2f} ", "${:,.2f}", "{:.8e}", lambda n: f"{n:.2f}".replace(".", ",")],
    ids=lambda form: getattr(form, "__name__", str(form)),
)
def test_a_number_is_read_however_it_is_written(tmp_path, column, write):
    cells = [*map(getattr(write, "format", write), DAYS)]
    path = saved(tmp_path / "a.csv", pandas.DataFrame({column: X, "label": cells}), sep=";")
    np.testing.assert_allclose(read(path, column, target="number")[1], DAYS)


@pytest.mark.parametrize(
    "write",
    [
        "|".join,
        lambda own: " ; ".join(reversed(own)) or "None",
        lambda own: "".join(f"{word}|" for word in own * 2),
        ", ".join,
        str,
        json.dumps,
    ],
)
def test_joined_labels_are_read_however_they_are_written(tmp_path, column, write):
    cells = [write(own).lower() if at % 7 == 0 else write(own) for at, own in enumerate(SETS)]
    path = saved(tmp_path / "a.csv", pandas.DataFrame({column: X, "label": cells}))
    names, labels = read(path, column, target="labels")
    assert (names, labels.tolist()) == (tuple(NAMES), HAS.tolist())
    with pytest.raises(InputError, match=r"target=labels|has no label"):
        config(dataset=path)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_cell_may_be_a_list_of_words_or_of_flags(tmp_path, column, suffix):
    for at, (cells, names) in enumerate([(SETS, NAMES), (HAS.astype(int).tolist(), "012")]):
        frame, path = pandas.DataFrame({column: X, "label": cells}), tmp_path / f"{at}.{suffix}"
        if suffix == "parquet":
            frame.to_parquet(path)
        else:
            frame.to_json(path, orient="records", lines=True)
        found, labels = read(path, column, target="labels")
        assert (found, labels.tolist()) == (tuple(names), HAS.tolist())


@pytest.mark.parametrize("words", [(0, 1), ("No", "YES "), (False, True), ("", "x"), (-1.0, 1.0)])
def test_columns_of_yes_or_no_need_no_target(tmp_path, column, words):
    flags = pandas.DataFrame(np.array(words)[HAS.astype(int)], columns=NAMES)
    path = saved(tmp_path / "a.csv", flags.assign(**{column: X}))
    names, labels = read(path, column, label_column="rash, Fever,Cough")
    assert (sorted(map(str.title, names)), labels.tolist()) == ([*NAMES], HAS.tolist())


def test_one_column_of_yes_or_no_is_one_label_and_a_long_tail_is_no_list_of_people(tmp_path):
    tags = [
        f"common|tag {'abcdefghij'[n % 10]}{'klmnopqrst'[n // 30]}|c{n % 2}" for n in range(300)
    ]
    path = saved(tmp_path / "a.csv", pandas.DataFrame({"x": X, "Sick": HAS[:, 0], "tags": tags}))
    names, labels = read(path, "x", label_column="sick", target="labels", drop_columns="tags")
    assert (names, labels.tolist()) == (("Sick",), HAS[:, :1].tolist())
    assert len(read(path, "x", label_column="tags", target="labels", drop_columns="sick")[0]) == 103


def test_a_row_whose_label_is_unknown_is_left_out_and_not_taken_for_a_no(tmp_path):
    frame = pandas.DataFrame(HAS.astype(int), columns=NAMES).assign(x=X, days=DAYS).astype(object)
    frame.loc[[3, 5], ["Fever", "days"]] = [["", ""], ["?", "n/a"]]
    path = saved(tmp_path / "a.csv", frame)
    for label_column in ("Cough,Fever", "days"):
        raw = load_raw_data(config(dataset=path, label_column=label_column))
        assert len(raw.labels) == 298
        assert "2 row(s) with a blank label" in raw.notes[0]


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["<5", *DAYS[1:]], {"target": "number"}, "line 2: the column 'label' has '<5'"),
        ([3.5] * 300, {"target": "number"}, "one number in nearly every row"),
        (DAYS, {"target": "number", "target_scale": "5,0"}, "spread above 0"),
        (DAYS, {"target": "number", "partition": "sole-class"}, "needs classes"),
        (SETS, {"target": "labels", "target_scale": "5,1"}, "target-scale is for target=number"),
        ([2] + [1, 0] * 149 + [1], {"label_column": "label,b"}, "'2', which is neither yes nor"),
        (HAS[:, 0], {"label_column": "label,c"}, "no column 'c'"),
        (["a|b"] * 300, {"target": "labels"}, "same labels in every row"),
        ([f"a|p{n}@example.org" for n in range(300)], {"target": "labels"}, "people's names"),
    ],
)
def test_what_cannot_be_the_target_is_named(tmp_path, cells, settings, message):
    frame = pandas.DataFrame({"x": X, "label": cells, "b": HAS[:, 1]})
    with pytest.raises(InputError, match=message):
        config(dataset=saved(tmp_path / "a.csv", frame), **settings)


def test_auto_takes_only_evident_numbers_and_stored_runs_keep_their_classes(tmp_path):
    assert config(dataset=saved(tmp_path / "a.csv", pandas.DataFrame({"x": X, "label": DAYS})))
    joined = pandas.DataFrame({"x": X, "Kind, main": np.where(X > 0, "a|b", "c")})
    table = {"dataset": saved(tmp_path / "b.csv", joined), "label_column": "Kind, main"}
    stored = config(target="class", **table).to_dict()
    earlier = {key: value for key, value in stored.items() if key not in ("target", "target-scale")}
    assert load_raw_data(config(**stored_settings(earlier))).classes == ("a|b", "c")
    assert config(dataset=tmp_path / "a.csv").target == "number"


def test_splits_hold_every_range_and_every_label_in_proportion(tmp_path):
    frame = pandas.DataFrame({"x": X, "days": DAYS, "sets": [*map("|".join, SETS)]})
    table = {"dataset": saved(tmp_path / "a.csv", frame), "group_column": "none"}
    days = prepare(config(label_column="days", drop_columns="sets", **table))
    deciles = np.quantile(days.everything.labels, np.arange(11) / 10)
    assert np.histogram(days.test.labels, deciles)[0].tolist() == [6] * 10
    sets = prepare(config(label_column="sets", target="labels", drop_columns="days", **table))
    assert sets.test.labels[:, 2].sum() == round(HAS[:, 2].sum() / 5)


@given(st.integers(0, 1000))
def test_the_figures_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    number, outputs = Number(scale=Scale(2000.0, 1500.0)), rng.normal(size=(300, 3)).round(1)
    found = number.metrics(lambda: outputs[:, :1], number.encode(DAYS), 0)
    said = outputs[:, 0] * 1500 + 2000
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(DAYS, said))
    assert found["r2"] == pytest.approx(metrics.r2_score(DAYS, said), abs=1e-6)
    found = MultiLabel().metrics(lambda: outputs, HAS.astype(np.float32), 0)
    each = metrics.average_precision_score(HAS, outputs, average=None)
    assert found["average_precisions"] == pytest.approx(each)
    assert found["average_precision"] == pytest.approx(each.mean())
    assert found["f1"] == pytest.approx(metrics.f1_score(HAS, outputs > 0, average="macro"))
