"""Whole federations of real processes."""

import os
import re
import shlex
import shutil
import signal
import subprocess

import psutil
import pytest
import yaml
from huggingface_hub import snapshot_download

from fedthorn import Status
from fedthorn.deploy.federation import Federation
from fedthorn.runs.figures import headline
from fedthorn.runs.folder import RunFolder
from fedthorn.tasks.text.pretrained import repository
from tests.data.support import write_shapes
from tests.deploy.harness import Deployment, Loopback, said
from tests.inference.test_targets import TABLES, stays
from tests.server_app.processes import BIN
from tests.support import ROOT, write_reviews
from tests.tasks.tables.support import saved

WITH_OWN_MODEL = ("plugin-dir=.", "plugins=mine:build")
OWN_MODEL = """
from torch import nn

def build(input_shape, num_classes):
    channels, height, width = input_shape
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * height * width, num_classes))
"""


def test_the_commands_of_the_compose_file_run_a_federation(start, tmp_path):
    """Five sites over TLS, one of them poisoning, finish a run, and the record names that site."""
    here = Deployment(start, tmp_path, Loopback())
    values = {
        "HOST": "127.0.0.1",
        "PORT": here.port,
        "CONTROL_PORT": here.control_port,
        "ROUNDS": 6,
    }
    text = (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(
        re.sub(r"\$\{FEDTHORN_(\w+):-([^}]*)}", lambda m: str(values.get(m[1], m[2])), text)
    )["services"]

    def up(name):
        return here.on("container", *shlex.split(services[name]["command"]))

    def is_healthy(name):
        return here.on("container", *services[name]["healthcheck"]["test"][1:]).finish() == 0

    assert up("init").finish() == up("init").finish() == 0
    server = said(up("server"), "Ready for")
    assert is_healthy("server")
    assert not is_healthy("proxy")
    up("proxy").until(lambda: is_healthy("proxy"))
    assert server.output.splitlines()[-1].startswith("Ready for")  # health checks log nothing
    sites = [name for name in services if name.startswith("site-")]
    for site in sites:
        up(site)
    here.deploy("ping", "federation/sites/site-1")
    run = up("run")
    assert run.finish() == 0, run.output

    folder = RunFolder(here.root / "results/run")
    verdicts = {client["client"]: client["status"] for client in folder.records()[-1]["clients"]}
    assert list(verdicts) == sites
    assert verdicts["site-5"] == "rejected"
    every = (client for record in folder.records() for client in record["clients"])
    assert {client["client"] for client in every if client["status"] == "rejected"} == {"site-5"}
    assert set(verdicts.values()) <= {"accepted", "pardoned", "rejected"}
    assert "client site-5: rejected" in (folder.path / "report.html").read_text()
    assert up("run").finish() == 0


def test_no_service_that_can_fail_owns_the_network_of_another():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    (mode,) = {services[name]["network_mode"] for name in ("server", "proxy", "run")}
    owner = services[mode.removeprefix("service:")]
    assert owner["command"] == "sleep infinity"
    assert "proxy" in owner["networks"]["default"]["aliases"]


def test_docker_compose_accepts_the_files():
    compose = ["docker", "compose"]
    if not shutil.which("docker") or subprocess.run([*compose, "version"]).returncode:
        pytest.skip("Docker Compose 2 is not installed")
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"]
    services = yaml.safe_load(subprocess.check_output([*compose, *files, "config"], cwd=ROOT))[
        "services"
    ]
    assert [volume["source"] for volume in services["site-2"]["volumes"]] == ["site-2"]
    assert (
        services["site-2"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"]
        == "nvidia"
    )
    assert not any("ports" in service for service in services.values())


@pytest.mark.slow
def test_sites_train_and_evaluate_on_their_own_images_with_the_users_model(deployment):
    names = ["north", "south", "east", "west", "rogue"]
    deployment.init(*names)
    deployment.serve()
    (deployment.root / "mine.py").write_text(OWN_MODEL)
    for seed, name in enumerate(names):
        classes = ["bar", "post"] if name == "east" else ["bar", "post", "dot"]
        data = write_shapes(deployment.root / f"secret-{name}", classes, seed)
        deployment.site(
            name,
            f"data={data}",
            *WITH_OWN_MODEL,
            *(["attack=label-flip", "poison-rate=1"] * (name == "rogue")),
        )
    run = deployment.run(
        "dataset=site-images",
        "model=mine:build",
        "defense=feddlad",
        "image-size=8",
        "rounds=2",
        "local-epochs=5",
        "attack=label-flip",
        "malicious-fraction=1",
    )
    assert run.finish() == 0, run.output
    summary = deployment.out.summary()
    assert summary["classes"] == ["bar", "dot", "post"]
    assert summary["accuracy"] > 0.9
    assert deployment.statuses("rogue") == ["rejected"] * 2
    assert "no-reply" not in deployment.statuses("east")
    assert not [f for f in deployment.out.path.rglob("*.*") if b"secret-" in f.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("target", TABLES)
def test_sites_learn_a_number_or_labels(deployment, target):
    names = ["north", "south", "east"]
    deployment.init(*names)
    deployment.serve()
    columns = [f"{key.replace('_', '-')}={value}" for key, value in TABLES[target].items()]
    for seed, name in enumerate(names):
        data = saved(deployment.root / f"{name}.csv", stays(600, seed))
        deployment.site(name, f"data={data}", f"target={target}", *columns)
    run = deployment.run("dataset=site-tables", f"target={target}", "rounds=2")
    assert run.finish() == 0, run.output
    summary = deployment.out.summary()
    assert summary[headline(summary)] > 0.5
    assert "accuracy" not in run.output.lower()


@pytest.mark.slow
def test_a_site_that_hangs_or_dies_and_a_server_that_is_killed(deployment):
    deployment.init("a", "b", "c")
    server = deployment.serve()
    data = {n: write_shapes(deployment.root / f"{n}-data", ["bar", "post"], ord(n)) for n in "abc"}
    (deployment.root / "mine.py").write_text(OWN_MODEL)
    sites = {name: deployment.site(name, f"data={data[name]}", *WITH_OWN_MODEL) for name in "abc"}
    settings = [
        f"dataset={data['a']}",
        "model=mine:build",
        "image-size=8",
        "defense=foolsgold",
        "round-timeout=30",
    ]
    run, out = deployment.run(*settings, "rounds=500"), deployment.out
    run.until_round(out.path)

    def until_c(status):
        done = len(out.records())
        run.until(lambda: status(deployment.statuses("c")[done:]) or run.process.poll() is not None)
        assert run.process.poll() is None, run.output

    sites["c"].look()
    (node,) = set(sites["c"].named("flower-supernode")) - set(sites["c"].named("supervisor.py"))
    node.send_signal(signal.SIGSTOP)
    until_c(lambda seen: "no-reply" in seen)
    assert not out.records()[-1]["updated"]  # two replies cannot outvote an attacker
    assert out.records()[-1]["training_seconds"] < 35

    sites["c"].process.kill()
    sites["c"].until(lambda: not sites["c"].survivors)
    deployment.site("c", f"data={data['c']}", *WITH_OWN_MODEL)
    until_c(lambda seen: set(seen) - {"no-reply"})

    server.process.kill()
    assert run.finish() == 1
    assert re.search("SuperLink at .* stopped", run.output)
    before = out.records()
    saved = out.last_checkpoint()
    assert saved.round >= len(before) - 1
    deployment.serve()
    resumed = deployment.run(f"rounds={len(before) + 1}", "--resume")
    assert resumed.finish() == 0, resumed.output
    assert out.records()[: saved.round] == before[: saved.round]
    assert {client["status"] for client in out.records()[-1]["clients"]} <= {"accepted", "rejected"}
    latest = out.last_checkpoint()
    assert latest.memory["seed"] == saved.memory["seed"] != out.config().seed
    assert set(latest.parts["defense"]) >= {f"defense/rule/histories/{site}" for site in "abc"}


# Killed after the reply's header and its first chunks have reached the SuperLink.
DIES_IN_MID_UPLOAD = """
import os, signal, sys
if sys.argv[0].endswith("flower-supernode"):
    from flwr.supernode.fleet_http_client import FleetHttpClient
    push, calls = FleetHttpClient.PushObject, []
    def push_and_die(self, request):
        calls.append(push(self, request))
        if len(calls) > 2:
            open(os.environ["MARK"], "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return calls[-1]
    FleetHttpClient.PushObject = push_and_die
"""


@pytest.mark.slow
def test_a_site_killed_in_mid_upload_under_plain_flwr_run(deployment):
    deployment.init("a", "b")
    deployment.serve()
    faulty, mark = deployment.root / "faulty", deployment.root / "mark"
    faulty.mkdir()
    (faulty / "sitecustomize.py").write_text(DIES_IN_MID_UPLOAD)
    deployment.site("a")
    folder = Federation(deployment.root / "federation").site("b")
    path = os.pathsep.join([str(faulty), os.environ.get("PYTHONPATH", "")])
    deployment.on("b", BIN / "fedthorn", "deploy", "site", folder, PYTHONPATH=path, MARK=str(mark))
    settings = f'clients=2 rounds=1 round-timeout=60 out="{deployment.out.path}"'
    run = deployment.on(
        "server", BIN / "flwr", "run", ROOT, "fedthorn", "--stream", "--run-config", settings
    )
    run.finish()
    assert deployment.out.summary()["status"] == "completed", run.output
    assert mark.exists()
    assert Status(*deployment.statuses("a")).counted
    assert deployment.statuses("b") == ["no-reply"]
    assert re.search("was restarted|error 5", deployment.out.records()[0]["clients"][1]["reason"])


@pytest.mark.slow
def test_whole_distilbert_updates_pass_through_the_proxy(deployment):
    if psutil.virtual_memory().available < 12 << 30:
        pytest.skip("it needs 12 GB of free memory")
    # The sites' namespaces reach no hub, so the model must be in the cache.
    snapshot_download(repository("distilbert"), allow_patterns=["*.json", "*.txt", "*.safetensors"])
    deployment.init("a", "b", "c")
    deployment.serve()
    for count, name in enumerate("abc", 6):
        reviews = write_reviews(deployment.root / f"{name}.csv", count)
        deployment.site(name, f"data={reviews}", "downloads=distilbert")
    test_set = write_reviews(deployment.root / "test.csv", 8)
    run = deployment.run(f"dataset={test_set}", "model=distilbert", "max-tokens=16", "rounds=1")
    assert run.finish() == 0, run.output
    assert all(Status(*deployment.statuses(name)).counted for name in "abc")
    assert deployment.out.records()[0]["updated"]
    model = deployment.out.last_checkpoint().parts["model"]
    assert sum(array.size for array in model.values()) > 66_000_000
