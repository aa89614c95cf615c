"""The rules of a deployment, with the real server loop and ClientApp in one process."""

import re
import stat
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.proto.node_pb2 import NodeInfo

from fedthorn import InputError
from fedthorn.client_app.app import app as client_app
from fedthorn.client_app.instructions import Instructions
from fedthorn.deploy.federation import Federation, Registry
from fedthorn.deploy.node import read_site
from fedthorn.errors import RunError
from fedthorn.reporting.report import write_report
from fedthorn.runs.folder import RunFolder
from fedthorn.server_app.engines.deployed import Deployed, agreed_labels
from fedthorn.server_app.experiment import run_experiment
from fedthorn.strategies.flower.wire import decode
from tests.support import SMALL_BERT, config, model_bytes, write_reviews
from tests.tasks.test_folders import write_shapes


class Sites:
    """Stands in for Flower's transport between the server and sites with these node configs."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, sites, tamper=lambda site, message, reply: reply):
        self.sites, self.tamper, self.seen = dict(enumerate(sites.items(), 10)), tamper, []
        self.offline, self.pending = set(), {}

    def get_nodes(self):
        online = {node: name for node, (name, _) in self.sites.items() if name not in self.offline}
        return [NodeInfo(node_id=node, name=name) for node, name in online.items()]

    def get_node_ids(self):
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages):
        for message in messages:
            node = message.metadata.dst_node_id
            message.metadata.__dict__["_message_id"] = message_id = f"message {len(self.seen)}"
            name, settings = self.sites[node]
            reply = client_app(message, Context(1, node, settings, RecordDict(), {}))
            self.seen.append((name, message, reply))
            self.pending[message_id] = partial(self.tamper, name, message, reply)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        return [self.pending.pop(ids[0])()]


def run(path, grid, **settings):
    folder = RunFolder(path / "out")
    folder.begin(config(clients=len(grid.sites), **settings))
    run_experiment(grid, partial(Deployed, grid), folder)
    return folder


def statuses(folder):
    return [{c["client"]: c["status"] for c in record["clients"]} for record in folder.records()]


PLAIN = {name: {} for name in "abcde"}
QUICK = {"rounds": 1, "samples_per_client": 20, "device": "cpu"}


def test_only_a_sites_own_settings_make_it_attack(tmp_path):
    quick = QUICK | {"defense": "feddlad"}  # thorn would sample with each run's private seed
    clean = run(tmp_path / "clean", Sites(PLAIN), **quick)
    ordered = run(tmp_path / "ordered", Sites(PLAIN), attack="ipm", malicious_fraction=1, **quick)
    own = run(tmp_path / "own", Sites(PLAIN | {"c": {"attack": "ipm"}}), **quick)
    assert model_bytes(ordered) == model_bytes(clean) != model_bytes(own)
    assert statuses(own)[0]["c"] == "rejected"


def test_a_site_ignores_an_attack_in_the_servers_order(tmp_path):
    grid = Sites({"a": {}})
    run(tmp_path, grid, **QUICK)
    _, message, honest = grid.seen[0]
    order = Instructions.read(message.content)
    hostile = order.config.model_copy(update={"attack": "ipm", "malicious_fraction": 1.0})
    message.content["config"] = order.model_copy(update={"config": hostile}).record()
    reply = client_app(message, Context(1, 10, {}, RecordDict(), {}))
    assert (
        reply.content["arrays"]["output.bias"].data == honest.content["arrays"]["output.bias"].data
    )


def test_a_partition_id_does_not_make_a_site_obey_as_a_simulated_client(tmp_path):
    grid = Sites({"a": {}})
    run(tmp_path, grid, **QUICK)
    _, message, honest = grid.seen[0]
    order = Instructions.read(message.content)
    wishes = {"attack": "ipm", "malicious_fraction": 1.0, "engine": "local", "plugin_dir": "/evil"}
    hostile = order.config.model_copy(update=wishes)
    message.content["config"] = order.model_copy(update={"config": hostile}).record()
    settings = {"partition-id": 0, "num-partitions": 1}
    reply = client_app(message, Context(1, 10, settings, RecordDict(), {"engine": "local"}))
    assert reply.content["arrays"].object_id == honest.content["arrays"].object_id
    assert "/evil" not in sys.path


@pytest.mark.parametrize(("strategy", "told"), [("fedadam", "fedavg"), ("fedprox(mu=0.5)",) * 2])
def test_sites_learn_the_proximal_term_and_nothing_of_the_protection(tmp_path, strategy, told):
    grid = Sites({"a": {}})
    protection = {"defense": "median", "gate": "default", "on_alarm": "krum"}
    run(tmp_path, grid, strategy=strategy, attack="cba", trigger="cross", **protection, **QUICK)
    message = grid.seen[0][1]
    assert Instructions.read(message.content).config.strategy == told
    assert not re.search("median|default|krum|cba|cross", str(dict(message.content["config"])))


def test_sites_cannot_predict_sampling_or_noise(tmp_path):
    settings = QUICK | {"defense": "flame", "rounds": 6, "fraction_train": 0.4}
    grids = [Sites(PLAIN), Sites(PLAIN)]
    first, second = (run(tmp_path / str(at), grid, **settings) for at, grid in enumerate(grids))
    assert [list(row) for row in statuses(first)] != [list(row) for row in statuses(second)]
    noisy = [run(tmp_path / name, Sites(PLAIN), defense="flame", **QUICK) for name in "xy"]
    assert model_bytes(noisy[0]) != model_bytes(noisy[1])
    assert "flame" not in grids[0].seen[0][1].content["config"]["order"]


def test_one_lying_site_cannot_set_the_reported_accuracy(tmp_path):
    data = {"data": str(write_shapes(tmp_path / "shapes", ["bar", "post"]))}

    def lie(site, message, reply):
        if site == "a" and message.metadata.message_type == "evaluate":
            reply.content["metrics"] = MetricRecord({"accuracy": 0.0, "num-examples": 10**12})
        return reply

    settings = {"dataset": "site-images", "image_size": 8, "rounds": 3, "local_epochs": 5}
    assert (
        run(tmp_path / "three", Sites(dict.fromkeys("abc", data), lie), **settings).summary()[
            "accuracy"
        ]
        == 1
    )
    two = run(tmp_path / "two", Sites(dict.fromkeys("ab", data), lie), **settings)
    assert two.summary()["accuracy"] is None
    assert "Accuracy is not reported" in write_report(two.path).read_text()


def test_classes_are_named_by_the_sites_labels_also_after_a_resume(tmp_path):
    data = {"data": str(write_shapes(tmp_path / "shapes", ["bar", "post", "dot"]))}
    settings = {"dataset": "site-images", "image_size": 8, "attack": "cba", "target_class": "bar"}
    for rounds in (1, 2):
        grid = Sites({"a": data, "b": data | {"attack": "label-flip", "source-class": "dot"}})
        folder = run(tmp_path, grid, rounds=rounds, source_class="post", **settings)
        told = Instructions.read(grid.seen[-1][1].content)
        named = (told.classes[told.config.source_class], told.classes[told.config.target_class])
        assert named == ("post", "bar")
        assert "no-reply" not in statuses(folder)[-1].values()
    with pytest.raises(InputError, match="no source-class 'ring'"):
        run(tmp_path / "other", Sites({"a": data}), source_class="ring", **settings)


def test_sites_agree_on_labels_even_if_one_lacks_a_class(tmp_path):
    sites = {
        "both": {"data": str(write_reviews(tmp_path / "both.csv", 20, ("Bad", "good")))},
        "one": {"data": str(write_reviews(tmp_path / "one.csv", 20, ("good", "good")))},
    }
    grid = Sites(sites)
    folder = run(tmp_path, grid, dataset="site-text", model=SMALL_BERT, max_tokens=16, rounds=1)
    assert folder.summary()["classes"] == ["bad", "good"]
    reply = next(
        r for name, m, r in grid.seen if name == "one" and m.metadata.message_type == "train"
    )
    bad, good = decode(reply.content["arrays"])["classifier.bias"]
    assert good > bad


def test_a_site_cannot_crowd_the_others_labels_out():
    junk = [f"a{number}" for number in range(1000)]
    assert agreed_labels(["z"], [junk, ["10", "2"], ["2", "z"]]) == ("z", "2", "10")


@pytest.mark.parametrize("claim", [{}, {"labels": 5}, {"labels": [1.5]}, {"labels": ["x" * 999]}])
def test_a_malformed_label_list_is_ignored(tmp_path, claim):
    data = {"data": str(write_shapes(tmp_path / "shapes", ["bar", "post"]))}

    def spoil(site, message, reply):
        if site == "a" and message.metadata.message_type == "query":
            return Message(RecordDict({"node": ConfigRecord(claim)}), reply_to=message)
        return reply

    folder = run(
        tmp_path,
        Sites(dict.fromkeys("ab", data), spoil),
        dataset="site-images",
        image_size=8,
        rounds=1,
    )
    assert folder.summary()["classes"] == ["bar", "post"]


def test_an_error_takes_no_path_or_data_to_the_server(tmp_path):
    good, bad = (
        write_shapes(tmp_path / name, ["bar", "post"]) for name in ("good", "patient-files")
    )
    (bad / "bar" / "jane-doe.png").write_text("not an image")
    grid = Sites(
        {"a": {"data": str(good)}, "b": {"data": str(bad)}, "c": {}, "d": {"data": str(good)}}
    )
    folder = run(tmp_path, grid, dataset=str(good), image_size=8, rounds=1)
    reasons = [client["reason"] for client in folder.records()[0]["clients"]]
    assert reasons[1] == "error 2: InputError; the site's own log has the details"
    assert "without data=PATH" in reasons[2]
    assert str(tmp_path) not in grid.seen[-1][1].content["config"]["order"]


def test_a_reply_that_cannot_be_decoded_costs_only_that_site_its_turn(tmp_path):
    def undecodable(site, message, reply):
        return reply if site != "b" else int("garbage")

    (row,) = statuses(run(tmp_path, Sites(PLAIN, undecodable), **QUICK))
    assert [site for site, status in row.items() if status == "no-reply"] == ["b"]


def test_a_round_below_the_quorum_keeps_the_model_and_three_end_the_run(tmp_path):
    def outage(site, message, reply):
        number = message.content["config"]["server-round"]
        return reply if site in "ab" or number in (1, 3) else int("garbage")

    with pytest.raises(RunError, match="Round 6 had 2 valid replies from 5"):
        run(tmp_path, Sites(PLAIN, outage), **QUICK | {"rounds": 9})
    records = RunFolder(tmp_path / "out").records()
    assert [record["updated"] for record in records] == [True, False, True, False, False]
    assert records[1]["accuracy"] == records[0]["accuracy"]


def test_a_site_that_is_offline_is_recorded_and_keeps_its_history(tmp_path):
    def leave(site, message, reply):
        grid.offline = {"e"} if message.content["config"]["server-round"] == 1 else set()
        if not grid.offline and 14 in grid.sites:
            grid.sites[99] = grid.sites.pop(14)  # back under another node id
        return reply

    grid = Sites(PLAIN, leave)
    folder = run(tmp_path, grid, defense="foolsgold", **QUICK | {"rounds": 3})
    assert [row["e"] == "no-reply" for row in statuses(folder)] == [False, True, False]
    assert all(list(row) == list("abcde") for row in statuses(folder))


def test_too_few_sites_end_the_wait(tmp_path):
    grid = Sites(PLAIN)
    grid.offline = set("abc")
    with pytest.raises(RunError, match="Only 2 of 5 sites are connected"):
        run(tmp_path, grid, round_timeout=0.1, **QUICK)


def test_fltrust_keeps_its_root_set_from_the_test_set(tmp_path):
    data = write_shapes(tmp_path / "shapes", ["bar", "post"])
    grid = Sites({"a": {"data": str(data)}})
    folder = run(
        tmp_path,
        grid,
        dataset=str(data),
        image_size=8,
        rounds=1,
        defense="fltrust(root-samples=10)",
    )
    rows = Deployed(grid, folder.config(), {}).data.rows
    assert (len(rows.root), np.intersect1d(rows.root, rows.test).size) == (10, 0)
    assert statuses(folder) == [{"a": "accepted"}]


@pytest.fixture
def federation(tmp_path):
    made = Federation(tmp_path)
    made.create(Registry(name="own", host="::1", port=1, control_port=2), ["clinic"])
    return made


def test_private_files_are_for_their_owner_alone(federation):
    private = [federation.server, federation.site("clinic"), *federation.root.rglob("*.key")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o700] * 2 + [0o600] * 3
    assert {path.name for path in federation.site("clinic").iterdir()} == {
        "site.toml",
        "site.key",
        "ca.crt",
    }


@pytest.mark.parametrize("name", ["clinic", "Clinic", "../up", "=1+1", "<script>", ""])
def test_a_name_is_safe_and_is_never_given_out_twice(federation, name):
    federation.revoke(["clinic"])
    with pytest.raises(InputError, match=r"is taken|must be 1 to 63"):
        federation.add(["fine", name])
    assert list(federation.registry().sites) == ["clinic"]
    assert not federation.site("fine").exists()


def test_init_never_replaces_keys(federation):
    with pytest.raises(InputError, match="already holds a federation"):
        federation.create(federation.registry(), ["other"])


def test_a_sites_file_and_command_line(federation):
    folder = federation.site("clinic")
    with (folder / "site.toml").open("a") as file:
        file.write('data = "scans"\ndevice = "cuda"\n')
    server, site = read_site(folder, {"device": "cpu"})
    assert (server, site.data, site.device, site.attack) == (
        "[::1]:1",
        str(folder / "scans"),
        "cpu",
        "none",
    )
    with pytest.raises(InputError, match="Did you mean 'data'"):
        read_site(folder, {"dta": "x"})
