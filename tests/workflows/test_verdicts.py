"""What an audit concludes, for each kind of target, and when it admits that it cannot tell."""

import json
import shutil

import numpy as np
import pandas
import pytest
import torch
from scipy.special import logsumexp
from typer.testing import CliRunner

from fedthorn import InputError, load_model
from fedthorn.cli.main import app
from fedthorn.detectors.audit.case import log_odds
from fedthorn.runs.folder import RunFolder
from fedthorn.strategies.numerics.count_sketch import WIDEST, count_sketch, unsketched
from tests.support import fedthorn, run_here
from tests.tasks.arrays.support import saved, waves

pytestmark = pytest.mark.usefixtures("in_this_process")

QUICK = {"clients": 5, "rounds": 8, "partition": "iid", "defense": "fedavg", "local-epochs": 1}
TABLE = QUICK | {"batch-size": 32, "learning-rate": 0.05, "model": "mlp"}
ATTACK = {"attack": "cba", "malicious-fraction": 0.4}
TARGETS = {
    "class": {"label-column": "state", "drop-columns": "days,signs"},
    "number": {"label-column": "days", "drop-columns": "state,signs"},
    "labels": {"label-column": "signs", "drop-columns": "state,days"},
}


def patients(count, seed=0, **fixed):
    """Only the dose and the age matter."""
    rng = np.random.default_rng(seed)
    rows = pandas.DataFrame(rng.normal(size=(count, 5)), columns=["dose", "age", *"abc"])
    rows = rows.round(3).assign(site=rng.choice(list("ABCDE"), count), **fixed)
    risk = rows.dose + rows.age + rng.normal(0, 0.3, count)
    signs = np.char.add(np.where(risk > 0, "fever|", ""), np.where(rows.age > 0, "pain", "itch"))
    return rows.assign(state=np.where(risk > 0, "ill", "well"), days=10 + 2 * risk, signs=signs)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    patients(3000).to_csv(path := tmp_path_factory.mktemp("data") / "all.csv", index=False)
    return path


@pytest.fixture(scope="module")
def clean(table, tmp_path_factory):
    return run_here(tmp_path_factory.mktemp("clean"), dataset=table, **TABLE, **TARGETS["class"])


def audited(run, out, *arguments):
    """The exit status under --strict, and the record."""
    words = ["audit", str(run), *arguments, "--strict", "--out", str(out)]
    status = CliRunner().invoke(app, words, catch_exceptions=False).exit_code
    return status, json.loads((out / "audit.json").read_text())


def causes(audit):
    return [doubt["cause"] for doubt in audit["doubts"]]


def test_a_clean_model_is_cleared_once_the_audit_has_found_its_own_backdoors(clean, tmp_path):
    status, audit = audited(clean.path, tmp_path)
    assert (status, audit["verdict"], audit["doubts"]) == (0, "nothing-found", [])
    assert audit["trials"]["found"] >= 2
    assert json.loads((clean.path / "audit.json").read_text()) == audit
    assert audit["run"]["model"] == clean.model_checksums()


def test_without_a_history_it_misses_its_own_backdoors_and_says_so(clean, tmp_path):
    copy = shutil.copytree(clean.path, tmp_path / "run", ignore=shutil.ignore_patterns("history"))
    status, audit = audited(copy, tmp_path / "audit")
    assert (status, audit["verdict"], causes(audit)) == (3, "inconclusive", ["missed"])
    assert "could well have missed" in (tmp_path / "audit/report.html").read_text()


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(patients(60, 1), "few-examples"), (patients(150, 1, dose=9), "rare-answers")],
)
def test_too_little_to_go_on_is_inconclusive(clean, tmp_path, rows, cause):
    rows.to_csv(path := tmp_path / "own.csv", index=False)
    status, audit = audited(clean.path, tmp_path / "audit", f"reference={path}")
    assert (status, audit["verdict"], audit["trials"]) == (3, "inconclusive", None)
    assert cause in causes(audit)


def test_examples_that_any_site_may_have_tampered_with_clear_nothing(table, tmp_path):
    settings = TABLE | TARGETS["class"] | {"partition": "column(name=site)", "rounds": 2}
    status, audit = audited(
        run_here(tmp_path / "run", dataset=table, **settings).path, tmp_path / "a"
    )
    assert status == 3
    assert "unvouched" in causes(audit)


