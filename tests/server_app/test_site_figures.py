"""Each site's own figures, beside those of training alone."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, roc_auc_score

import fedthorn as package
from fedthorn.data.examples import Examples
from fedthorn.data.targets.classification import Classification
from fedthorn.models.site_scores import TOLD, Answers, site_scores
from fedthorn.reporting.site_figures import site_lines, site_table
from fedthorn.runs.figures import FIGURE_NAMES
from fedthorn.server_app.site_figures import entry_from
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.site_rows import all_own_rows, own_test_rows
from tests.support import TINY, config, model_bytes, run_here

SETTINGS = {"defense": "fedavg", "rounds": 4, "learning_rate": 0.05, "second_opinion": "off"}


def site_rows(name, count, seed, *, classes=("no", "yes"), flipped=False):
    """The label follows `x`, the other way round at a site that is `flipped`."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, count)).round(4)
    is_second = (x > 0) != flipped if len(classes) > 1 else np.zeros(count, bool)
    labels = np.array(classes)[is_second.astype(int)]
    return pandas.DataFrame({"x": x, "noise": noise, "site": name, "label": labels})


def answers(labels, right):
    """Of a model that gives the label where it is `right`."""
    logits = np.eye(2, dtype="f4")[np.where(right, labels, 1 - labels)]
    learner = SimpleNamespace(target=Classification(), logits=lambda _: logits)
    return Answers(learner, Examples(logits, labels))


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    path = tmp_path_factory.mktemp("sites")
    parts = [site_rows("large", 1500, 0), site_rows("contrary", 200, 1, flipped=True)]
    pandas.concat([*parts, site_rows("tiny", 9, 2)]).to_csv(path / "rows.csv", index=False)
    settings = SETTINGS | {"dataset": path / "rows.csv", "partition": "column(name=site)"}
    return SimpleNamespace(path=path, settings=settings, run=run_here(path / "run", **settings))


def test_a_site_is_measured_on_its_own_rows_which_no_model_trained_on(federation):
    data, sites = prepare(federation.run.config()), federation.run.summary()["sites"]
    model = package.load_model(federation.run.path)
    for name in ("large", "contrary"):
        client = data.names.index(name)
        rows = data.rows.test[data.sites.numbers[data.rows.test] == client]
        inputs, labels = data.everything.inputs[rows], data.everything.labels[rows]
        scores = model.learner.forward(torch.tensor(inputs)).softmax(dim=1).detach().numpy()
        assert sites[name]["examples"] == len(rows)
        assert sites[name]["accuracy"] == pytest.approx(
            accuracy_score(labels, scores.argmax(1)), 1e-5
        )
        assert sites[name]["auc"] == pytest.approx(roc_auc_score(labels, scores[:, 1]), abs=1e-3)
        alone = data.everything.take(all_own_rows(data, client))
        assert len(alone) + len(rows) == (data.sites.numbers == client).sum()
        assert not {*map(bytes, alone.inputs)} & {*map(bytes, inputs)}
    assert sites["large"]["accuracy"] > 0.9 > 0.1 > sites["contrary"]["accuracy"]
    assert sites["tiny"].keys() == {"missing"}


def test_baselines_can_be_added_to_a_finished_run_and_change_no_weight(federation):
    run, settings = federation.run, federation.settings | {"site_baselines": True}
    before, model = run.summary()["sites"], model_bytes(run)
    assert not run.is_complete(config(**settings))
    sites = run_here(run.path, **settings).summary()["sites"]
    assert run.is_complete(config(**settings))
    assert model_bytes(run) == model
    assert all(before[site].items() <= sites[site].items() for site in before)
    assert sites["contrary"]["alone"]["accuracy"] > 0.85
    verdicts = [sites[site]["gain"]["verdict"] for site in ("contrary", "large")]
    assert verdicts == ["better-alone", "as-well-alone"]
    said = site_lines(run.summary())[0]
    assert said == "Of 3 sites, 1 did as well alone, 1 did better alone and 1 gave no figures."


@pytest.mark.parametrize(("target", "figure"), [("number", "r2"), ("labels", "average_precision")])
def test_every_target_is_compared_by_its_own_figure(tmp_path, target, figure):
    rows = pandas.concat([site_rows("large", 900, 0), site_rows("contrary", 200, 1)])
    signed = rows["x"].where(rows["site"] == "large", -rows["x"])
    rows["label"] = signed if target == "number" else np.where(signed > 0, "a|b", "c")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    settings = SETTINGS | {"dataset": tmp_path / "rows.csv", "partition": "column(name=site)"}
    summary = run_here(tmp_path / "run", **settings, target=target, site_baselines=True).summary()
    worse = min(summary["sites"].values(), key=lambda entry: entry[figure])  # none can serve both
    assert worse["alone"][figure] > 0.9 > 0.6 > worse[figure]
    assert (worse["figure"], worse["gain"]["verdict"]) == (figure, "better-alone")
    assert FIGURE_NAMES[figure] in site_table(summary)["columns"][2]


