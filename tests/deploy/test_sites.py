"""The rules of a deployment, with the real server loop and ClientApp in one process."""

import re
import shutil
import stat
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict

from fedthorn import InputError
from fedthorn.client_app.app import app as client_app
from fedthorn.client_app.instructions import Instructions
from fedthorn.data.targets.agreement import agreed_labels
from fedthorn.deploy.federation import FEDERATION_VARIABLE, Federation, Registry
from fedthorn.deploy.node import read_site
from fedthorn.deploy.status import describe
from fedthorn.errors import RunError
from fedthorn.reporting.report import write_report
from fedthorn.runs.folder import RunFolder
from fedthorn.server_app.engines.deployed.sites import Deployed
from fedthorn.strategies.flower.wire import decode
from tests.data.support import write_shapes
from tests.deploy.support import Sites, run, statuses
from tests.support import SMALL_BERT, model_bytes, write_reviews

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


def test_two_sites_with_a_thousand_labels_each_push_out_nobody(tmp_path):
    pets = {"data": str(write_shapes(tmp_path / "pets", ["bar", "post"]))}
    zoo = {"data": str(write_shapes(tmp_path / "zoo", ["bar", "post", "dot"]))}

    def pad(site, message, reply):
        if site in "ab" and message.metadata.message_type == "query":
            junk = [f"a{site}{number}" for number in range(998)]
            reply.content["node"] = ConfigRecord({"labels": [*junk, "bar", "post"]})
        return reply

    grid = Sites(dict.fromkeys("abcd", pets) | {"zoo": zoo}, pad)
    folder = run(tmp_path, grid, dataset="site-images", image_size=8, rounds=1)
    assert len(folder.summary()["classes"]) == 3 + 2 * 998
    assert "no-reply" not in statuses(folder)[0].values()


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


def test_a_site_cannot_shed_its_history_by_replying_in_another_name(tmp_path):
    def rename(site, message, reply):
        if site == "b":
            reply.metadata.__dict__["_src_node_id"] = 10
        return reply

    (row,) = statuses(run(tmp_path, Sites(PLAIN, rename), **QUICK))
    assert list(row) == list("abcde")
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


def test_a_third_site_that_is_restarting_is_waited_for(tmp_path, monkeypatch):
    def leave(site, message, reply):
        grid.offline = {"c"}
        return reply

    grid = Sites(dict.fromkeys("abc", PLAIN["a"]), leave)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: grid.offline.clear())
    monkeypatch.setattr("fedthorn.server_app.engines.deployed.sites.time", clock)
    folder = run(tmp_path, grid, defense="median", **QUICK | {"rounds": 2})
    assert [record["updated"] for record in folder.records()] == [True, True]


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
def hosting(tmp_path, monkeypatch):
    """The federation whose server runs the app."""
    made = Federation(tmp_path / "federation")
    made.create(Registry(name="own", host="localhost", port=1, control_port=2), list(PLAIN))
    monkeypatch.setenv(FEDERATION_VARIABLE, str(made.root))
    return made


def test_revoked_sites_do_not_count_in_mid_run_or_on_resuming(tmp_path, hosting):
    def revoke(site, message, reply):
        if site == "a" and message.content["config"]["server-round"] == 1:
            hosting.revoke(["c", "d", "e"])
            grid.offline = set("cd")  # the SuperLink has yet to cut off the third
        return reply

    grid = Sites(PLAIN, revoke)
    for rounds in (2, 3):
        folder = run(tmp_path, grid, **QUICK | {"rounds": rounds})
    assert ["".join(row) for row in statuses(folder)] == ["abcde", "ab", "ab"]
    assert all(record["updated"] for record in folder.records())
    assert "d was revoked." in (folder.path / "report.html").read_text()
    hosting.revoke(["a", "b"])
    with pytest.raises(RunError, match="Every site of this run has been revoked"):
        run(tmp_path, grid, **QUICK | {"rounds": 4})


def test_the_status_and_the_report_follow_a_run(tmp_path, hosting, monkeypatch):
    monkeypatch.setattr("fedthorn.reporting.live.REPORT_SHARE", float("inf"))
    report, seen = tmp_path / "out/report.html", []

    def status(running):
        states = dict.fromkeys(PLAIN, "online") | {"new": "registered"}
        return "\n".join(describe(hosting, states, lambda _: running))

    def watch(site, message, reply):
        number = message.content["config"]["server-round"]
        if site == "e" and number == 4 and message.metadata.message_type == "train":
            while "for e." not in status(True) or "3 rounds of 4" not in report.read_text():
                time.sleep(0.05)
            seen.extend([status(True), status(False)])
        if site == "c" and number > 1:
            return Message(Error(2, "disk\x1b[2J full"), reply_to=message)
        return reply

    assert status(True).startswith("No run has been started.\na: online\n")
    run(tmp_path, Sites(PLAIN, watch), defense="median", without="b", **QUICK | {"rounds": 4})
    going, stopped = seen
    assert re.search(r"out is in round 4 of 4. It has waited \d+ s for e.\n", going)
    assert "\na: online, aggregated in round 3\n" in going
    assert "c: online, no-reply in round 3: error 2: disk [2J full\n" in going
    assert "  Left out since round 2: 2 turns in a row, over " in going
    assert "b: online\n  Left out by the run's setting `without`\n" in going
    assert going.endswith("new: has not connected yet")
    assert "was stopped after 3 of 4 rounds" in stopped
    assert "has finished its 4 rounds" in status(False)
    assert "<dt>4 sites</dt><dd>a, c, d, e</dd>" in report.read_text()
    shutil.rmtree(tmp_path / "out")
    assert status(False).startswith("Cannot read the latest run")


def test_files_that_change_under_a_report_are_not_called_damaged(tmp_path):
    folder = run(tmp_path, Sites({"a": {}}), **QUICK)
    with folder.training():
        (folder.path / "model.safetensors").write_text("the next round's")
        assert "damaged" not in write_report(folder.path).read_text()
    assert "damaged" in write_report(folder.path).read_text()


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
