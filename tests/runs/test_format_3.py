"""What the release of format 3 stored opens, answers and resumes as it did."""

import shutil

import pandas
import pytest
from safetensors.numpy import load_file

from fedthorn.runs.folder import RunFolder
from tests.support import OLD, TINY, assert_same_model, fedthorn, typed


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(OLD.with_name("format-3"), tmp_path / "old")


def test_a_table_with_a_rare_class_resumes_to_the_model_that_its_release_reached(old):
    moved = f"dataset={old / 'payments.csv'}"
    fedthorn("run", "--out", old / "table", "--resume", "rounds=4", moved)
    expected = load_file(old / "reached/table.safetensors")
    assert_same_model(load_file(old / "table/model.safetensors"), expected, atol=1e-5)


def test_a_run_of_thorn_keeps_its_rounds_as_it_resumes(old):
    run = RunFolder(old / "thorn")
    before = run.records()
    fedthorn("run", "--out", run.path, "--resume", "rounds=4", f"plugin-dir={OLD}")
    assert run.records()[:2] == before
    assert len(run.records()) == 4
    assert run.damage() == []


def test_a_checked_model_answers_as_it_did(old):
    fedthorn("predict", old / "table", old / "payments.csv", "--out", old / "now.csv")
    before = pandas.read_csv(old / "reached/table.csv")
    assert before["overruled"].any()
    now = pandas.read_csv(old / "now.csv")[before.columns].head(len(before))
    pandas.testing.assert_frame_equal(now, before, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "says"), [("table", "96.8%"), ("audit", "No backdoor"), ("comparison", "median")]
)
def test_each_folder_gives_its_page_again(old, name, says):
    fedthorn("report", old / name)
    page = (old / name / "report.html").read_text()
    assert says in page
    assert "damaged" not in page


def test_a_comparison_finds_its_runs_as_it_grows(old):
    settings = TINY | {"attack": "cba", "rounds": 1, "history-mb": 0, "second-opinion": "off"}
    grown = ("defense=median", "seed=0,1", "--out", old / "comparison")
    assert "Keeping 2 finished run(s) of 4" in fedthorn("compare", *typed(settings), *grown)
