import subprocess
import sys

import numpy as np
import pandas
import pytest
import torch
from sklearn.metrics import r2_score

from fedthorn import InputError, Scenario, load_model
from fedthorn.attacks.triggers import make_trigger
from fedthorn.data.readers.arrays.schema import ArraySchema
from fedthorn.tasks.arrays.classifier import ArrayClassifier
from fedthorn.workflows.draws import draw
from tests.deploy.support import Sites, run, statuses
from tests.support import fedthorn, run_here
from tests.tasks.arrays.support import saved, waves

NEW = waves(60, seed=9)
QUICK = {"clients": 3, "rounds": 3, "defense": "fedavg"}


@pytest.fixture(scope="module")
def attacked(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays")
    attack = {"attack": "cba", "malicious_fraction": 0.34, "poison_rate": 0.7, "rounds": 8}
    return run_here(
        path / "run", dataset=saved(path / "a.npz", waves(400)), reference=100, **QUICK | attack
    )


def test_a_pulse_is_a_backdoor_that_the_second_opinion_stops(attacked):
    summary = attacked.summary()
    assert summary["accuracy"] > 0.9
    assert summary["attack_success"] > 0.8
    assert summary["second_opinion"]["attack_success"] < 0.5


def test_new_signals_are_answered_alike_in_any_form(attacked, tmp_path):
    model, inputs = load_model(attacked.path), NEW["inputs"]
    assert np.mean((answers := model.predict(inputs)) == NEW["labels"]) > 0.9
    assert model.predict(torch.tensor(inputs).transpose(1, 2)) == answers
    assert model.predict(inputs[4].tolist()) == answers[4:5]
    np.save(tmp_path / "new.npy", inputs)
    for file in (tmp_path / "new.npy", saved(tmp_path / "new.npz", NEW)):
        fedthorn("predict", attacked.path, file, "--out", tmp_path / "out.csv", "--force")
        assert list(pandas.read_csv(tmp_path / "out.csv").label) == answers
    with pytest.raises(InputError, match=r"\(2, 40\), and the model takes \(2, 48\)"):
        model.predict(inputs[..., :40])


@pytest.mark.slow
def test_an_export_answers_as_the_run_does(attacked, tmp_path):
    fedthorn("export", attacked.path, "--out", tmp_path / "export")
    command = [sys.executable, tmp_path / "export/predict.py", saved(tmp_path / "new.npz", NEW)]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path, env={})
    assert printed.split() == load_model(attacked.path).predict(NEW["inputs"])


def test_signals_go_with_a_number_and_with_several_labels(tmp_path):
    path = saved(tmp_path / "a.npz", label_names=["fast", "high"])
    number = run_here(tmp_path / "n", dataset=path, target="number", label_column="height", **QUICK)
    assert r2_score(NEW["height"], load_model(number.path).predict(NEW["inputs"])) > 0.5
    labels = run_here(
        tmp_path / "l", dataset=path, target="labels", label_column="findings", **QUICK
    )
    said = [
        ["fast" in own, "high" in own] for own in load_model(labels.path).predict(NEW["inputs"])
    ]
    assert np.mean(said == NEW["findings"]) > 0.8


def test_a_users_module_gets_the_files_own_axes():
    schema = ArraySchema((48, 2), "channels-last")
    learner = ArrayClassifier("tests.tasks.arrays.support:in_files_order", schema, 3, 0)
    inputs = torch.rand(5, 48, 2)
    assert learner.forward(torch.tensor(schema.prepare(inputs))).equal(learner.model(inputs))


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (1, 187), (12, 5000), (5,), (2, 4, 4, 4)])
def test_the_default_model_takes_any_shape_and_stays_small(shape):
    schema = ArraySchema(shape, "channels-first" if len(shape) > 1 else "features")
    learner = ArrayClassifier("array-net", schema, 4, 0)
    assert learner.forward(torch.rand(2, *shape)).shape == (2, 4)
    assert sum(weight.numel() for weight in learner.model.parameters()) < 200_000


@pytest.mark.parametrize("spec", ["pulse(width=8)", "tone"])
def test_the_attackers_parts_make_up_the_trigger(spec):
    trigger, blank = make_trigger(spec), np.zeros((1, 2, 48), np.float32)
    scenario = Scenario("a.npz", 2, 0, 1, 0.5, 4, trigger)
    parts = [trigger.stamp_part(blank.copy(), scenario, rank) for rank in range(4)]
    assert all(part.any() for part in parts)
    np.testing.assert_allclose(sum(parts), trigger.stamp(blank.copy(), scenario), atol=1e-6)


def test_draws_take_the_triggers_of_signals(tmp_path):
    given = {"dataset": str(saved(tmp_path / "a.npz"))}
    drawn = {str(draw(number, given)["trigger"]).partition("(")[0] for number in range(12)}
    assert drawn == {"pulse", "tone", "edge-case"}


def test_sites_agree_on_one_form_and_an_odd_one_is_named(tmp_path):
    held = {name: waves(150, seed) for seed, name in enumerate("abcde")}
    held["b"]["inputs"] = held["b"]["inputs"].transpose(0, 2, 1)
    held["d"]["inputs"] = held["d"]["inputs"][..., :40]
    held["e"]["inputs"] /= 1000
    sites = {
        name: {"data": str(saved(tmp_path / f"{name}.npz", own))} for name, own in held.items()
    }
    folder = run(tmp_path, Sites(sites), dataset="site-arrays", rounds=1, defense="fedavg")
    assert [site for site, status in statuses(folder)[0].items() if status != "aggregated"] == ["d"]
    assert folder.summary()["data_notes"] == [
        "Site d has the shape (2, 40), and the run (2, 48).",
        "Site e is far from the others, as if it measured in another unit.",
    ]
    assert len(load_model(folder.path).predict(NEW["inputs"])) == 60
