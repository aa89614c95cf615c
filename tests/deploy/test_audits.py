"""A deployment whose server holds no data, and knows its sites by name."""

import json
import re
import shlex
from functools import partial

import pytest
import torch

from fedthorn import InputError
from fedthorn.cli.run import print_result
from fedthorn.runs.folder import RunFolder
from fedthorn.server_app.engines.deployed.sites import Deployed
from fedthorn.server_app.experiment import run_experiment
from fedthorn.workflows.rollback import Rollback
from tests.deploy.harness import FEDTHORN, Deployment, Loopback
from tests.deploy.support import Sites, run, statuses
from tests.support import fedthorn, typed
from tests.workflows.test_commands import fooled, write_table

NAMES = ["north", "south", "east", "rogue"]
SETTINGS = {"dataset": "site-tables", "defense": "fedavg", "rounds": 8, "learning-rate": 0.1}
SETTINGS |= {"local-epochs": 2, "batch-size": 32}


def poisoned_tables(folder):
    tables = {n: write_table(folder / f"{n}.csv", 300, seed) for seed, n in enumerate(NAMES)}
    poison = write_table(folder / "poison.csv", 90, 7, device="<loaned>", label="high")
    with tables["rogue"].open("a") as file:
        file.write(poison.read_text().partition("\n")[2])
    return tables


def test_a_site_that_poisons_its_own_table_is_named_and_rolled_back(tmp_path):
    sites = {name: {"data": str(path)} for name, path in poisoned_tables(tmp_path).items()}
    old = run(tmp_path, Sites(sites), **SETTINGS)
    assert fooled(old.path, tmp_path) > 0.8

    with pytest.raises(InputError, match="held no data"):
        fedthorn("audit", old.path, "--out", tmp_path / "audit")
    clean = write_table(tmp_path / "clean.csv", 300, 9, device="new")
    said = fedthorn("audit", old.path, f"reference={clean}", "--out", tmp_path / "audit")
    audit = json.loads((tmp_path / "audit/audit.json").read_text())
    assert (audit["findings"][0]["target"], audit["blamed"]) == ("high", ["rogue"])
    assert "--without rogue --to 0 --superlink NAME" in said

    plan, new, grid = Rollback.plan(old, ["rogue"], 0), RunFolder(tmp_path / "new"), Sites(sites)
    plan.prepare(plan.config([], deployed=True), new.path)
    run_experiment(partial(Deployed, grid), new)
    assert [set(turns) for turns in statuses(new)] == [set(NAMES) - {"rogue"}] * 8
    assert "rogue" not in {name for name, _, _ in grid.seen}
    with pytest.warns(UserWarning, match="<loaned>"):  # only the rogue had that category
        assert fooled(new.path, tmp_path) < 0.05


def test_a_run_that_cannot_be_audited_says_why_and_stays_completed(tmp_path, capsys, monkeypatch):
    sites = {"a": {"data": str(write_table(tmp_path / "a.csv", 90))}}
    folder = run(tmp_path, Sites(sites), dataset="site-tables", defense="fedavg", rounds=1)
    print_result(folder, audit=False)
    assert "audit" not in capsys.readouterr().out.replace(str(tmp_path), "")
    print_result(folder, audit=None)
    assert "not audited. This run's server held no data" in capsys.readouterr().out
    assert "held no data" in folder.summary()["unaudited"]

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    clean = write_table(tmp_path / "clean.csv", 90, 1)
    folder = run(tmp_path / "second", Sites(sites), **SETTINGS | {"rounds": 1}, reference=clean)
    monkeypatch.setattr(torch.nn.functional, "linear", out_of_memory)
    print_result(folder, audit=None)
    assert "no room" in folder.summary()["unaudited"]
    assert folder.is_complete(folder.config())


@pytest.mark.slow
def test_a_real_run_ends_with_its_audit_and_the_command_that_rolls_it_back(start, tmp_path):
    deployment = Deployment(start, tmp_path, Loopback())
    root, tables = deployment.root, poisoned_tables(deployment.root)
    clean = write_table(root / "clean.csv", 300, 9, device="new")
    deployment.init(*NAMES)
    deployment.serve()
    sites = {name: deployment.site(name, f"data={path}") for name, path in tables.items()}
    settings = typed(SETTINGS | {"reference": clean, "site-baselines": "true"})
    first = deployment.run(*settings, audit=True)
    assert first.finish() == 0, first.output
    assert "a backdoor to class high, taught by client rogue" in first.output
    assert all("gain" in entry for entry in deployment.out.summary()["sites"].values())
    *_, asked, sent = map(json.loads, (root / "north/requests.jsonl").read_text().splitlines())
    assert (asked["kind"], list(sent["records"])) == ("evaluate.baseline", ["metrics"])

    sites["rogue"].process.terminate()
    sites["rogue"].finish()
    [command] = re.findall("fedthorn (rollback .*)", first.output)
    second = deployment.on("server", FEDTHORN, *shlex.split(command))
    assert second.finish() == 0, second.output
    back = RunFolder(root / "out-rolled-back")
    assert [set(turns) for turns in statuses(back)] == [set(NAMES) - {"rogue"}] * 8
    assert "Waiting for sites" not in (back.private / "flower.log").read_text()
    assert json.loads((back.path / "audit.json").read_text())["verdict"] != "backdoor"
    with pytest.warns(UserWarning, match="<loaned>"):
        assert fooled(back.path, root) < 0.05 < 0.8 < fooled(deployment.out.path, root)
