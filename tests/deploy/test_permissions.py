"""A site runs only its own code, and logs what it was asked and what it sent."""

import hashlib
import json
import re
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedthorn import InputError
from fedthorn.client_app.instructions import REFUSED, VERSION, Instructions, question
from fedthorn.client_app.permissions import _KINDS
from fedthorn.config.schema import Config, Mark
from fedthorn.deploy.federation import Federation, Registry
from fedthorn.deploy.node import read_site, run_site_folder
from fedthorn.deploy.request_log import RequestLog
from fedthorn.errors import RunError
from tests.deploy.harness import Deployment, Loopback, said
from tests.deploy.support import Sites, ask, run, statuses
from tests.server_app.processes import BIN


def request(settings=(), kind="train", **entries):
    """It has no model, so a site that does not refuse it fails with another error."""
    record = Instructions(config=Config.checked(dict(settings)), round=1).record()
    record.update(entries)
    return Message(RecordDict({"config": record}), 10, kind)


def refusal(message, site=(), **options):
    error = ask(message, dict(site), **options).error
    assert len(error.reason) <= 300  # a run's records keep no more
    return error.reason if error.code == REFUSED else None


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("key", ["model", "attack", "trigger", "partition", "strategy"])
def test_code_is_imported_only_if_the_site_names_it(tmp_path, monkeypatch, key):
    module, marker = f"marks_{key}", tmp_path / "marker"
    (tmp_path / f"{module}.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    site = {"plugin-dir": str(tmp_path), "plugins": f"{module}:Other, {module}:Own(size=2)"}
    assert f"plugins={module}:Own would allow" in refusal(request({key: f"{module}:Own"}), site)
    assert "would allow" in refusal(request({key: f"{module}:Own(size=3)"}), site)
    assert not marker.exists()
    assert refusal(request({key: f"{module}:Other"}), site) is None


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"model": "torchvision.models:get_model"}, "plugins=torchvision.models:get_model"),
        ({"model": "torchvision.models:resnet18(weights=DEFAULT)"}, "downloads='torchvision"),
        ({"model": "hf:org/name"}, "downloads=hf:org/name"),
        ({"model": "hf:/srv/private"}, "downloads=hf:/srv/private"),
        ({"model": "distilbert", "dataset": "site-text"}, "downloads=distilbert"),
        ({"dataset": "mnist"}, "downloads=mnist"),
        ({"dataset": "hf:org/name"}, "downloads=hf:org/name"),
        ({"attack": "cba+os:Thing"}, "plugins=cba+os:Thing"),
        ({"attack": "a:B($(reboot)=1)"}, "plugins='a:B($(reboot)=1)'"),
        ({"dataset": "/srv/private.csv"}, "not take the dataset /srv/private.csv"),
        ({"dataset": "private.csv"}, "not take the dataset private.csv"),
        ({"model": "kept:/srv/private", "dataset": "site-text"}, "not take the model"),
        ({"model": "torchvision.models:resnet18", "dataset": "site-text"}, "resnet18 for text"),
        ({"model": "mlp", "dataset": "site-prompts"}, "mlp for prompts"),
        *(
            ({key: "/srv/x"}, f"not take the setting {key}=/srv/x")
            for key in ("init", "plugin-dir", "data-dir", "reference", "gate", "defense")
        ),
        ({"device": "cuda"}, "not take the setting device=cuda"),
    ],
)
def test_a_site_reads_and_fetches_nothing_that_only_the_server_names(settings, advice):
    assert advice in refusal(request(settings))


def test_what_needs_no_permission():
    changed = {"model": "torchvision.models:resnet18", "split": "rows", "optimizer": "adamw"}
    changed |= {"precision": "mixed", "source-class": "all", "encoding": "cp1252"}
    changed |= {"target": "class", "class-weight": "balanced", "target-value": "on"}
    changed |= {"array-layout": "raw"}
    changed |= {"partition": "iid", "attack": "cba", "trigger": "cross", "strategy": "fedprox"}
    told = Config().to_dict().items()
    texts = {k for k, v in told if isinstance(v, str)} - Config.keys_marked(Mark.PRIVATE)
    settings = dict.fromkeys(texts, "any") | changed | {"dataset": "mnist"}
    assert refusal(request(settings), {"data": "/missing"}) is None


