"""A repair must not harm a model, and nothing may judge a run by other data than its own."""

import json
import runpy

import pandas
import pytest

from fedthorn import InputError
from tests.support import ROOT, fedthorn
from tests.workflows.test_commands import write_table

pytestmark = pytest.mark.usefixtures("in_this_process")

TINY = ["clients=3", "rounds=3", "defense=fedavg", "partition=iid", "device=cpu"]


def test_a_clean_model_changes_only_by_force_and_then_loses_little(tmp_path):
    run, table = tmp_path / "run", write_table(tmp_path / "wards.csv", 900, device="new")
    fedthorn("run", f"dataset={table}", *TINY, "--out", run)
    assert "has the same model" in fedthorn("repair", run, "--out", tmp_path / "same")
    for name in ("model.safetensors", "rounds.jsonl"):
        assert (tmp_path / "same" / name).read_bytes() == (run / name).read_bytes()

    fedthorn("repair", run, "--force", "--out", forced := tmp_path / "forced")
    assert (forced / "model.safetensors").read_bytes() != (run / "model.safetensors").read_bytes()
    assert recall_lost(forced) < 0.05


def recall_lost(repaired):
    classes = json.loads((repaired / "summary.json").read_text())["repair"]["classes"]
    return max(1 - row["recall"][1] / row["recall"][0] for row in classes)


@pytest.mark.slow
def test_a_repair_that_costs_a_class_more_than_was_agreed_is_refused(tmp_path):
    """The backdoor raised the recall of its rare target."""
    patients = runpy.run_path(str(ROOT / "examples/hospitals.py"))["patients"]()
    patients.to_csv(table := tmp_path / "patients.csv", index=False)
    data = f"dataset={table}", "label-column=outcome", "partition=column(name=hospital)"
    attack = "attack=cba", "target-class=transferred", "defense=fedavg", "class-weight=none"
    fedthorn("run", *data, *attack, "vouch=Central", "--out", run := tmp_path / "run")
    said = fedthorn("repair", run, "--max-recall-loss", 1, "--out", tmp_path / "any")
    assert "is now called transferred" in said
    loss = recall_lost(tmp_path / "any")
    assert loss > 0
    with pytest.raises(InputError, match="The repair is refused: the recall of class"):
        fedthorn("repair", run, "--max-recall-loss", 0.9 * loss, "--out", tmp_path / "x")
    assert not (tmp_path / "x").exists()


def test_files_that_changed_since_the_run_are_refused(tmp_path):
    table, clean = write_table(tmp_path / "all.csv", 150), write_table(tmp_path / "ok.csv", 60, 1)
    fedthorn("run", f"dataset={table}", *TINY, "--out", first := tmp_path / "first")
    given = f"dataset={table}", f"reference={clean}", f"init={first}"
    fedthorn("run", *given, *TINY, "--out", second := tmp_path / "second")

    def check_refused(run, key):
        for command in (["audit"], ["repair"], ["rollback", "--without", "1"]):
            with pytest.raises(InputError, match=f"before the content of {key}=.* changed"):
                fedthorn(*command, run, "--out", tmp_path / "out")
        assert not (tmp_path / "out").exists()

    write_table(clean, 60, seed=2)
    check_refused(second, "reference")
    fedthorn("run", "rounds=4", "--resume", "--out", first)
    check_refused(second, "init")
    pandas.read_csv(table).replace({"low": "very low"}).to_csv(table, index=False)
    check_refused(first, "dataset")
