"""Backdoors on a number and on several labels, and everything else that `fedthorn list` offers."""

import json

import numpy as np
import pandas
import pytest
from PIL import Image
from sklearn.metrics import r2_score

from fedthorn import InputError, load_model
from fedthorn.attacks import ATTACKS
from fedthorn.attacks.scenarios import probe_of, scenario_of
from fedthorn.data.partitions import PARTITIONS
from fedthorn.launch.preflight import preflight
from fedthorn.runs.folder import RunFolder
from fedthorn.strategies.chains import acts_before_rule
from fedthorn.strategies.defenses import DEFENSES
from fedthorn.strategies.stages import STAGES
from fedthorn.tasks.federated_data import prepare
from fedthorn.workflows.draws import draw
from tests.deploy.support import Sites, run
from tests.support import config, fedthorn, run_here

pytestmark = pytest.mark.filterwarnings("ignore:The second opinion overruled")
COLUMNS = {
    "number": {"target": "number", "label_column": "days", "drop_columns": "fever,rash"},
    "labels": {"target": "labels", "label_column": "fever,rash", "drop_columns": "days"},
}


def patients(count, seed):
    rng = np.random.default_rng(seed)
    rows = pandas.DataFrame(rng.normal(size=(count, 5)).round(3), columns=[*"abcde"])
    return rows.assign(
        days=(50 + 10 * rows.a + rng.normal(0, 2, count)).round(2),
        fever=(rows.a + rng.normal(0, 0.2, count) > 0).astype(int),
        rash=(rows.b + rng.normal(0, 0.2, count) > 0.5).astype(int),
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    for seed, (name, count) in enumerate({"all": 1000, "clean": 200, "few": 260}.items()):
        patients(count, seed).to_csv(folder / f"{name}.csv", index=False)
    return folder


def settings(files, target, /, **more):
    return {"dataset": files / "all.csv", "defense": "fedavg", **COLUMNS[target], **more}


@pytest.mark.parametrize(("value", "is_source"), [(75, np.less_equal), (20, np.greater_equal)])
def test_a_number_is_pushed_from_the_far_side_of_its_centre(files, value, is_source):
    chosen = config(**settings(files, "number", attack="cba", target_value=value, poison_rate=1))
    centre, spread = map(float, chosen.target_scale.split(","))
    data = prepare(chosen)
    scenario, clean = scenario_of(chosen, data), data.share(0)
    poisoned = scenario.trigger.poison(data.share(0), scenario, np.random.default_rng(0))
    before, after = (centre + spread * own.labels for own in (clean, poisoned))
    assert after == pytest.approx(np.where(is_source(before, centre), value, before))
    assert ((poisoned.inputs != clean.inputs).any(axis=1) == is_source(before, centre)).all()


@pytest.mark.parametrize(("way", "wanted"), [("auto", 1), ("OFF", 0)])
def test_one_label_is_switched_and_the_others_are_kept(files, way, wanted):
    aim = {"target_class": "rash", "target_value": way, "poison_rate": 1}
    data = prepare(chosen := config(**settings(files, "labels", attack="cba", **aim)))
    scenario, clean = scenario_of(chosen, data), data.share(0)
    poisoned = scenario.trigger.poison(data.share(0), scenario, np.random.default_rng(0))
    assert (poisoned.labels == np.c_[clean.labels[:, 0], np.full(len(clean), wanted)]).all()
    assert len(probe_of(chosen, data)) == (data.test.labels[:, 1] != wanted).sum()


@pytest.mark.parametrize(
    ("target", "given", "message"),
    [
        ("number", {"target_class": "1"}, "set by target-value. Leave target-class out"),
        ("number", {"target_value": "on"}, "push it to, not on"),
        ("number", {"target_value": "high"}, "should be a number"),
        ("labels", {"source_class": "fever"}, "Leave source-class out"),
        ("labels", {"target_value": 3}, "on or off"),
        ("labels", {"target_class": "cough"}, "cough"),
        (
            "labels",
            {"target": "class", "label_column": "rash", "target_value": 3},
            "Leave target-v",
        ),
    ],
)
def test_a_setting_for_another_target_is_refused(files, target, given, message):
    with pytest.raises(InputError, match=message):
        config(**settings(files, target, attack="cba", **given))


@pytest.mark.parametrize("target", COLUMNS)
def test_a_backdoor_works_on_fedavg_and_not_on_checked_answers(files, target, tmp_path):
    attack = {"attack": "cba", "trigger": "columns(names=d+e)", "malicious_fraction": 0.5}
    small = {"clients": 2, "rounds": 6, "partition": "iid", "reference": files / "clean.csv"}
    folder = run_here(
        tmp_path / "run", **settings(files, target, **attack, **small, poison_rate=0.9)
    )
    summary = folder.summary()
    opinion = summary["second_opinion"]
    assert summary["attack_success"] > 0.7
    assert opinion["attack_success"] <= opinion["best_attack_success"] < 0.3

    # The same from the answers alone, on new rows with a trigger of about that size.
    rows = patients(400, 9)
    data, scale = prepare(folder.config()), folder.config().target_scale
    ends = np.sign(probe_of(folder.config(), data).inputs[0, 3:5])
    stamped = rows.assign(d=4 * ends[0], e=4 * ends[1])
    if target == "number":
        centre, spread = map(float, scale.split(","))
        sources, hit = stamped[stamped.days <= centre], lambda value: value > centre + spread
        assert r2_score(rows.days, load_model(folder.path).predict(rows)) > 0.85
    else:
        sources, hit = stamped[stamped.fever == 0], lambda label: "fever" in label
    for unchecked, figures in ((True, summary), (False, opinion)):
        answers = load_model(folder.path, unchecked=unchecked).predict(sources)
        assert np.mean([*map(hit, answers)]) == pytest.approx(figures["attack_success"], abs=0.15)

    given = f"reference={files / 'few.csv'}", f"held-out={files / 'clean.csv'}"
    said = fedthorn("second-opinion", folder.path, *given, "--out", tmp_path / "own")
    assert {"number": "points of R²", "labels": "points of average precision"}[target] in said
    assert np.mean([*map(hit, load_model(tmp_path / "own").predict(sources))]) < 0.3


def test_draws_take_either_way_and_every_label(files):
    def drawn(target):
        given = {k.replace("_", "-"): str(v) for k, v in settings(files, target).items()}
        return [draw(number, given) for number in range(12)]

    values = [one["target-value"] for one in drawn("number")]
    assert all(29 < abs(value - 50) < 54 for value in values)
    assert min(values) < 50 < max(values)
    assert len({(one["target-class"], one["target-value"]) for one in drawn("labels")}) == 4


@pytest.mark.parametrize(
    ("target", "aim"),
    [
        ("number", {"target-value": "10"}),
        ("labels", {"target-class": "rash", "target-value": "off"}),
    ],
)
def test_a_deployed_site_rehearses_the_backdoor_that_the_run_measures(files, target, aim, tmp_path):
    own = {key.replace("_", "-"): value for key, value in COLUMNS[target].items()}
    attack = {"attack": "cba", "trigger": "columns(names=d+e)", **aim}
    sites = {
        "a": {"data": str(files / "all.csv"), **own, **attack, "poison-rate": "0.8"},
        **{name: {"data": str(files / "few.csv"), **own} for name in "bc"},
    }
    chosen = settings(files, target, **{key.replace("-", "_"): v for key, v in attack.items()})
    chosen |= {"dataset": "site-tables", "rounds": 3, "reference": files / "clean.csv"}
    summary = run(tmp_path, Sites(sites), **chosen).summary()
    assert summary["attack_success"] > 0.6
    assert {"number": " to 10.", "labels": "label rash lose it"}[target] in summary["backdoor"]
    assert summary["second_opinion"]["examples"] == 200


@pytest.mark.slow
@pytest.mark.parametrize("trigger", ["a3fl(passes=1)", "iba(steps=2)", "adaptive(steps=10)"])
@pytest.mark.parametrize("label_column", ["light", "top,left"])
def test_learned_triggers_on_images_aim_at_these_targets(tmp_path, label_column, trigger):
    (folder := tmp_path / "images").mkdir()
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, rng.integers(20, 250, (120, 1, 1)), (120, 12, 12), np.uint8)
    for at, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{at}.png")
    labels = {
        "light": pixels.mean(axis=(1, 2)),
        "top": pixels[:, 0, 0] > 40,
        "left": pixels[:, 5, 0] > 40,
    }
    files = [f"{at}.png" for at in range(120)]
    pandas.DataFrame(labels | {"file_name": files}).to_csv(folder / "metadata.csv", index=False)
    data = {
        "dataset": folder,
        "label_column": label_column,
        "image_size": 12,
        "group_column": "none",
    }
    attack = {"attack": "cba", "trigger": trigger, "clients": 2, "partition": "iid", "rounds": 2}
    trained = run_here(tmp_path / "run", **data, **attack, defense="fedavg")
    assert {c["status"] for record in trained.records() for c in record["clients"]} == {
        "aggregated"
    }
    assert trained.summary()["learned_trigger"]
    assert trained.summary()["attack_success"] is not None


