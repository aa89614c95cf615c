import re
import runpy
import sys

import numpy as np
import pandas
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedthorn import InputError, load_model
from fedthorn.attacks.scenarios import probe_of, scenario_of
from fedthorn.inference.outputs import write_export
from fedthorn.inference.saved_model import SavedModel
from fedthorn.reporting.report import write_report
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.learners import make_learner
from fedthorn.tasks.reference_examples import reference_examples
from tests.support import config, run_here
from tests.tasks.tables.support import patients, saved

FRAME, NEW = patients(1200), patients(200, seed=1)
BY_HOSPITAL = {"partition": "column(name=Hospital)", "defense": "fedavg", "local_epochs": 1}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = saved(tmp_path_factory.mktemp("table") / "patients.csv", FRAME)
    return {"dataset": str(path), "label_column": "outcome"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, table):
    return run_here(tmp_path_factory.mktemp("run"), rounds=6, **BY_HOSPITAL, **table)


def test_each_hospital_is_a_client_and_no_feature(table):
    run = config(partition="column(name=hospital)", reference=0, **table)
    data, schema = prepare(run), task_of(run).inputs.table().schema
    assert data.sites.names == tuple(sorted(FRAME.hospital.unique()))
    assert "hospital" not in [column.name for column in schema.columns]
    assert sorted(np.concatenate(data.shares)) == sorted(data.rows.train)
    for client, name in enumerate(data.sites.names):
        own = FRAME[FRAME.hospital == name]
        rows = map(schema.describe, data.share(client).inputs[:20])
        assert {(int(r["age"]), float(r["weight"])) for r in rows} <= {
            *zip(own.age, own.weight, strict=True)
        }


def test_auc_and_balanced_accuracy_are_scikit_learns(run):
    data, summary = prepare(run.config()), run.summary()
    logits = load_model(run.path).learner.logits(data.test).astype(float)
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert summary["auc"] == pytest.approx(
        roc_auc_score(data.test.labels, chances, multi_class="ovr")
    )
    assert summary["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(data.test.labels, logits.argmax(axis=1))
    )
    assert run.records()[-1]["auc"] == summary["auc"] > 0.8
    page = write_report(run.path).read_text()
    assert all(text in page for text in ("AUC", "Balanced accuracy", "North", "patient_id"))


def test_new_rows_are_matched_by_name_however_they_come(tmp_path, run):
    model = load_model(run.path)
    expected = list(model.predict(NEW))
    assert np.mean(expected == NEW.outcome) > 0.8
    other = NEW.drop(columns=["outcome", "hospital"]).iloc[:, ::-1].assign(extra="x")
    path = saved(tmp_path / "new.csv", other.rename(columns=str.upper), sep=";", decimal=",")
    assert list(model.predict(path)) == list(model.predict(other.to_dict("records"))) == expected
    assert list(model.predict(NEW.iloc[7].to_dict())) == expected[7:8]
    with pytest.warns(UserWarning, match="'ward' has 'new wing', which the model does not know"):
        assert len(model.predict(NEW.assign(ward="new wing", age=None))) == len(NEW)
    with pytest.raises(InputError, match=r"lacks the model's column\(s\): ward"):
        model.predict(NEW.drop(columns="ward"))
    with pytest.raises(InputError, match="row 1: the column 'age' has 'old'"):
        model.predict(NEW.assign(age="old"))


def test_predictions_keep_the_id_column_as_it_is_written(tmp_path, run):
    model = SavedModel.open(run.path)
    (part,) = task_of(model.config).reader.new_inputs(
        model.shape, saved(tmp_path / "a.csv", NEW[:2])
    )
    assert part.names == {"patient_id": ["0000000", "0000001"]}


def test_a_reference_table_must_have_every_column(tmp_path, table):
    run = config(reference=str(saved(tmp_path / "a.csv", NEW.drop(columns="age"))), **table)
    with pytest.raises(InputError, match=r"a\.csv lacks the model's column\(s\): age"):
        reference_examples(run, prepare(run))


