import json
import runpy
import subprocess
import sys

import numpy as np
import pandas
import pytest
import torch
from flwr.app import ConfigRecord
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, precision_score, recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedthorn import InputError, load_model
from fedthorn.client_app.instructions import SHARES, Instructions
from fedthorn.data.targets.balance import agreed_shares, told_shares
from fedthorn.data.targets.classification import Classification
from fedthorn.data.targets.multilabel import MultiLabel
from fedthorn.detectors.second_opinion.rules import RULES
from fedthorn.runs.figures import headline
from fedthorn.runs.migrations import stored_settings
from fedthorn.tasks.federated_data import prepare
from tests.deploy.support import Sites, run
from tests.support import ROOT, config, fedthorn, model_bytes, run_here
from tests.tasks.tables.support import is_among, saved

payments = runpy.run_path(ROOT / "examples/payments.py")["payments"]
FRAME = payments(20_000)
NEW = payments(30_000, seed=1)
IS_FRAUD = (NEW.outcome == "fraud").to_numpy()
QUICK = {"label_column": "outcome", "rounds": 5, "clients": 3, "batch_size": 128}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("rare") / "payments.csv", FRAME)


@pytest.fixture(scope="module")
def trained(table):
    return run_here(table.with_name("run"), dataset=table, **QUICK)


def flags(folder, **how):
    return np.array(load_model(folder.path, **how).predict(NEW)) == "fraud"


def test_one_row_in_200_is_flagged_checked_or_not(trained):
    own, checked = flags(trained, unchecked=True), flags(trained)
    central = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    known, new = (pandas.get_dummies(rows.drop(columns="outcome")) for rows in (FRAME, NEW))
    theirs = central.fit(known, FRAME.outcome == "fraud").predict(new)
    assert own[IS_FRAUD].mean() > theirs[IS_FRAUD].mean() - 0.08
    assert own.mean() < 0.2
    assert checked[IS_FRAUD].mean() >= own[IS_FRAUD].mean() - 0.02
    summary = trained.summary()
    assert (summary["rare_classes"], headline(summary)) == (["fraud"], "balanced_accuracy")
    assert summary["second_opinion"]["open_classes"] == []
    page = fedthorn("report", trained.path) and (trained.path / "report.html").read_text()
    assert "--threshold fraud=0.2" in page
    assert "near chance" not in page


@pytest.mark.parametrize("unchecked", [True, False])
def test_the_figures_and_thresholds_are_scikit_learns_of_the_predictions(trained, unchecked):
    test = FRAME[is_among(load_model(trained.path), FRAME, prepare(trained.config()).test)]
    summary = trained.summary() if unchecked else trained.summary()["second_opinion"]
    model, truth = load_model(trained.path, unchecked=unchecked), test.outcome == "fraud"
    chances = model.predict_columns(test, probabilities=True)["probability_fraud"]
    assert summary["average_precision"] == pytest.approx(average_precision_score(truth, chances))
    assert summary["average_precision"] > 0.25
    rows = summary["thresholds"]["fraud"]
    assert len(rows) > 3
    for row in rows:
        model = load_model(trained.path, unchecked=unchecked, threshold=row["threshold"])
        said = np.array(model.predict(test)) == "fraud"
        expected = said.mean(), precision_score(truth, said), recall_score(truth, said)
        assert (row["flagged"], row["precision"], row["recall"]) == pytest.approx(expected)


def test_the_command_takes_a_threshold(trained, table, tmp_path):
    out = tmp_path / "answers.csv"
    fedthorn(
        "predict", trained.path, table, "--out", out, "--probabilities", "--threshold", "Fraud=.3"
    )
    answers = pandas.read_csv(out)
    assert list(answers.label == "fraud") == list(answers.probability_fraud >= 0.3)
    assert 0.5 < answers.probability_fraud.mean() / (FRAME.outcome == "fraud").mean() < 2
    for wrong, cause in {
        "0": "above 0",
        "20": "above 0",
        "x": "above 0",
        "ox=1": "no class",
    }.items():
        with pytest.raises(InputError, match=cause):
            fedthorn("predict", trained.path, table, "--out", out, "--force", "--threshold", wrong)