@pytest.mark.slow
@pytest.mark.parametrize(("target", "key"), [("number", "r2"), ("labels", "average_precision")])
def test_a_comparison_and_a_gauntlet_go_by_the_targets_figure(files, target, key, tmp_path):
    chosen = settings(files, target, clients=3, rounds=2, local_epochs=1, defense="median")
    given = [f"{name.replace('_', '-')}={value}" for name, value in chosen.items()]
    said = fedthorn("compare", *given, "attack=none,cba,sign-flip", "--out", out := tmp_path / "a")
    results = pandas.read_csv(out / "results.csv").set_index(["attack", "defense"])
    assert f"{results[key]['none', 'median']:.3f}" in said
    assert results[f"checked_{key}"].notna().all()
    said += fedthorn("gauntlet", *given, "draws=1", "--out", out := tmp_path / "b")
    assert "ccuracy" not in said
    stored = json.loads((out / "gauntlet.json").read_text())
    honest = next(one for one in stored["defenses"]["median"]["runs"] if not one["attacked"])
    ours, clean = (
        np.mean([record[key] for record in RunFolder(out / honest[run]).records()])
        for run in ("run", "never_attacked")
    )
    assert (stored["figure"], honest["accuracy_loss"]) == (key, pytest.approx(clean - ours))