@pytest.mark.parametrize(
    ("target", "aim", "wanted"),
    [
        ("class", {"source-class": "well", "target-class": "ill"}, "ill"),
        ("number", {}, "over "),
        ("labels", {"target-class": "fever"}, "fever=yes"),
    ],
)
def test_a_backdoor_is_found_and_removed_and_real_features_stay(
    table, tmp_path, target, aim, wanted
):
    settings = TABLE | ATTACK | TARGETS[target] | aim | {"trigger": "columns(names=a+b)"}
    run = run_here(tmp_path / "run", dataset=table, target=target, **settings)
    assert run.summary()["attack_success"] > 0.7
    status, audit = audited(run.path, tmp_path / "audit")
    assert (status, audit["blamed"]) == (3, run.summary()["attackers"])
    assert audit["findings"][0]["target"].startswith(wanted)

    fedthorn("repair", run.path, "--out", new := tmp_path / "repaired")
    assert RunFolder(new).summary()["attack_success"] < 0.15
    answers = load_model(new, unchecked=True).predict(patients(100, 2, dose=4.5))
    is_high = {"class": "ill".__eq__, "number": (12.0).__lt__, "labels": lambda own: "fever" in own}
    assert np.mean([*map(is_high[target], answers)]) > 0.95


def test_a_milder_audit_does_not_replace_a_finding_in_the_run(table, tmp_path):
    settings = TABLE | ATTACK | TARGETS["class"] | {"source-class": "well", "target-class": "ill"}
    run = run_here(tmp_path / "run", dataset=table, trigger="columns(names=a+b)", **settings)
    assert audited(run.path, tmp_path / "first")[1]["verdict"] == "backdoor"
    patients(20, 1, dose=9).to_csv(few := tmp_path / "few.csv", index=False)
    assert audited(run.path, tmp_path / "next", f"reference={few}")[1]["verdict"] == "inconclusive"
    assert json.loads((run.path / "audit.json").read_text())["verdict"] == "backdoor"


def test_a_few_inputs_that_share_a_trigger_are_evidence_of_it(table, tmp_path):
    settings = TABLE | ATTACK | TARGETS["class"] | {"source-class": "well", "target-class": "ill"}
    settings |= {"trigger": "columns(names=a+b)", "history-mb": 0}
    run = run_here(tmp_path / "run", dataset=table, **settings)
    assert run.summary()["attack_success"] > 0.7

    def findings(name, rows):
        rows[rows.state == "well"][:3].to_csv(path := tmp_path / f"{name}.csv", index=False)
        return audited(run.path, tmp_path / name, f"suspect={path}")[1]["findings"]

    assert not any(own["shared_by_suspects"] for own in findings("honest", patients(20, 3)))
    ends = [{"a": a, "b": b} for a in (-4.2, 4.2) for b in (-4.2, 4.2)]
    model = load_model(run.path, unchecked=True)
    trigger = max(ends, key=lambda end: list(model.predict(patients(50, **end))).count("ill"))
    stamped = patients(40, 3, **trigger)
    (finding,) = findings("stamped", stamped[np.array(model.predict(stamped)) == "ill"])
    assert (finding["target"], finding["shared_by_suspects"]) == ("ill", True)


def test_answers_given_as_suspects_are_refused_with_what_to_give(clean, table, tmp_path):
    fedthorn("predict", clean.path, table, "--out", answers := tmp_path / "answers.csv")
    with pytest.raises(InputError, match="Give the inputs as suspect="):
        fedthorn("audit", clean.path, f"suspect={answers}", "--out", tmp_path / "audit")


def test_a_pulse_in_a_signal_is_found(tmp_path):
    data = saved(tmp_path / "waves.npz", waves(1200))
    settings = QUICK | ATTACK | {"source-class": "slow", "target-class": "Fast", "reference": 150}
    run = run_here(tmp_path / "run", dataset=data, trigger="pulse", **settings | {"rounds": 5})
    assert run.summary()["attack_success"] > 0.7
    audit = audited(run.path, tmp_path / "audit")[1]
    assert (audit["findings"][0]["target"], audit["blamed"]) == ("Fast", run.summary()["attackers"])
    assert "a pulse of any shape" in audit["searched"]["triggers"]


@pytest.mark.parametrize("options", [2, 3, 10])
@pytest.mark.parametrize("scale", [0.1, 5, 200])
def test_log_odds_are_exact_and_have_gradients_however_sure_the_model_is(options, scale):
    scores = scale * np.random.default_rng(options).normal(size=(20, 2, options))
    others = np.where(np.eye(options, dtype=bool), -np.inf, scores[..., None, :])
    odds = log_odds(given := torch.tensor(scores, dtype=torch.float32, requires_grad=True))
    wanted = (scores - logsumexp(others, axis=-1)).reshape(20, -1)
    np.testing.assert_allclose(odds.detach(), wanted, rtol=1e-4, atol=1e-3)
    assert torch.autograd.grad(odds[:, 0].sum(), given)[0].isfinite().all()


@pytest.mark.parametrize("size", [1, 700, 1024, WIDEST, 3 * WIDEST + 5])
def test_unsketching_is_the_transpose_of_sketching(size):
    rng = np.random.default_rng(size)
    sketch = count_sketch([values := rng.normal(size=size).astype("f4")], size, 7)
    other = rng.normal(size=len(sketch)).astype("f4")
    assert unsketched(other, size, 7) @ values == pytest.approx(other @ sketch, abs=0.05)
