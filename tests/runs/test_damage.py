"""Damage to any stored file is named, and a kill at any moment loses one round at most."""

import itertools
import json
import os
import shutil
import stat

import pytest

from fedthorn import InputError, load_detector
from fedthorn.detectors.gate.training.tables import Table
from fedthorn.runs.folder import RunFolder
from tests.support import OLD, TINY, fedthorn, model_bytes, run_here, typed

RUN = TINY | {"attack": "cba", "samples-per-client": 16}
HARMS = {
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "emptied": lambda data: b"",
    "missing": None,
}
FILES = [
    *("summary.json", "rounds.jsonl", "config.toml", "triggered.json", "model.safetensors"),
    *("checkpoints/round-2.safetensors", "private/checkpoints/round-2.safetensors"),
    *("private/spare-summary.json", "private/spare-rounds.jsonl"),
]


def harm(path, how):
    if HARMS[how]:
        path.write_bytes(HARMS[how](path.read_bytes()))
    else:
        path.unlink()


def figures(folder):
    fedthorn("report", folder.path)
    return (folder.path / "report.html").read_text().split("<table")[1].split("</table")[0]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """The same run after two rounds, and after three."""
    return [run_here(tmp_path_factory.mktemp("run"), rounds=n, **RUN) for n in (2, 3)]


@pytest.fixture
def run(sound, tmp_path):
    return RunFolder(shutil.copytree(sound[0].path, tmp_path / "run"))


def assert_same_run(run, whole):
    assert model_bytes(run) == model_bytes(whole)
    assert [r["clients"] for r in run.records()] == [r["clients"] for r in whole.records()]
    assert run.damage() == []


@pytest.mark.parametrize(("name", "how"), list(itertools.product(FILES, HARMS)))
def test_one_damaged_file_is_named_and_loses_nothing(run, sound, caplog, name, how):
    harm(run.path / name, how)
    assert figures(run) == figures(sound[0])
    assert f"{name} is damaged" in (run.path / "report.html").read_text()
    caplog.clear()
    fedthorn("run", "--out", run.path, "--resume", "rounds=3")
    assert f"{name} is damaged" in caplog.text
    assert_same_run(run, sound[1])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("rounds.jsonl", '"accuracy": 0.', '"accuracy": 0.9'),
        ("summary.json", '"rounds": 2', '"rounds": 1'),
        ("config.toml", "seed = 0", "seed = 1"),
    ],
)
def test_a_changed_number_is_damage_too(run, sound, name, old, new):
    (run.path / name).write_text((run.path / name).read_text().replace(old, new, 1))
    assert [error.path.name for error in run.damage()] == [name]
    assert (run.records(), run.config()) == (sound[0].records(), sound[0].config())


def test_a_config_may_be_edited_where_resuming_allows_it(run, sound):
    text = run.config_file.read_text().replace("rounds = 2", "# longer\nrounds = 3")
    run.config_file.write_text(text)
    assert run.damage() == []
    fedthorn("run", "--out", run.path, "--resume")
    assert_same_run(run, sound[1])


def test_resuming_a_finished_run_mends_its_model(run, sound):
    harm(run.path / "model.safetensors", "zeroed")
    fedthorn("run", "--out", run.path, "--resume")
    assert_same_run(run, sound[0])


def test_a_cut_config_is_not_taken_for_the_defaults(run, tmp_path):
    harm(run.config_file, "emptied")
    with pytest.raises(InputError, match=r"config\.toml is damaged"):
        fedthorn("run", run.config_file, "--out", tmp_path / "again")


@pytest.mark.parametrize("pattern", ["*summary.json", "*rounds.jsonl", "round-*"])
def test_damage_to_every_copy_is_refused_and_nothing_is_written(run, pattern):
    for path in run.path.rglob(pattern):
        harm(path, "zeroed")
    before = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    with pytest.raises(InputError, match="is damaged"):
        fedthorn("run", "--out", run.path, "--resume", "rounds=3")
    assert before == {path: path.read_bytes() for path in run.path.rglob("*.*")}


