"""The programs and commands in the tutorials and guides do what their pages say."""

import re
import runpy
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pandas
import pytest
import torch
from flwr.app import Context, RecordDict

from fedthorn.launch.plan import combinations
from fedthorn.launch.resolve import resolve
from fedthorn.runs.folder import RunFolder
from tests.support import ROOT, Grid, fedthorn, run_here

DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def output_of(command):
    program, *arguments = shlex.split(command)
    if program == "fedthorn":
        return fedthorn(*arguments)
    assert program == "python"
    return subprocess.check_output([sys.executable, *arguments], text=True)


def test_the_consortium_stops_finds_and_blames_its_attacker(tmp_path, monkeypatch):
    page = "tutorials/consortium.md"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "consortium.toml").write_text(*blocks(page, "toml"))
    commands = "".join(blocks(page, "sh")).splitlines()
    *_, audit, _, _, exported = map(output_of, commands)

    honest, poisoned, defended = (
        RunFolder(tmp_path / "runs" / name) for name in ("consortium", "poisoned", "defended")
    )
    statuses = [client["status"] for record in honest.records() for client in record["clients"]]
    assert statuses.count("accepted") >= 0.98 * len(statuses)
    assert honest.summary()["accuracy"] > 0.87
    assert poisoned.summary()["attack_success"] > 0.85
    assert defended.summary()["attack_success"] < 0.05
    assert "a backdoor to class readmitted, taught by client Children's" in audit
    answers = pandas.read_csv("answers.csv")
    assert list(answers) == ["patient_id", "label", "confidence", "overruled"]
    assert list(answers["label"]) == exported.split()


def test_the_flower_app_names_its_poisoned_site(tmp_path, monkeypatch, capsys):
    task, client, server = (tmp_path / f"{name}.py" for name in ("task", "client", "server"))
    programs = blocks("tutorials/flower-app.md", "python")
    for path, program in zip((task, client, server), programs, strict=True):
        path.write_text(program)
    monkeypatch.setitem(sys.modules, "task", SimpleNamespace(**runpy.run_path(task)))
    client_app, server_app = (runpy.run_path(path)["app"] for path in (client, server))

    def context(node, rounds=0):
        run_config = {"out": str(tmp_path / "run"), "rounds": rounds}
        return Context(1, node, {"partition-id": node - 100}, RecordDict(), run_config)

    grid = Grid(range(100, 108), lambda node, message: client_app(message, context(node)).content)
    torch.manual_seed(0)
    server_app(grid, context(1, rounds=5))
    assert capsys.readouterr().out.startswith("site-0 was rejected")
    server_app(grid, context(1, rounds=8))
    summary = RunFolder(tmp_path / "run").summary()
    assert (summary["rounds"], summary["knowledge"]) == (8, "reference")
    assert summary["accuracy"] > 0.9


def test_the_guides_plugins_work(tmp_path):
    path = tmp_path / "from_the_guide.py"
    path.write_text("\n".join(blocks("guides/extending.md", "python")))
    folder = run_here(
        tmp_path / "run",
        plugin_dir=str(tmp_path),
        attack=f"{path.stem}:SameLength",
        trigger=f"{path.stem}:TopRow",
        defense=f"{path.stem}:MaxNorm+{path.stem}:Agreeing",
        clients=5,
        samples_per_client=30,
        rounds=1,
    )
    assert folder.summary()["attack_success"] is not None
    assert all("median" in client["reason"] for client in folder.records()[0]["clients"])


def test_the_demo_without_a_checkout_is_the_demo():
    demo = combinations([str(ROOT / "examples/demo.toml")])
    page = (DOCS / "tutorials/flower-app.md").read_text()
    typed = re.search("fedthorn compare --audit (.*)", page)[1]
    assert list(map(resolve, combinations(typed.split()))) == list(map(resolve, demo))


@pytest.mark.parametrize("page", ["tutorials/flower-app.md", "guides/experiments.md"])
def test_a_users_own_simulation_sends_no_telemetry(page):
    (simulation,) = (block for block in blocks(page, "sh") if "flwr run " in block)
    assert simulation.startswith("export FLWR_TELEMETRY_ENABLED=0")
