"""Labels and flags that sites write otherwise, and labels that are no classes."""

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedthorn import InputError, load_model
from fedthorn.data.targets.agreement import agreement
from fedthorn.data.targets.labels import among
from fedthorn.tasks.catalog import load_raw_data
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.reference_examples import reference_examples
from tests.data.support import SHAPES, write_shapes
from tests.deploy.support import Sites, run, statuses
from tests.support import config, write_reviews
from tests.tasks.tables.support import saved

RNG = np.random.default_rng(0)
WORDS, TRUTHS, DIGITS = ("no", "yes"), ("False", "True"), ("0", "1")


def smokers(label=WORDS, smoker=WORDS, unit=1.0, count=120):
    smokes = np.arange(count) % 2
    sugar = np.random.default_rng(0).normal(100, 20, count).round(1) * unit
    columns = {"smoker": np.array(smoker)[smokes], "label": np.array(label)[smokes]}
    return pandas.DataFrame({"sugar": sugar.round(2), **columns})


def deployed(path, *frames, **settings):
    files = {n: saved(path / f"{n}.csv", frame) for n, frame in zip("abcde", frames, strict=False)}
    grid = Sites({name: {"data": str(file)} for name, file in files.items()})
    quick = {"rounds": 1, "local_epochs": 8, "defense": "fedavg", "model": "linear"}
    return run(path, grid, dataset="site-tables", **quick, **settings)


@pytest.mark.parametrize("other", [WORDS, DIGITS, ("N", "Y"), ("0.0", "1.0")])
def test_a_pooled_file_and_its_reference_have_one_class_for_yes(tmp_path, other):
    path = saved(tmp_path / "a.csv", pandas.concat([smokers(TRUTHS, count=200), smokers(other)]))
    source = load_raw_data(config(dataset=path))
    assert (source.spellings, np.bincount(source.labels).tolist()) == (TRUTHS, [160, 160])
    reference = saved(tmp_path / "b.csv", smokers(other)[1:])
    checked = config(dataset=path, reference=reference, source_class="yes", target_class="no")
    assert np.bincount(reference_examples(checked, prepare(checked)).labels).tolist() == [59, 60]
    assert checked.source_class == 1
    assert len(load_raw_data(config(dataset=path, labels_as_written=True)).classes) == 4


def test_texts_and_image_folders_have_one_class_for_yes(tmp_path):
    parts = [
        pandas.read_csv(write_reviews(tmp_path / "a.csv", 20, w), dtype=str)
        for w in (WORDS, DIGITS)
    ]
    source = load_raw_data(config(dataset=saved(tmp_path / "a.csv", pandas.concat(parts))))
    assert (source.classes, np.bincount(source.labels).tolist()) == (WORDS, [20, 20])
    write_shapes(tmp_path / "images", list(SHAPES)[:3])
    folders = [tmp_path / "images" / name for name in list(SHAPES)[:3]]
    for folder, name in zip(folders, ("no", "yes", "True"), strict=False):
        folder.rename(folder.with_name(name))
    assert load_raw_data(config(dataset=tmp_path / "images")).classes == WORDS


def test_unclear_labels_in_a_pooled_file_are_refused(tmp_path):
    path = saved(tmp_path / "a.csv", pandas.concat([smokers(), smokers(("1", "2"))]))
    with pytest.raises(InputError, match="1, 2, no, yes, and it is unclear which number"):
        config(dataset=path)
    frames = [smokers().assign(site="a"), smokers().assign(site="b")]
    path = saved(path, pandas.concat([*frames, smokers(("well", "ill")).assign(site="west")]))
    with pytest.raises(InputError, match="Site west has the labels 'ill', 'well'"):
        config(dataset=path, partition="column(name=site)")


def test_sites_share_two_classes_and_one_whose_labels_are_unclear_is_named(tmp_path):
    spellings = (TRUTHS, TRUTHS, DIGITS, ("1", "2"), ("well", "ill"))
    folder = deployed(tmp_path, *map(smokers, spellings))
    assert load_model(folder.path).predict(smokers()[:2]) == list(TRUTHS)
    assert [site for site, status in statuses(folder)[0].items() if status == "no-reply"] == [*"de"]
    notes = " ".join(folder.summary()["data_notes"])
    assert "Site d has the labels '1', '2'" in notes
    assert "Site e has the labels 'ill', 'well'" in notes