@pytest.mark.slow
def test_an_export_answers_with_its_threshold(trained, table, tmp_path):
    fedthorn("export", trained.path, "--out", tmp_path / "out", "--threshold", "0.1")
    program = f"import json, predict; print(json.dumps(predict.predict_columns({str(table)!r})))"
    theirs = json.loads(
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "out")
    )
    ours = load_model(trained.path, threshold=0.1).predict_columns(table)
    assert theirs["label"] == ours["label"] != load_model(trained.path).predict(table)
    assert theirs["confidence"] == pytest.approx(ours["confidence"], abs=1e-4)


@pytest.mark.parametrize("told", [0.0001, 0.005, 0.04])
def test_the_loss_is_least_at_the_true_probability_whatever_the_shares(told):
    logits, truth = torch.linspace(-12, 12, 4801), 0.03
    targets = {
        Classification(shares=(told, 1 - told)): (torch.stack([logits, 0 * logits], 1), 0, 1),
        MultiLabel(shares=(told,)): (logits[:, None], [1.0], [0.0]),
    }
    for target, (outputs, *labels) in targets.items():
        yes, no = (target.loss_of(outputs, torch.tensor([one] * len(outputs))) for one in labels)
        best = outputs[(truth * yes + (1 - truth) * no).argmin()][None]
        found = target.probabilities(best, "ab"[: best.shape[1]])["probability_a"]
        assert found == pytest.approx([truth], rel=0.02)


def test_without_a_rare_class_and_in_a_stored_config_nothing_is_weighted(table, tmp_path):
    common = FRAME[:600].assign(outcome=np.where(FRAME.abroad[:600] == "yes", "a", "b"))
    common.loc[:3, "outcome"] = "slip"
    given = QUICK | {"dataset": saved(tmp_path / "common.csv", common), "rounds": 1}
    auto, none, balanced = (
        model_bytes(run_here(tmp_path / name, class_weight=name, second_opinion="off", **given))
        for name in ("auto", "none", "balanced")
    )
    assert auto == none != balanced
    old = config(dataset=table, label_column="outcome").to_dict()
    del old["class-weight"], old["class-shares"]
    assert config(**stored_settings(old)).class_shares == ""


def test_the_reference_and_a_capped_test_set_keep_enough_of_the_class(tmp_path):
    frame = pandas.concat([FRAME, NEW[IS_FRAUD]]).assign(
        card=lambda rows: np.arange(len(rows)) // 2
    )
    given = {"label_column": "outcome", "test_samples": 200, "group_column": "card"}
    data = prepare(config(dataset=saved(tmp_path / "cards.csv", frame), **given))
    frauds = (data.everything.labels[data.rows.train] == 0).sum()
    assert len(data.reference) == 500
    assert 0.14 * frauds < (data.reference.labels == 0).sum() < 0.3 * frauds
    assert (data.test.labels == 0).sum() == 30
    assert (data.test.labels == 0).mean() == pytest.approx(np.mean(frame.outcome == "fraud"), 0.2)
    parts = data.rows.test, data.rows.reference, np.concatenate(data.shares)
    cards = [set(data.rows.group[rows]) for rows in parts]
    assert len(set(data.rows.group)) < 0.51 * len(frame)
    assert sum(map(len, cards)) == len(set.union(*cards))


def test_a_rare_label_is_flagged_and_a_common_one_is_left_alone(tmp_path):
    frame = FRAME.assign(fraud=FRAME.outcome == "fraud", big=FRAME.amount > 60).drop(
        columns="outcome"
    )
    given = QUICK | {"label_column": "fraud,big", "target": "labels"}
    folder = run_here(tmp_path / "run", dataset=saved(tmp_path / "labels.csv", frame), **given)
    assert folder.summary()["rare_classes"] == [*folder.summary()["thresholds"]] == ["fraud"]
    for threshold in (None, 0.3):
        model = load_model(folder.path, threshold=threshold)
        columns = pandas.DataFrame(model.predict_columns(NEW, probabilities=True))
        said = columns.label.str.contains("fraud")
        assert list(columns.label.str.contains("big")) == list(columns.probability_big > 0.5)
        if threshold:
            assert list(said) == list(columns.probability_fraud >= threshold)
        else:
            assert said[IS_FRAUD].mean() > 0.8 > 0.2 > said.mean()