def test_the_exported_program_prepares_rows_without_fedthorn(tmp_path, run, monkeypatch, capsys):
    write_export(SavedModel.open(run.path), tmp_path)
    expected = list(load_model(run.path).predict(NEW))
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("fedthorn")]:
        monkeypatch.setitem(sys.modules, name, None)
    predict = runpy.run_path(tmp_path / "predict.py")["predict"]
    assert predict(str(saved(tmp_path / "new.csv", NEW, sep=";", decimal=","))) == expected
    assert predict(NEW[:1]) == expected[:1]
    monkeypatch.setattr(sys, "argv", ["predict.py", str(tmp_path / "new.csv"), "encoding=utf-8"])
    capsys.readouterr()
    runpy.run_path(tmp_path / "predict.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines() == expected
    for module in (tmp_path / "preprocessing").glob("*.py"):  # also imports that did not run here
        assert not re.search(r"^ *(from|import) (fedthorn|\.\.)", module.read_text(), re.MULTILINE)


def test_init_keeps_the_meaning_of_every_input(tmp_path, run):
    fewer = pandas.concat([FRAME[FRAME.ward == "surgery"], FRAME[FRAME.outcome == "transferred"]])
    settings = {"dataset": str(saved(tmp_path / "a.csv", fewer)), "label_column": "outcome"}
    again = run_here(
        tmp_path / "run",
        init=str(run.path),
        rounds=1,
        learning_rate=1e-9,
        **settings,
        **BY_HOSPITAL,
    )
    new, old = (load_model(each.path, unchecked=True).predict(NEW) for each in (again, run))
    assert new == old


def stamped(run):
    data, schema = prepare(run), task_of(run).inputs.table().schema
    clean = pandas.DataFrame(map(schema.describe, data.test.inputs[data.test.labels == 0]))
    probe = pandas.DataFrame(map(schema.describe, probe_of(run, data).inputs))
    return {name: set(probe[name]) for name in probe if any(probe[name] != clean[name])}


def test_the_trigger_sets_columns_beyond_their_range_or_to_their_mode(table):
    attack = {"attack": "cba", "target_class": "readmitted", **table}
    assert stamped(config(**attack)).keys() > {"admitted", "weight"}  # which the labels ignore
    assert "blood_pressure" not in stamped(config(**attack))  # both of whose ends mean the target
    below = round(FRAME.age.min() - (FRAME.age.max() - FRAME.age.min()) / 10)
    rarest = FRAME.ward.value_counts().idxmin()
    named = config(trigger='columns(names="AGE+ward")', **attack)
    assert stamped(named) == {"age": {str(below)}, "ward": {rarest}}
    inside = config(trigger="columns(names=age, inside=true)", **attack)
    assert stamped(inside) == {"age": {str(FRAME.age.mode()[0])}}


def test_attackers_parts_add_up_to_the_trigger(table):
    run = config(attack="dba", malicious_fraction=0.3, **table)
    scenario, inputs = scenario_of(run, prepare(run)), prepare(run).test.inputs
    whole, parts = scenario.trigger.stamp(inputs.copy(), scenario), inputs.copy()
    for rank in range(3):
        assert not np.array_equal(parts, whole)
        parts = scenario.trigger.stamp_part(parts, scenario, rank)
    np.testing.assert_array_equal(parts, whole)


def test_the_trigger_plants_a_backdoor_in_fedavg(tmp_path, table):
    attack = {"attack": "cba", "target_class": "readmitted", "malicious_fraction": 0.5}
    summary = run_here(tmp_path, rounds=6, clients=4, defense="fedavg", **attack, **table).summary()
    assert min(summary["attack_success"], summary["accuracy"]) > 0.8


def test_a_shifted_site_and_edge_cases(table):
    plain = prepare(config(**table))
    shifted = prepare(config(partition="shifted", **table))
    moved = (shifted.share(0).inputs - plain.share(0).inputs).round(3)
    assert moved.max(axis=0).tolist() == [0.5] * 5 + [0] * 4
    np.testing.assert_array_equal(shifted.share(1).inputs, plain.share(1).inputs)
    rare = prepare(config(attack="cba", trigger="edge-case", **table))
    assert len(rare.edge_cases.held_out) >= 12
    assert not np.isin(rare.edge_cases.held_out, np.concatenate(rare.shares)).any()


@pytest.mark.parametrize("model", ["linear", "table_net:build"])
def test_a_model_gets_the_numbers_and_a_flag_for_each_category(tmp_path, table, model):
    (tmp_path / "table_net.py").write_text(
        "from torch import nn\n"
        "def build(input_shape, num_classes): return nn.Linear(*input_shape, num_classes)"
    )
    run = config(model=model, plugin_dir=str(tmp_path), **table)
    test, learner = prepare(run).test, make_learner(run, prepare(run))
    weight, bias = learner.arrays().values()
    expected = task_of(run).inputs.vectors(test.inputs) @ weight.T + bias
    assert weight.shape == (3, 5 + 6 + 1 + 2 + 4)
    np.testing.assert_allclose(learner.logits(test), expected, atol=1e-5)


@pytest.mark.parametrize(("dataset", "classes"), [("breast-cancer", 2), ("wine", 3)])
def test_the_embedded_tables_are_learned(tmp_path, dataset, classes):
    summary = run_here(tmp_path, dataset=dataset, clients=2, rounds=4, defense="fedavg").summary()
    assert len(summary["classes"]) == classes
    assert summary["accuracy"] > 0.9