def test_a_rare_class_counts_as_much_as_the_common_one(tmp_path):
    rows = pandas.concat([site_rows("large", 2500, 0), site_rows("small", 200, 1)])
    rows.assign(label=np.where(rows["x"] > 1.9, "yes", "no")).to_csv(
        tmp_path / "r.csv", index=False
    )
    settings = SETTINGS | {"dataset": tmp_path / "r.csv", "partition": "column(name=site)"}
    summary = run_here(tmp_path / "run", **settings, site_baselines=True).summary()
    large, small = summary["sites"].values()
    gain = large["balanced_accuracy"] - large["alone"]["balanced_accuracy"]
    assert large["gain"]["value"] == pytest.approx(gain, abs=1e-5)
    assert np.ptp(large["gain"]["interval"]) > 0.15  # some 14 rows decide it, and not 500
    assert "gain" not in small
    assert re.search("balanced accuracy unknown .*too few rows to tell", site_lines(summary)[2])


def test_a_federation_of_one_is_its_own_baseline(tmp_path):
    settings = (
        TINY
        | SETTINGS
        | {"clients": 1, "samples-per-client": 0, "site_baselines": True, "reference": 0}
    )
    [entry] = run_here(tmp_path, **settings).summary()["sites"].values()
    assert entry["gain"]["value"] == 0
    assert entry["alone"]["accuracy"] == entry["accuracy"]
    assert entry["alone"]["auc"] == entry["auc"]


def test_a_site_alone_stops_before_it_overfits(tmp_path):
    rng, rows = np.random.default_rng(9), site_rows("a", 800, 0).drop(columns="site")
    rows["label"] = rows["label"].where(rng.random(800) < 0.6, rng.permutation(rows["label"]))
    noise = pandas.DataFrame(rng.normal(size=(800, 6)).round(3)).add_prefix("noise")
    rows.join(noise).to_csv(tmp_path / "noisy.csv", index=False)
    settings = SETTINGS | {"dataset": tmp_path / "noisy.csv", "clients": 1, "rounds": 20}
    settings |= {"local_epochs": 3, "batch_size": 32, "test_fraction": 0.75, "reference": 0}
    [entry] = (
        run_here(tmp_path / "run", **settings, site_baselines=True).summary()["sites"].values()
    )
    assert entry["gain"]["value"] < -0.02  # the same rows, but trained on to the last round


def test_a_made_up_client_is_measured_in_its_own_mix_of_classes():
    data = prepare(config(partition="dirichlet(alpha=0.3)", clients=6))
    for client in data.active:
        own, tested = data.share(client).labels, data.test.labels[own_test_rows(data, client)]
        mixes = (np.bincount(labels, minlength=10) / len(labels) for labels in (own, tested))
        assert len(tested) > 30
        np.testing.assert_allclose(*mixes, atol=0.02)


@pytest.mark.parametrize(
    ("people", "visits", "rates"),
    [(12, 1, (0.9, 0.8)), (40, 1, (0.97, 0.93)), (15, 8, (0.8, 0.7)), (150, 1, (0.8, 0.8))],
)
def test_intervals_hold_the_truth_even_where_rows_are_related(people, visits, rates):
    rng, held, trials = np.random.default_rng(0), [], 60
    groups = np.repeat(np.arange(people), visits)
    for _ in range(trials):
        hardness = rng.random(people)  # one person's rows fare alike, and under both models
        other = np.where(rng.random(people) < 0.7, hardness, rng.random(people))
        ours, theirs = (
            answers(groups % 2, (drawn < rate)[groups])
            for drawn, rate in zip((hardness, other), rates, strict=True)
        )
        entry = entry_from(site_scores(ours, np.arange(len(groups)), groups, theirs), "accuracy")
        truths = [(entry, rates[0]), (entry["gain"], rates[0] - rates[1])]
        held.append([low <= truth <= high for e, truth in truths for low, high in [e["interval"]]])
    assert np.mean(held, axis=0).min() >= 0.9


def test_few_people_and_small_classes_give_no_row_away():
    labels, rows = np.r_[np.zeros(39, int), 1], np.arange(40)
    model = answers(labels, rows % 3 > 0)
    assert site_scores(model, rows, rows // 10) == {}
    assert site_scores(model, rows, rows).keys() == {"examples", "accuracy"}


LEADS = ("", "alone/", "gain/")
NUMBERS = st.floats() | st.floats(0, 1) | st.integers(-(2**63), 2**63)
CLAIMS = st.fixed_dictionaries(
    {"examples": st.integers(1, 99) | NUMBERS},
    optional={
        lead + name: NUMBERS | st.lists(NUMBERS, max_size=2)
        for lead in LEADS
        for name in (*TOLD, "margin", "<b>")
    },
)


@given(st.lists(CLAIMS, min_size=1, max_size=3), st.sampled_from(["accuracy", "r2"]))
def test_whatever_sites_claim_can_be_stored_and_shown(claims, name):
    sites = {str(at): entry_from(claim, name) for at, claim in enumerate(claims)}
    assert "<b>" not in json.dumps(sites, allow_nan=False)
    assert all(0 <= entry.get("accuracy", 0) <= 1 for entry in sites.values())
    table = site_table(summary := {"sites": sites, "deployed": True})
    assert {len(row) for row in table["rows"]} == {len(table["columns"])}
    assert site_lines(summary)[0] == table["headline"]