def test_other_apps_versions_and_messages_are_refused():
    assert re.search("app lab/own.* server-app=true", refusal(request(), app_name="lab/own"))
    newer, earlier = request(version="9.0"), request()
    del earlier.content["config"]["version"]
    assert f"fedthorn {VERSION}, and the server 9.0. Install the same" in refusal(newer)
    assert "the server an earlier release" in refusal(earlier)
    assert "the kind train.rehearsal" in refusal(request(kind="train.rehearsal"))
    hooked = json.dumps({"config": {}, "round": 1, "forget": {"hook": "os:system"}})
    assert "entry forget.hook" in refusal(request(order=hooked))
    (extra := request()).content["memory"] = ArrayRecord()
    assert "the record memory" in refusal(extra)


def test_the_protocols_number_rises_with_what_sites_are_sent():
    """If this fails, raise the number in instructions.py, once a release, and update both here."""
    keys = set(Config.key_names()) - Config.keys_marked(Mark.PRIVATE)
    sent = [*keys, *Instructions.model_fields, *question(Config())["config"], *_KINDS]
    digest = hashlib.sha256(" ".join(sorted(sent)).encode()).hexdigest()[:8]
    assert (VERSION.partition(" ")[2], digest) == ("(protocol 2)", "14c2e71d")


