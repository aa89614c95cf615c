"""What the release of format 2 stored opens, answers and resumes as it did."""

import csv
import json
import shutil

import pandas
import pytest
from safetensors.numpy import load_file

from fedthorn.detectors.gate import confidence
from fedthorn.detectors.gate.training.tables import Table
from fedthorn.runs.folder import RunFolder
from fedthorn.strategies.chains import make_defense
from fedthorn.strategies.snapshots import restored
from tests.runs.own_app import STRATEGIES, train
from tests.support import OLD, TINY, assert_same_model, fedthorn, typed

SAMPLES = OLD.with_name("format-2")


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "old")


def assert_reached(run):
    """Other processors round differently. A lost state moves the model a thousand times as far."""
    expected = load_file(SAMPLES / f"reached/{run.name}.safetensors")
    assert_same_model(load_file(run / "model.safetensors"), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["thorn", "thorn-many", "stages", "gate", "flare", "table"])
def test_a_run_reports_and_resumes(old, name):
    run = RunFolder(old / name)
    before = run.records()
    fedthorn("report", run.path)
    page = (run.path / "report.html").read_text()
    assert f"{before[-1]['accuracy']:.1%}" in page
    assert "damaged" not in page
    moved = f"dataset={old / 'visits.csv'}" if name == "table" else f"plugin-dir={OLD}"
    fedthorn("run", "--out", run.path, "--resume", "rounds=6", moved)
    if name == "flare":  # the others go on under today's thorn or forget
        assert_reached(run.path)
    assert len(run.records()) == 6
    assert run.records()[:3] == before
    assert run.damage() == []


@pytest.mark.parametrize("name", ["adam", "gate"])
def test_an_own_app_resumes(old, name):
    run = RunFolder(old / f"own-{name}")
    before = run.records()
    train(STRATEGIES[name](out=run.path, seed=1, resume=True))
    assert (run.records()[:2], len(run.records()), run.damage()) == (before, 4, [])


@pytest.mark.parametrize("name", ["thorn", "stages"])
def test_the_stages_find_what_they_remembered(old, name):
    run = RunFolder(old / name)
    parts = run.last_checkpoint().parts
    stages = restored(make_defense(run.config().defense), parts).defense.stages
    assert stages["Momentum-1"]["last_step"].any()
    assert any(array.startswith("start/") for array in stages["Forget-1"])


def test_a_model_of_a_table_answers_as_it_did(old):
    fedthorn("predict", old / "table", old / "visits.csv", "--out", old / "now.csv")
    before = pandas.read_csv(old / "reached/table.csv")
    now = pandas.read_csv(old / "now.csv")[before.columns]
    pandas.testing.assert_frame_equal(now, before, atol=2e-4)


def test_an_audit_gives_its_page_again(old):
    (old / "audit/report.html").unlink()
    fedthorn("report", old / "audit")
    assert json.loads((old / "audit/audit.json").read_text())["verdict"] == "nothing-found"
    assert "No backdoor was found" in (old / "audit/report.html").read_text()


def test_a_comparison_finds_its_runs_as_it_grows(old):
    out = old / "comparison"
    settings = typed(TINY | {"attack": "cba", "rounds": 1, "defense": "thorn"})
    names = set(json.loads((out / "comparison.json").read_text())["runs"])
    said = fedthorn("compare", *settings, "seed=0,1", "--out", out)
    assert "Keeping 2 finished run(s) of 4" in said
    with (out / "results.csv").open() as file:
        assert {row["folder"] for row in csv.DictReader(file) if row["seed"] == "0"} == names


def test_a_collection_gives_the_same_tables_again(old):
    out = old / "collection"
    before = Table.read([out], "peer").frame
    settings = typed(TINY | {"rounds": 1})
    said = fedthorn("detector", "collect", *settings, "--runs", 1, "--out", out)
    assert "Keeping 2 finished" in said
    # Those runs kept no answers to reference examples, so the columns for them hold no evidence.
    expected = before.assign(**dict.fromkeys(confidence.NAMES, 0.0))
    after = Table.read([out], "peer").frame
    pandas.testing.assert_frame_equal(after, expected, atol=2e-4, check_like=True)
