"""Test and reference examples have no relatives in training, and sites go by their names."""

import json

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

from fedthorn import InputError, load_model
from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.groups.grouping import find_groups
from fedthorn.runs.folder import RunFolder
from fedthorn.tasks.catalog import load_raw_data
from fedthorn.tasks.federated_data import prepare, split_rows
from fedthorn.tasks.site_data import prepare_site
from fedthorn.workflows.audit_case import from_run
from fedthorn.workflows.audit_examples import clean_examples
from tests.support import config, fedthorn

pytestmark = pytest.mark.usefixtures("in_this_process")

PEOPLE, VISITS = 120, 13
WHO = np.repeat(np.arange(PEOPLE), VISITS)
SITES = ["East", "North", "St Mary, West", "south"]
QUICK = ("rounds=1", "local-epochs=1", "batch-size=128")


def visits(noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    labs = rng.normal(size=(PEOPLE, 12))[WHO] + rng.normal(0, noise, (len(WHO), 12))
    frame = pandas.DataFrame(labs.round(3)).add_prefix("lab")
    return frame.assign(label=rng.choice(list("abc"), PEOPLE)[WHO])


def with_traits(frame):
    traits = np.random.default_rng(1).integers(30, 90, (3, PEOPLE))[:, WHO]
    return frame.assign(**dict(zip(("age", "height", "weight"), traits, strict=True)))


def run(tmp_path, frame, *arguments):
    frame.to_csv(tmp_path / "t.csv", index=False)
    said = fedthorn(
        "run", f"dataset={tmp_path / 't.csv'}", *QUICK, *arguments, "--out", tmp_path / "run"
    )
    return RunFolder(tmp_path / "run"), " ".join(said.split())


def trained_on(folder):
    """How many rows of each class the clients hold. Whole people make multiples of VISITS."""
    return np.sum(list(folder.summary()["class_counts"].values()), axis=0)


def assert_apart(split, person):
    clients = np.setdiff1d(split.train, split.root)
    sides = [set(person[rows]) for rows in (clients, split.root, split.test)]
    assert sides[0]
    assert sides[2]
    assert sum(map(len, sides)) == len(set().union(*sides))


@pytest.mark.parametrize(
    ("frame", "arguments"),
    [
        (visits(9).assign(patient_id=WHO), ()),
        (visits(9).assign(PatientID=WHO), ("drop-columns=PatientID",)),
        (visits(9).assign(who=WHO), ("group-column=who",)),
        (visits(), ()),
        (visits(0).assign(stamp=np.arange(len(WHO))), ("drop-columns=stamp",)),
        (with_traits(visits(9)), ()),
    ],
)
def test_clients_hold_whole_people(tmp_path, frame, arguments):
    folder, said = run(tmp_path, frame, "clients=3", *arguments)
    assert not (trained_on(folder) % VISITS).any()
    assert 0.65 < trained_on(folder).sum() / len(WHO) < 0.75
    assert f"in {PEOPLE} group(s)" in said
    assert "nobody vouches for" in said
    assert "clean example" not in said + (folder.path / "report.html").read_text()


def test_none_says_that_rows_stand_alone_and_a_missing_column_is_refused(tmp_path):
    folder, _ = run(tmp_path, visits().assign(patient_id=WHO), "clients=3", "group-column=none")
    assert (trained_on(folder) % VISITS).any()
    for dataset in (tmp_path / "t.csv", "digits"):
        with pytest.raises(InputError, match="no column 'pateint'"):
            prepare(config(dataset=dataset, group_column="pateint"))


def test_scales_are_those_of_the_training_rows(tmp_path):
    visits().assign(patient_id=WHO).to_csv(tmp_path / "t.csv", index=False)
    data = prepare(config(dataset=tmp_path / "t.csv", test_fraction=0.8))
    inputs = data.everything.inputs
    assert abs(inputs[data.rows.train].mean(axis=0)).max() < 0.07
    assert abs(inputs.mean(axis=0)).max() > 0.2


def test_what_the_reference_repeats_is_left_out(tmp_path):
    frame = visits(9).assign(patient_id=WHO)
    later = visits(9, seed=1).assign(patient_id=WHO)[: 10 * VISITS : VISITS]
    copied = frame[-10 * VISITS :: VISITS].assign(patient_id=range(900, 910))
    pandas.concat([later, copied]).to_csv(tmp_path / "r.csv", index=False)
    _, said = run(tmp_path, frame, "clients=3", f"reference={tmp_path / 'r.csv'}")
    assert f"{20 * VISITS} examples are left out" in said
    frame.to_csv(tmp_path / "all.csv", index=False)
    with pytest.raises(InputError, match="repeats"):
        prepare(config(dataset=tmp_path / "t.csv", reference=tmp_path / "all.csv"))


def test_a_site_holds_whole_people_out(tmp_path):
    visits(9).assign(who=WHO).to_csv(path := tmp_path / "t.csv", index=False)
    told = config(dataset=path, drop_columns="who")
    site = Site.checked({"data": str(path), "group-column": "who"})
    data = prepare_site(told, site, list("abc"), (12,), evaluates=True)
    assert len(data.test)
    assert not (np.bincount(data.test.labels) % VISITS).any()


@pytest.mark.parametrize("by_id", [True, False])
@pytest.mark.parametrize("columns", [{}, {"prompt_column": "text", "response_column": "label"}])
def test_texts(tmp_path, by_id, columns):
    rng, who = np.random.default_rng(0), np.repeat(np.arange(100), 4)
    words = rng.integers(10**6, size=(len(who), 20))
    if not by_id:
        words[:, 1:] = words[4 * who, 1:]
    texts = [f"{person} {' '.join(map(str, row))}" for person, row in zip(who, words, strict=True)]
    frame = pandas.DataFrame({"text": texts, "label": who % 2} | ({"user": who} if by_id else {}))
    frame.to_csv(tmp_path / "t.csv", index=False)
    asked = {key.replace("_", "-"): value for key, value in columns.items()}
    asked = Config.checked({"dataset": str(tmp_path / "t.csv"), **asked})
    person = np.array([text.split()[0] for text in load_raw_data(asked).inputs])
    assert_apart(split_rows(asked), person)


@pytest.mark.parametrize("layout", ["noise", "metadata", "folders", "few given", "most given"])
def test_images(tmp_path, layout):
    rng, rows = np.random.default_rng(0), []
    for person in range(50):
        first = rng.integers(20, 235, (8, 8))
        for shot in range(3):
            is_test = person >= 40 or (not shot and person < (4 if "few" in layout else 40))
            split = ("test/" if is_test else "train/") if "given" in layout else ""
            inner = f"patient_{person}/" if layout == "folders" else ""
            file = tmp_path / f"{split}{'ab'[person % 2]}/{inner}{person}-{shot}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            noise = 200 if layout in ("metadata", "folders") else 5
            pixels = (first + rng.integers(-noise, noise, (8, 8))).clip(0, 255)
            pixels[0, 0] = person
            Image.fromarray(pixels.astype(np.uint8)).save(file)
            rows.append((file.relative_to(tmp_path), "ab"[person % 2], person))
    if layout == "metadata":
        table = pandas.DataFrame(rows, columns=["file_name", "label", "patient_id"])
        table.to_csv(tmp_path / "metadata.csv", index=False)
    data = prepare(config(dataset=tmp_path, image_size=8, image_channels=1))
    assert_apart(data.rows, data.everything.inputs[:, 0, 0, 0])
    assert layout != "few given" or len(data.test) == 30


def test_an_audit_tests_on_other_people_than_it_searched_on(tmp_path):
    frame = visits(9).assign(patient_id=WHO, number=WHO + 0.5)
    folder, _ = run(tmp_path, frame, "clients=3", "reference=0", "group-column=patient_id")
    own = load_model(folder.path)
    for given_as in ({}, {"reference": str(tmp_path / "t.csv")}):
        examples, rest = clean_examples(own, given_as)
        case = from_run(own, examples).case
        held_out = [row for own in (0, 1) for row in case.rows((None, own), held_out=True).tolist()]
        halves = [case.inputs[case.searched_rows(None)], case.inputs[held_out]]
        sides = [
            {*np.asarray(inputs)[:, -1]} for inputs in halves + ([rest.inputs] if rest else [])
        ]
        assert all(sides)
        assert sum(map(len, sides)) == len(set().union(*sides))
    said = " ".join(fedthorn("audit", folder.path, "--out", tmp_path / "audit").split())
    assert "nobody vouches for" in said
    assert "clean example" not in said + (tmp_path / "audit/report.html").read_text()


def test_digits_have_no_families():
    digits = load_digits()
    found = find_groups(digits.data.astype(np.float32), digits.target, None)
    assert found.tolist() == list(range(len(found)))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(6, 40), st.integers(1, 6))