class Killed(BaseException):
    pass


def test_a_kill_between_any_two_writes_still_resumes(sound, tmp_path, monkeypatch):
    """Every write ends in fsync, so stopping at each one in turn visits every state on disk."""
    fsync = os.fsync

    def killed_at(step, path):
        steps = itertools.count()

        def dying(descriptor):
            if next(steps) >= step:
                raise Killed

        monkeypatch.setattr(os, "fsync", dying)
        try:
            run_here(path, rounds=2, **RUN)
        except Killed:
            return True
        finally:
            monkeypatch.setattr(os, "fsync", fsync)
        return False

    for step in itertools.count():
        if not killed_at(step, tmp_path / str(step)):
            break
        assert_same_run(run_here(tmp_path / str(step), rounds=2, **RUN), sound[0])
    assert step > 20


def test_a_full_disk_fails_the_run_and_keeps_the_finished_rounds(run, sound, monkeypatch):
    def half_written(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("fedthorn.runs.formats.save_file", half_written)
        with pytest.raises(OSError, match="No space"):
            run_here(run.path, rounds=3, **RUN)
    assert (run.summary()["status"], run.damage()) == ("failed", [])
    assert list(run.path.rglob("*.partial")) == []
    assert_same_run(run_here(run.path, rounds=3, **RUN), sound[1])


def test_only_the_owner_can_reach_what_tells_of_single_clients(tmp_path):
    run = run_here(tmp_path, rounds=1, save_sketches=True, **RUN)
    assert stat.S_IMODE(run.private.stat().st_mode) == 0o700
    assert run.sketch_file(1).relative_to(run.private)
    assert b"/points/" in (run.private / "checkpoints/round-1.safetensors").read_bytes()
    assert b"/points/" not in (run.path / "checkpoints/round-1.safetensors").read_bytes()
    shutil.rmtree(run.private)
    assert run.damage() == []
    assert f"{run.summary()['accuracy']:.1%}" in figures(run)


def test_a_damaged_sketch_or_table_is_named(tmp_path):
    collect = ["detector", "collect", *typed(TINY), "rounds=1", "--runs", 1, "--out", tmp_path]
    fedthorn(*collect)
    table = tmp_path / "nodes.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-2]))
    with pytest.raises(InputError, match=r"nodes\.csv is damaged: it holds 8 of its 10 rows"):
        Table.read([tmp_path], "peer")
    sketch = next(tmp_path.rglob("sketches/*"))
    for how in ("zeroed", "cut", "missing"):
        harm(sketch, how)
        with pytest.raises(InputError, match=r"round-1\.safetensors is damaged"):
            fedthorn(*collect)


def test_a_comparison_leaves_out_a_damaged_run_and_rebuilds_its_index(tmp_path):
    compare = ["compare", *typed(TINY), "rounds=1", "defense=fedavg,median", "--out", tmp_path]
    fedthorn(*compare)
    harm(tmp_path / "comparison.json", "cut")
    with pytest.raises(InputError, match=r"comparison\.json is damaged"):
        fedthorn("report", tmp_path)
    assert "Keeping 2 finished" in fedthorn(*compare)
    for path in next(tmp_path.glob("median-*")).rglob("*rounds.jsonl"):
        harm(path, "emptied")
    fedthorn("report", tmp_path)
    assert "rounds.jsonl is damaged" in (tmp_path / "report.html").read_text()
    assert ",,damaged,median-" in (tmp_path / "results.csv").read_text()


def test_a_detectors_threshold_may_be_edited_but_not_its_weights(tmp_path):
    path = tmp_path / "detector.json"
    load_detector(OLD / "detector.json").save(path)
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"threshold": 0.25}, indent=4))
    assert load_detector(path).threshold == 0.25
    stored["mean"][0] += 1
    path.write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"detector\.json is damaged"):
        load_detector(path)
