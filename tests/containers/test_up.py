"""The commands of the guide, with the Compose files as they are shipped."""

import os
from contextlib import ExitStack

from fedthorn import Status
from fedthorn.launch.processes import free_port
from fedthorn.runs.audits import read_audit
from fedthorn.runs.folder import RunFolder
from tests.containers.harness import inspect, network, project, statuses
from tests.tasks.tables.support import patients, saved


def test_a_fresh_clone_trains_leaves_the_poisoned_site_out_and_reports(clone, tmp_path):
    with project(clone) as stack:
        stack.compose("up", "--detach")
        stack.until_exit("run")
        stack.compose("cp", "run:/home/fedthorn/results", tmp_path)
        containers = [inspect(name) for name in stack.compose("ps", "--all", "--quiet").split()]
    folder = RunFolder(tmp_path / "results/run")
    assert statuses(folder.records(), "site-5").count("rejected") > 5
    for site in ("site-1", "site-2", "site-3", "site-4"):
        assert [Status(s).counted for s in statuses(folder.records(), site)] == [True] * 10
    assert folder.summary()["accuracy"] > 0.9
    assert "client site-5: rejected" in (folder.path / "report.html").read_text()
    assert all(entry["accuracy"] > 0.85 for entry in folder.summary()["sites"].values())
    assert read_audit(folder.path)["verdict"] != "backdoor"
    assert len(containers) == 10
    for container in containers:
        assert container["HostConfig"]["ReadonlyRootfs"]
        assert container["Config"]["User"] == "1000"
        assert container["RestartCount"] == 0, container["Name"]


def test_sites_in_projects_of_their_own_train_on_their_own_tables(clone, tmp_path):
    """They share no network or volume with the server, and reach only its published port."""
    names, root = ["clinic", "lab", "hospital"], tmp_path / "federation"
    user = os.getuid() or 4321  # whom the image does not know
    root.mkdir()
    os.chown(root, user, -1)
    with ExitStack() as stack:
        address, port = stack.enter_context(network())["IPAM"]["Config"][0]["Gateway"], free_port()
        where = {"FEDERATION": root, "USER": user, "LISTEN": address, "PORT": port}
        server = stack.enter_context(project(clone, "docker/server.yml", **where))
        init = ["fedthorn", "deploy", "init", ".", *names, "--host", address, "--port", port]
        server.compose("run", "--rm", "-T", "server", *init)
        server.compose("up", "--detach", "--wait")
        for seed, name in enumerate(names):
            folder = (root / "sites" / name).rename(tmp_path / name)
            saved(folder / "patients.csv", patients(300, seed))
            with (folder / "site.toml").open("a") as file:
                file.write('data = "patients.csv"\nlabel-column = "outcome"\n')
            site = stack.enter_context(project(clone, "docker/site.yml", SITE=folder, USER=user))
            site.compose("up", "--detach")
        run = "fedthorn run dataset=site-tables rounds=3 --superlink fedthorn --out runs/first"
        server.compose("exec", "-T", "server", *run.split())
    out = RunFolder(root / "runs/first")
    for name in names:
        assert [Status(s).counted for s in statuses(out.records(), name)] == [True] * 3
    assert out.summary()["auc"] > 0.8
    assert (out.path / "report.html").exists()