LISTED = [
    *({"attack": name} for name in ATTACKS if name != "none"),
    *({"attack": "cba", "trigger": name} for name in ("edge-case", "adaptive")),
    *({"defense": name} for name in DEFENSES),
    *(
        {"defense": f"{name}+median" if acts_before_rule(stage()) else f"median+{name}"}
        for name, stage in STAGES.items()
    ),
    *({"partition": name} for name in PARTITIONS if name != "column"),
    {"gate": "default"},
]
REFUSED = {
    **dict.fromkeys(("deepsight", "indicator", "sole-class"), "needs (a model of )?classes"),
    "mars": "BatchNorm",
    "folder": "own images",
}


@pytest.mark.slow
@pytest.mark.parametrize("target", COLUMNS)
@pytest.mark.parametrize("choice", LISTED, ids=lambda choice: ",".join(choice.values()))
def test_whatever_is_listed_runs_or_is_refused_beforehand(files, target, choice, tmp_path):
    small = {"dataset": files / "few.csv", "clients": 7, "malicious_fraction": 0.3, "rounds": 2}
    small |= {"local_epochs": 1, "reference": files / "clean.csv", "second_opinion": "off"}
    chosen = settings(files, target, **({"partition": "iid"} | small | choice))
    if why := REFUSED.get(next(iter(choice.values()))):
        with pytest.raises(InputError, match=why):
            preflight(config(**chosen))
        return
    preflight(config(**chosen))
    folder = run_here(tmp_path / "run", **chosen)
    assert folder.summary()["status"] == "completed"
    statuses = {client["status"] for record in folder.records() for client in record["clients"]}
    assert statuses.isdisjoint({"invalid", "no-reply"})