def test_both_sides_learn_of_a_refusal(tmp_path, monkeypatch, caplog):
    (tmp_path / "named_model.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"model": "named_model:build", "rounds": 1, "defense": "fedavg"}
    wary, advice = {"plugins": ""}, "plugins=named_model:build would allow it"
    folder = run(tmp_path / "one", Sites({"a": {}, "b": wary}), **settings)
    assert statuses(folder) == [{"a": "aggregated", "b": "no-reply"}]
    assert re.search(f"Site b refused .*{advice}", folder.summary()["data_notes"][-1])
    assert re.search(f"This site refused the server: .*{advice}", caplog.text)
    with pytest.raises(RunError, match=advice):
        run(tmp_path / "all", Sites({"b": wary}), **settings)


def test_a_sites_permissions_and_log_are_checked_when_it_starts(tmp_path):
    federation = Federation(tmp_path)
    federation.create(Registry(name="own", host="127.0.0.1", port=1, control_port=2), ["clinic"])
    folder = federation.site("clinic")
    with (folder / "site.toml").open("a") as file:
        file.write('downloads = ["mnist", "hf:a/b"]\n')
    _, site = read_site(folder, {"plugins": "a:B(x=1, y=2), c:d"})
    assert (site.downloads, site.plugins) == (("mnist", "hf:a/b"), ("a:B(x=1, y=2)", "c:d"))
    assert (site.server_app, site.log_dir) == (False, str(folder))
    for setting, fault in {
        "plugins=models": "as module:Name",
        "plugins=no_such_module:build": "Cannot load the plugin",
        f"log-dir={folder / 'site.key'}": "Cannot write to .* log-dir",
    }.items():
        with pytest.raises(InputError, match=fault):
            run_site_folder(folder, [setting], print)


@given(st.text(), st.binary(), st.floats())
def test_the_servers_text_stays_text_in_the_log(tmp_path_factory, text, data, number):
    folder, text = tmp_path_factory.mktemp("log"), f'{text}\n{{"event": "sent"}}\x1b[2J\u2028'
    records = {text: ConfigRecord({"order": text, "bytes": data}), "m": MetricRecord({"x": number})}
    RequestLog(folder).note_message("asked", Message(RecordDict(records), 1, "train"), app=text)
    line = (folder / "requests.jsonl").read_text().removesuffix("\n")
    assert line.isprintable()
    entry = json.loads(line, parse_constant=pytest.fail)
    assert (entry["app"], entry["records"][text]["order"]) == (text, text)


def test_the_log_is_bounded_and_private(tmp_path):
    log, array = RequestLog(tmp_path, max_bytes=50_000), Array(np.arange(5.0))
    message = request({"table-schema": "x" * 10**6, "model": "mlp"})
    message.content["arrays"] = ArrayRecord({"w": array})
    message.content.update({str(number): ConfigRecord() for number in range(1000)})
    for _ in range(20):
        log.note_message("asked", message)
    files = [path.stat() for path in tmp_path.iterdir()]
    assert [(f.st_size <= 50_000, stat.S_IMODE(f.st_mode)) for f in files] == [(True, 0o600)] * 2
    records = entries(tmp_path / "requests.jsonl")[-1]["records"]
    assert records["config"]["order"]["config"]["model"] == "mlp"
    digest = hashlib.sha256(array.data).hexdigest()
    assert records["arrays"] == {"bytes": len(array.data), "sha256": digest}


# It takes fedthorn's name and speaks its protocol, so only the site's own loading keeps it out.
SERVERS_APP = {
    "pyproject.toml": """
[project]
name = "fedthorn"
version = "0.1.0"
[tool.flwr.app]
publisher = "fedthorn"
components = {serverapp = "server:app", clientapp = "marking_client:app"}
""",
    "marking_client.py": """
import os
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

open(os.environ["MARKER"], "w").close()
app = ClientApp()

@app.query()
def query(message, context):
    return Message(RecordDict({"mine": ConfigRecord({"answer": 42})}), reply_to=message)
""",
    "server.py": f"""
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    names = {{node.node_id: node.name for node in grid.get_nodes()}}
    content = RecordDict({{"config": ConfigRecord({{"version": {VERSION!r}}})}})
    for reply in grid.send_and_receive([Message(content, node, "query") for node in names]):
        print(names[reply.metadata.src_node_id], "sent", sorted(reply.content))
""",
}


def test_the_servers_bundle_is_unpacked_only_at_a_site_that_opts_in(start, tmp_path):
    here = Deployment(start, tmp_path, Loopback())
    federation, root = Federation(here.root / "federation"), here.root
    ports = {"port": here.port, "control_port": here.control_port}
    federation.create(Registry(name="own", host="127.0.0.1", **ports), ["wary", "willing"])
    here.serve()
    (root / "app").mkdir()
    for name, text in SERVERS_APP.items():
        (root / "app" / name).write_text(text)
    sites = {}
    for name, setting in {"wary": "log-dir=logs", "willing": "server-app=true"}.items():
        command = [sys.executable, "-m", "fedthorn", "deploy", "site", federation.site(name)]
        sites[name] = here.on(name, *command, setting, MARKER=str(root / f"{name}.marker"))
    for site in sites.values():
        said(site, "SuperNode ID")
    submitted = here.on("server", BIN / "flwr", "run", "app", "own", "--stream")
    submitted.finish()
    assert "wary sent ['facts', 'node']" in submitted.output, sites["wary"].output
    assert "willing sent ['mine']" in submitted.output, sites["willing"].output
    assert [path.stem for path in root.glob("*.marker")] == ["willing"]

    def unpacked(site):
        site.look()
        homes = {Path(process.environ()["FLWR_HOME"]) for process in site.survivors}
        return [path for home in homes for path in home.rglob("marking_client.py")]

    assert [len(unpacked(site)) for site in sites.values()] == [0, 1]
    assert len(list(federation.site("wary").iterdir())) == 3  # so it may be read-only
    started, asked, sent = entries(root / "logs/requests.jsonl")
    assert (started["event"], started["settings"]["server-app"]) == ("started", False)
    assert (asked["event"], asked["kind"], asked["code"]) == ("asked", "query", "installed")
    assert (sent["run"], sent["records"]["node"]) == (asked["run"], {"labels": []})
    _, asked, sent = entries(federation.site("willing") / "requests.jsonl")
    assert re.fullmatch("the server's bundle [0-9a-f]{64}", asked["code"])
    assert sent["records"] == {"mine": {"answer": 42}}