@settings(derandomize=True, max_examples=200)
@given(
    st.lists(
        st.sampled_from([WORDS, DIGITS, ("false", "true"), ("n", "y")]), min_size=2, max_size=4
    ),
    st.lists(st.sampled_from([*"012nytf", "-1", "no", "yes", "true", "false", "cat"]), max_size=4),
)
def test_one_lying_site_cannot_part_the_others_classes(honest, lie):
    agreed = agreement((), {"liar": lie} | {f"s{at}": own for at, own in enumerate(honest)})
    assert agreed.unclear.keys() <= {"liar"}
    places = {tuple(map(among(own, agreed.classes).get, own)) for own in honest}
    assert len(places) == 1
    assert len({*places.pop()} - {None}) == 2


def test_two_sites_with_unclear_labels_are_refused(tmp_path):
    with pytest.raises(InputError, match="Site b has the labels 'ill', 'well', and site a has '0'"):
        deployed(tmp_path, smokers(DIGITS), smokers(("well", "ill")))


@pytest.mark.parametrize(
    "flags", [(DIGITS, TRUTHS), (DIGITS, DIGITS, WORDS), (DIGITS, WORDS, TRUTHS)]
)
def test_a_flag_means_the_same_however_sites_write_it(tmp_path, flags):
    folder = deployed(tmp_path, *(smokers(smoker=flag) for flag in flags))
    rows = [{"sugar": 100, "smoker": value} for value in (*DIGITS, *TRUTHS)]
    assert load_model(folder.path).predict(rows) == [*WORDS, *WORDS]
    assert folder.summary()["data_notes"] == []


@pytest.mark.parametrize("unit", [18, 1 / 18])
def test_a_site_in_another_unit_is_named(tmp_path, unit):
    folder = deployed(tmp_path, smokers(), smokers(), smokers(unit=unit))
    assert folder.summary()["data_notes"] == [
        "Site c is far from the others, as if it measured in another unit, in: sugar."
    ]


MEASURED = {
    "days": RNG.lognormal(1.6, 0.5, 3000).round(1),
    "whole days": RNG.geometric(0.15, 3000),
    "ages": RNG.integers(18, 90, 3000),
    "pressures": RNG.normal(125, 12, 1000).round(),
    "rounded, with gaps": [0, *RNG.choice([*range(85, 160), *range(90, 160, 10)] + [120] * 9, 900)],
    "prices": RNG.lognormal(5, 0.4, 3000).round() * 1000,
    "temperatures": [f"{t:.1f}".replace(".", ",") for t in RNG.normal(37, 0.4, 500)],
    "few rows": RNG.normal(size=30).round(3),
}
CLASSES = {
    "a hundred classes": RNG.integers(0, 100, 2000),
    "unequal classes": RNG.choice(40, 3000, p=RNG.dirichlet(np.ones(40))) + 1,
    "codes": RNG.choice(RNG.choice(900, 30, replace=False) + 100, 1500),
    "decimal codes": RNG.choice((RNG.random(25) * 900).round(2), 1500),
    "half stars": RNG.integers(1, 11, 500) / 2,
    "grades": RNG.binomial(10, 0.5, 1000),
}


@pytest.mark.parametrize("column", ["x", "text"])
@pytest.mark.parametrize("name", [*MEASURED, *CLASSES])
def test_measurements_are_refused_and_numbered_classes_are_not(tmp_path, name, column):
    label = (MEASURED | CLASSES)[name]
    frame = pandas.DataFrame({column: np.random.default_rng(0).random(len(label)), "label": label})
    if name in CLASSES:
        path = saved(tmp_path / "a.csv", frame[frame.duplicated("label", keep=False)])
        assert (
            len(load_raw_data(config(dataset=path)).classes)
            == pandas.read_csv(path).label.nunique()
        )
    elif name == "few rows":  # no two are alike
        assert config(dataset=saved(tmp_path / "a.csv", frame)).target == "number"
    else:
        with pytest.raises(InputError, match=r"Is label-column right.*target=number"):
            config(dataset=saved(tmp_path / "a.csv", frame))


def test_sites_refuse_measurements_and_tell_none(tmp_path):
    frame = smokers(count=3000).assign(label=MEASURED["days"])
    with pytest.raises(RuntimeError, match=r"Site a .*labels that look like measurements"):
        deployed(tmp_path, frame, frame)
