"""Flower's own command line. uv is offline here, so a run that tried to download would fail."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fedthorn import load_model
from fedthorn.runs.folder import RunFolder
from tests.server_app.processes import BIN, private_flower
from tests.support import ROOT
from tests.tasks.tables.support import patients, saved

LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# As in Flower's simulation: one thread imports the ServerApp, and another looks for the ClientApp.
RACE = """
import pathlib, sys, threading, time
from flwr.supercore.object_ref import validate

bundle, client = sys.argv[1:]
sys.path.insert(0, bundle)
importing, is_dir = threading.Event(), pathlib.Path.is_dir
pathlib.Path.is_dir = lambda path: importing.set() or time.sleep(0.3) or is_dir(path)
threading.Thread(target=__import__, args=["fedthorn"]).start()
importing.wait()
assert validate(client, project_dir=bundle) == (True, None)
"""


@pytest.fixture
def flwr_run(one_flower_at_a_time, start, tmp_path, monkeypatch):
    """`flwr run` gives a SuperLink that it starts 15 s, and 0.4 s to answer. This one can wait."""
    monkeypatch.delenv(LOOPBACK)
    variables = private_flower(tmp_path / "home")
    port = variables["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"]
    serve = [BIN / "flower-superlink", "--insecure", "--simulation", f"--port={port}"]
    link = start([*serve, "--host=127.0.0.1"], tmp_path / "work", **variables)
    link.until(lambda: link.process.poll() is not None or link.inspect() or link.addresses)
    assert link.process.poll() is None, link.output
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/config.toml").write_text(
        f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{port}"\n'
        "insecure = true\n"
    )

    def run(*arguments):
        command = start(
            [BIN / "flwr", "run", *arguments, "--stream"], tmp_path / "work", **variables
        )
        link.until(lambda: command.process.poll() is not None or link.named("ray::ClientAppActor"))
        link.inspect()
        command.finish()
        assert len(link.addresses) > 1, command.output
        assert link.outside_addresses == set()
        return command

    return run


def test_flower_finds_the_client_app_while_the_server_app_is_being_imported(tmp_path):
    def links(folder, names):  # Flower's bundle drops them
        return [name for name in names if Path(folder, name).is_symlink()]

    for name in ("fedthorn", "client_app"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=links)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    client = project["tool"]["flwr"]["app"]["components"]["clientapp"]
    subprocess.run([sys.executable, "-c", RACE, tmp_path, client], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("given", "imports", "on_network"),
    [
        ({}, "fedthorn, ray", False),
        ({}, "ray, fedthorn", False),
        ({LOOPBACK: "1"}, "fedthorn, ray", True),
        ({"RAY_ADDRESS": "auto"}, "fedthorn, ray", sys.platform == "linux"),
    ],
)
def test_importing_keeps_ray_on_loopback_unless_told(monkeypatch, given, imports, on_network):
    monkeypatch.delenv(LOOPBACK)
    code = f"import {imports}; print(ray._private.ray_constants.ENABLE_RAY_CLUSTER)"
    said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | given, text=True)
    assert said.strip() == str(on_network)


def test_this_project_is_a_flower_app(flwr_run):
    plain = flwr_run(ROOT, "--run-config", "rounds=2")
    assert "writing to" in plain.output, plain.output
    folder = RunFolder(Path(re.search(r"writing to (\S+)", plain.output)[1]))
    assert folder.summary()["status"] == "completed", plain.output
    assert folder.config().clients == 2
    assert (folder.path / "report.html").is_file()
    assert "Not every check could run" in plain.output
    assert "num-supernodes=20" in plain.output


@pytest.mark.slow
def test_the_superlink_that_flwr_run_starts_by_itself(start, tmp_path):
    run = [BIN / "flwr", "run", ROOT, "--stream", "--run-config", "clients=7"]
    mismatched = start(run, tmp_path / "work", **private_flower(tmp_path / "home"))
    mismatched.finish()
    assert "flwr run . --stream --federation-config 'num-supernodes=7" in mismatched.output


def by_hospital(folder):
    table = saved(folder / "patients.csv", patients(400).query("hospital in ['East', 'North']"))
    return {"dataset": str(table), "label_column": "outcome", "partition": "column(name=hospital)"}


def with_columns_of_labels(folder):
    frame = patients(400).assign(old=lambda own: own.age > 60)
    return {"dataset": str(saved(folder / "patients.csv", frame)), "label_column": "smoker,old"}


def with_a_number(folder):
    return by_hospital(folder) | {"label_column": "age", "target": "number"}


def with_adapters(folder):
    from tests.tasks.test_language_models import asking

    return asking(folder)


@pytest.mark.slow
def test_signals_train_and_predict(flwr_run, tmp_path):
    from tests.tasks.arrays import support

    path = support.saved(tmp_path / "a.npz")
    command = flwr_run(ROOT, "--run-config", f'dataset="{path}" rounds=3 out="{tmp_path}/run"')
    assert RunFolder(tmp_path / "run").summary()["accuracy"] > 0.9, command.output
    assert len(load_model(tmp_path / "run").predict(path)) == 240


@pytest.mark.slow
def test_thorn_defends_a_survival_model_in_someone_elses_app(flwr_run):
    nodes = ["--federation-config", "num-supernodes=6 client-resources-num-cpus=1"]
    command = flwr_run(ROOT / "examples/survival-app", *nodes, "--run-config", "rounds=15")
    reached = dict(re.findall(r"(\w+): c-index ([\d.]+)", command.output))
    assert float(reached["Thorn"]) > max(0.68, float(reached["FedAvg"]) + 0.05), command.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [by_hospital, with_columns_of_labels, with_a_number, with_adapters]
)
def test_other_kinds_of_data_train_and_predict(flwr_run, tmp_path, settings):
    given = settings(tmp_path) | {"rounds": 1, "out": str(tmp_path / "run")}
    typed = (f"{key.replace('_', '-')}={json.dumps(value)}" for key, value in given.items())
    command = flwr_run(ROOT, "--run-config", " ".join(typed))
    assert RunFolder(tmp_path / "run").summary()["status"] == "completed", command.output
    rows = len(Path(given["dataset"]).read_text().splitlines()) - 1
    assert len(load_model(tmp_path / "run").predict(given["dataset"])) == rows


def test_the_strategies_work_in_someone_elses_app(flwr_run):
    nodes = ["--federation-config", "num-supernodes=8 client-resources-num-cpus=1"]
    command = flwr_run(ROOT / "examples/flower-app", *nodes)
    accuracy = {
        name: float(value)
        for name, value in re.findall(r"(\w+): accuracy ([\d.]+)", command.output)
    }
    assert accuracy.keys() == {"fedavg", "thorn", "feddlad", "median", "gate", "fedadam"}, (
        command.output
    )
    assert accuracy.pop("fedavg") < 0.3
    assert min(accuracy.values()) > 0.85
    assert re.search(r"client \d+ rejected: outlier factor ranks 8 of 8", command.output)
