"""What the first release stored opens, reports and resumes."""

import csv
import json
import tomllib

import numpy as np
import pandas
import pytest
from safetensors.numpy import load_file

from fedthorn import InputError, load_detector
from fedthorn.config.schema import KEYS
from fedthorn.deploy.federation import Federation
from fedthorn.deploy.node import read_site
from fedthorn.detectors.gate import confidence
from fedthorn.detectors.gate.training.tables import Table
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.migrations import MEANT_BY_ABSENCE
from tests.support import OLD, TINY, assert_same_model, fedthorn, typed

HERE = f"plugin-dir={OLD}"


def assert_reached(run, name):
    """Other processors round differently. A lost state moves the model a thousand times as far."""
    expected = load_file(OLD / f"reached/{name}.safetensors")
    assert_same_model(load_file(run / "model.safetensors"), expected, atol=1e-5)


def test_every_later_key_says_what_its_absence_meant():
    first = tomllib.loads((OLD / "thorn/config.toml").read_text())
    assert MEANT_BY_ABSENCE.keys() == set(KEYS) - first.keys()


@pytest.mark.parametrize("name", ["thorn", "gate", "foolsgold"])
def test_a_run_reports_and_resumes(old, name):
    run = RunFolder(old / name)
    before = run.records()
    fedthorn("report", run.path)
    page = (run.path / "report.html").read_text()
    assert f"<td>Accuracy</td><td>{before[-1]['accuracy']:.1%}</td>" in page
    assert "in 2 rounds" in page
    assert "damaged" not in page
    fedthorn("run", "--out", run.path, "--resume", "rounds=4", HERE)
    if name == "foolsgold":  # the others go on under today's thorn
        assert_reached(run.path, name)
    assert (run.records()[:2], len(run.records())) == (before, 4)
    assert run.damage() == []


def test_a_stored_config_repeats_its_run(old):
    fedthorn("run", old / "foolsgold/config.toml", "rounds=4", HERE, "--out", old / "again")
    assert_reached(old / "again", "foolsgold")


@pytest.mark.parametrize("name", ["checkpoints/round-2.safetensors", "rounds.jsonl"])
def test_damage_is_noticed_without_checksums_too(old, caplog, name):
    path = old / "foolsgold" / name
    path.write_bytes(path.read_bytes()[:-300] + bytes(300))
    fedthorn("run", "--out", old / "foolsgold", "--resume", "rounds=4", HERE)
    assert f"{path} is damaged" in caplog.text
    assert_reached(old / "foolsgold", "foolsgold")


@pytest.mark.parametrize("name", ["summary.json", "config.toml", "rounds.jsonl"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_with_no_spare_copy_is_named_and_gives_no_report(old, name, share):
    path = old / "thorn" / name
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        fedthorn("report", old / "thorn")


def test_a_comparison_finds_its_runs_and_keeps_their_meaning_as_it_grows(old):
    out, settings = old / "comparison", typed(TINY | {"attack": "cba", "rounds": 1})
    names = set(json.loads((out / "comparison.json").read_text())["runs"])
    fedthorn("report", out)
    assert "Keeping 2 finished run(s) of 2" in fedthorn(
        "compare", *settings, "defense=rlr", "--out", out
    )
    said = fedthorn("compare", *settings, "defense=rlr", "seed=0,1", "--out", out)
    assert "Keeping 2 finished run(s) of 4" in said
    with (out / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["folder"] for row in rows if row["seed"] == "0"} == names
    assert len({row["defense"] for row in rows}) == 2


def test_a_collection_gives_the_same_tables_again(old):
    out = old / "collection"
    before = Table.read([out], "peer").frame
    settings = typed(TINY | {"rounds": 1})
    assert "Keeping 2 finished" in fedthorn(
        "detector", "collect", *settings, "--runs", 1, "--out", out
    )
    # These runs had no reference examples, so the columns for them hold no evidence.
    expected = before.assign(**dict.fromkeys(confidence.NAMES, 0.0))
    after = Table.read([out], "peer").frame
    pandas.testing.assert_frame_equal(after, expected, atol=2e-4, check_like=True)


def test_a_detector_scores_as_its_numbers_say():
    stored = json.loads((OLD / "detector.json").read_text())
    at_the_mean = load_detector(OLD / "detector.json").scores(np.array([stored["mean"]]))
    assert at_the_mean == pytest.approx([1 / (1 + np.exp(-stored["predictor"]["bias"]))])


def test_a_federation_keeps_its_sites(old):
    federation = Federation.open(old / "federation")
    assert list(federation.registry().active) == ["north"]
    assert read_site(federation.site("north"), {})[0] == "localhost:8443"
    federation.revoke(["north"])
    assert federation.registry().active == {}


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("thorn/summary.json", lambda old: fedthorn("report", old / "thorn")),
        ("comparison/comparison.json", lambda old: fedthorn("report", old / "comparison")),
        ("collection/collection.json", lambda old: Table.read([old / "collection"], "peer")),
        ("detector.json", lambda old: load_detector(old / "detector.json")),
        ("federation/server/federation.json", lambda old: Federation.open(old / "federation")),
    ],
)
def test_a_newer_format_is_refused(old, name, opening):
    (old / name).write_text(json.dumps(json.loads((old / name).read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="newer fedthorn"):
        opening(old)