def test_the_families_are_the_people(seed, width, size):
    rng, who = np.random.default_rng(seed), np.repeat(np.arange(100), size)
    rows = rng.normal(size=(100, width))[who] + rng.normal(0, 0.01, (len(who), width))
    rows = rows.astype(np.float32)
    found = find_groups(rows, who % 2, None, rows)
    assert found.tolist() == found[who * size].tolist()
    assert len(set(found)) >= 90  # two people may happen to be alike


def test_a_category_of_a_large_table_is_no_family_and_its_people_still_are():
    rng, count, twice = np.random.default_rng(0), 30_000, 300
    kinds = np.hstack([np.eye(n)[rng.integers(n, size=count)] for n in (3, 4, 2)])
    rows = np.hstack([rng.normal(size=(count, 6)) * [0.1, 0.1, 0.1, 0.1, 0.1, 2], kinds])
    rows[-twice:] = rows[:twice]
    rows[-twice:, :6] += rng.normal(0, 1e-4, (twice, 6))
    rows, labels = rows.astype(np.float32), np.arange(count) % 2
    found = find_groups(rows, labels, None, rows)
    assert np.bincount(found).max() <= 20
    assert np.mean(found[-twice:] == found[:twice]) > 0.9


def test_sites_go_by_their_names_and_the_reference_is_of_the_vouched_ones(tmp_path):
    frame = visits(9).assign(site=np.resize(SITES, len(WHO)))
    named = ("partition=column", "vouch=east", "sizes=St Mary, West:500+1:400", "attack=label-flip")
    folder, said = run(tmp_path, frame, *named)
    summary = folder.summary()
    held = {site: sum(counts) for site, counts in summary["class_counts"].items()}
    assert {turn["client"] for turn in folder.records()[0]["clients"]} == held.keys() == {*SITES}
    assert {*summary["attackers"]} < {*SITES}
    assert held.pop("East") < 210 < 290 < min(held.values())
    assert "nobody vouches" not in said

    said = fedthorn("run", "--out", folder.path, "--resume", "rounds=2", "vouch=North")
    assert folder.summary()["class_counts"] == summary["class_counts"]
    assert "nobody vouches for" in " ".join(said.split())

    fedthorn("rollback", folder.path, "--without", "st mary, west,2", "--out", tmp_path / "less")
    last = json.loads((tmp_path / "less/rounds.jsonl").read_text().splitlines()[-1])
    assert {turn["client"] for turn in last["clients"]} == {"East", "North"}
    with pytest.raises(InputError, match=r"no client 'Eats'.*East, North"):
        prepare(config(dataset=tmp_path / "t.csv", partition="column", vouch="Eats"))


@pytest.mark.parametrize("seed", range(5))
def test_the_reference_is_not_filled_by_the_largest_groups(tmp_path, seed):
    """Eleven of 1,011 patients have half of the rows."""
    who = np.concatenate([np.zeros(600), np.repeat(np.arange(1, 11), 40), 11 + np.arange(1000)])
    rng = np.random.default_rng(seed)
    frame = pandas.DataFrame(rng.normal(size=(len(who), 3))).add_prefix("lab")
    frame.assign(patient_id=who.astype(int), label=rng.choice(list("ab"), len(who))).to_csv(
        tmp_path / "t.csv", index=False
    )
    split = split_rows(config(dataset=tmp_path / "t.csv", seed=seed, reference=200))
    assert len(np.unique(split.group[split.reference])) >= 60