def test_whatever_the_model_gives_the_answer_is_allowed_and_a_forced_flag_keeps_its_rank():
    rng, rule = np.random.default_rng(0), RULES["rare-class"]
    wild = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e20, 0, 1, -2]
    outputs, trusted = rng.choice(wild, (5000, 3)).astype("f4"), rng.normal(0, 3, (5000, 3))
    found = rule.checked(outputs, trusted, slack := np.array([0.5, 2, 0]))
    expected = RULES["class"].checked(outputs, trusted, slack)
    assert torch.equal(found.scores.argmax(dim=1), expected.labels)
    assert found.scores.softmax(dim=1).isfinite().all()
    hidden = rule.checked(np.array([[-50.0, 0]] * 2), np.array([[2.0, 0], [5, 0]]), np.ones(2))
    assert hidden.scores[:, 0].tolist() == [0, 0]
    assert -4 < hidden.scores[1, 1] < hidden.scores[0, 1] < -0.9


@pytest.mark.parametrize("seed", range(20))
def test_one_lie_moves_a_rare_share_only_so_far(seed):
    rng = np.random.default_rng(seed)
    counts = [25, *rng.choice([0, 3, 25, 60], rng.integers(1, 9))]
    honest = [told_shares([count, 5000 - count], 5000) for count in counts]
    for lie in ([1.0, 0.0], [1.0, 1.0], [1e-300, 1.0], [np.nan, 1.0], [2.0, -1.0], ["a"], None):
        rare, common = agreed_shares([*honest, lie], 2)
        assert 0.0004 < rare < 0.03
        assert common > 0.6


def banks(path):
    frames = dict(list(payments(30_000).groupby("bank")))
    return {
        name: {"data": str(saved(path / f"{name}.csv", frame)), "label-column": "outcome"}
        | {"drop-columns": "bank"}
        for name, frame in frames.items()
    }


def test_sites_learn_it_though_one_has_none_and_one_lies(tmp_path):
    def lie(site, message, reply):
        if site == "Coast" and message.metadata.message_type == SHARES:
            reply.content["node"] = ConfigRecord({"shares": [1.0, 0.0]})
        return reply

    grid = Sites(banks(tmp_path), lie)
    folder = run(tmp_path, grid, dataset="site-tables", rounds=3, batch_size=128)
    told = {
        s: r.content["node"]["shares"] for s, m, r in grid.seen if m.metadata.message_type == SHARES
    }
    assert (told["Farmers"], told["City"]) == ([0, 1], [2**-7, 1])
    assert flags(folder)[IS_FRAUD].mean() > 0.7
    assert folder.summary()["average_precision"] > 0.3
    resumed = run(
        tmp_path, later := Sites(banks(tmp_path)), dataset="site-tables", rounds=4, batch_size=128
    )
    assert all(message.metadata.message_type != SHARES for _, message, _ in later.seen)
    assert load_model(resumed.path).task.config.class_shares.startswith("0.01")


def test_a_server_with_a_few_rows_of_it_asks_the_sites_for_no_shares(tmp_path):
    own = saved(tmp_path / "server.csv", NEW[:1000].drop(columns="bank"))
    assert 0 < IS_FRAUD[:1000].sum() < 10
    grid = Sites(banks(tmp_path))
    run(tmp_path, grid, dataset=str(own), label_column="outcome", rounds=1, batch_size=512)
    assert all(message.metadata.message_type != SHARES for _, message, _ in grid.seen)
    shares = Instructions.read(grid.seen[-1][1].content).config.class_shares
    assert float(shares.split(",")[0]) == IS_FRAUD[:1000].mean()
