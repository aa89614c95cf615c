"""A strategy with `out` writes the run folder of `fedthorn run`, whoever drives it."""

import logging
import re
import signal
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    Strategy,
)
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

from fedthorn import Defended, InputError, Thorn
from fedthorn.reporting.report import write_report
from fedthorn.runs.folder import RunFolder
from fedthorn.strategies.flower.wire import decode, encode
from tests.runs.own_app import STRATEGIES, sites, train, trained
from tests.support import ROOT, TINY, assert_same_model, fedthorn, network, run_here


def metrics_of(result):
    kinds = ("train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp")
    return {
        (kind, number, name): value
        for kind in kinds
        for number, record in getattr(result, kind).items()
        for name, value in record.items()
    }


def assert_same_result(actual, expected):
    assert_same_model(decode(actual.arrays), decode(expected.arrays))
    assert metrics_of(actual) == pytest.approx(metrics_of(expected))


def stored_in_private(out):
    return [file.name for file in (out / "private").rglob("*.safetensors") if load_file(file)]


def published(out):
    return load_file(out / "model.safetensors")


def test_start_logs_and_returns_what_flowers_own_does(caplog):
    caplog.set_level(logging.INFO, "flwr")
    results, logs = [], []
    for start in (Defended.start, Strategy.start):
        caplog.clear()
        arguments = sites(), encode(network()), 2, 60, ConfigRecord({"lr": 0.1}), None
        results.append(start(Thorn(seed=1), *arguments, lambda n, _: MetricRecord({"n": n})))
        logs.append([re.sub(r"\d+\.\d+", "", line) for line in caplog.messages])
    assert_same_result(*results)
    assert logs[0] == logs[1]


def test_the_folder_holds_the_apps_metrics_and_who_was_excluded(tmp_path):
    result, folder = train(Thorn(out=tmp_path)), RunFolder(tmp_path)
    summary, page = folder.summary(), (tmp_path / "report.html").read_text()
    assert (summary["status"], summary["rounds"], folder.damage()) == ("completed", 4, [])
    assert summary["accuracy"] == result.evaluate_metrics_clientapp[4]["eval_acc"]
    assert summary["server_metrics"] == dict(result.evaluate_metrics_serverapp[4])
    assert published(tmp_path).keys() == result.arrays.keys()
    assert all(np.array_equal(a, result.arrays[k].numpy()) for k, a in published(tmp_path).items())
    assert re.findall(r'<svg role="img" aria-label="(\w+)"', page) == [
        "loss",
        "eval_acc",
        "train_loss",
    ]
    assert "<td>site-0</td><td>4 of 4 times (rounds 1 to 4)</td><td>The defense" in page
    (tmp_path / "report.html").unlink()
    fedthorn("report", tmp_path)
    assert (tmp_path / "report.html").read_text() == page
    with pytest.raises(InputError, match="another Flower app"):
        fedthorn("run", "--out", tmp_path, "--resume")


def test_metrics_that_are_not_finite_or_not_numbers_are_no_harm(tmp_path):
    odd = MetricRecord({"loss": float("nan"), "accuracy": 87.0, "per-layer": [1.0, float("inf")]})
    for rounds in (1, 2):
        strategy = Thorn(out=tmp_path, resume=True)
        result = strategy.start(sites(), encode(network()), rounds, evaluate_fn=lambda *_: odd)
    assert np.isnan(result.evaluate_metrics_serverapp[1]["loss"])
    assert RunFolder(tmp_path).summary()["accuracy"] < 1


def test_a_killed_app_resumes_with_the_wrapped_strategys_state(tmp_path):
    command = [sys.executable, "-m", "tests.runs.own_app", "adam", tmp_path]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -signal.SIGKILL
    summary = RunFolder(tmp_path).summary()
    assert (summary["status"], summary["rounds"]) == ("interrupted", 2)
    asked = set()
    resumed = train(STRATEGIES["adam"](out=tmp_path, resume=True), first_node=900, before=asked.add)
    assert asked == {3, 4}
    assert_same_result(resumed, train(STRATEGIES["adam"](seed=1)))


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_run_in_parts_equals_a_whole_one(tmp_path, name, monkeypatch):
    monkeypatch.setattr("random.shuffle", lambda replies: None)
    whole, parts = STRATEGIES[name](seed=1), STRATEGIES[name](out=tmp_path, resume=True)
    train(STRATEGIES[name](out=tmp_path, seed=1), 2)
    assert_same_result(train(parts), train(whole))
    assert [r.clients for r in parts.reports] == [r.clients for r in whole.reports]
    again = STRATEGIES[name](out=tmp_path, resume=True)
    assert_same_result(train(again, before=pytest.fail), train(STRATEGIES[name](seed=1)))
    assert again.reports == parts.reports


@pytest.mark.parametrize(
    ("again", "message"),
    [
        (lambda out: train(Thorn(out=out)), "already holds a run"),
        (lambda out: train(Thorn(out=out, resume=True, limit=3)), "has defense=thorn"),
        (lambda out: train(Defended(FedAdam(), out=out, resume=True)), "cannot continue"),
        (lambda out: train(Thorn(out=out, resume=True), 1), "has 2 rounds, not 1"),
        (
            lambda out: Thorn(out=out, resume=True).start(sites(), encode({"w": np.ones(2)})),
            "another model",
        ),
    ],
)
def test_a_run_is_never_overwritten_or_continued_as_another(tmp_path, again, message):
    train(Thorn(out=tmp_path), 2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=message):
        again(tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize("named", [True, False])
def test_resuming_without_stable_names_is_said(tmp_path, caplog, named):
    train(Thorn(out=tmp_path), 1, named=named)
    train(Thorn(out=tmp_path, resume=True), 2, named=named, first_node=900)
    assert ("no stable names" in caplog.text) != named
    assert ("no stable names" in (tmp_path / "report.html").read_text()) != named


def test_an_error_in_the_app_is_recorded_and_raised(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(Thorn(out=tmp_path), before=lambda number: 1 / (3 - number))
    assert "failed after 2 rounds. ZeroDivisionError" in (tmp_path / "report.html").read_text()


def test_inside_a_privacy_wrapper_only_noised_arrays_are_stored(tmp_path):
    def private(**given):
        inner = Thorn(out=tmp_path, **given)
        return DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 1.0, 8)

    result, folder = train(private(), 2), RunFolder(tmp_path)
    assert (folder.summary()["status"], len(folder.records())) == ("completed", 2)
    assert "eval_acc" in (tmp_path / "report.html").read_text()
    assert_same_model(dict(folder.last_checkpoint().parts["model"]), decode(result.arrays))
    assert all(np.array_equal(a, result.arrays[k].numpy()) for k, a in published(tmp_path).items())
    assert stored_in_private(tmp_path) == ["start.safetensors"]
    with pytest.raises(InputError, match="cannot be resumed"):
        train(private(resume=True))


def test_a_slow_report_inside_a_wrapper_is_written_once_the_rounds_end(tmp_path, monkeypatch):
    monkeypatch.setattr("fedthorn.reporting.live.SHORT_RUN_BYTES", 0)
    monkeypatch.setattr("fedthorn.reporting.live.REPORT_SHARE", 1e-9)
    pages = set()

    def before(number):
        if number > 1:
            pages.add((tmp_path / "report.html").read_text())

    inner = Thorn(out=tmp_path)
    train(DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 1.0, 8), 4, before=before)
    for timer in threading.enumerate():
        if isinstance(timer, threading.Timer):
            timer.join()
    assert len(pages) == 1
    assert "in 4 rounds" in (tmp_path / "report.html").read_text()


def test_a_long_runs_report_needs_only_its_latest_reasons(tmp_path, monkeypatch):
    monkeypatch.setattr("fedthorn.reporting.run_page.MAX_CELLS", 20)
    train(Thorn(out=tmp_path), 5)
    page = (tmp_path / "report.html").read_text()
    monkeypatch.setattr("fedthorn.runs.records.WHOLE_VERDICTS", 20)
    records = RunFolder(tmp_path).records(brief=True)
    assert ["reason" in record["clients"][0] for record in records] == [False] * 2 + [True] * 3
    assert write_report(tmp_path).read_text() == page


class Site(ClientProxy):
    get_properties = get_parameters = reconnect = None

    def fit(self, ins, timeout, group_id):
        model = dict(zip("ab", parameters_to_ndarrays(ins.parameters), strict=True))
        arrays = ndarrays_to_parameters(list(trained(model, int(self.cid), group_id).values()))
        return FitRes(Status(Code.OK, ""), arrays, 10, {"client-name": f"site-{self.cid}"})

    def evaluate(self, ins, timeout, group_id):
        return EvaluateRes(Status(Code.OK, ""), 1 / group_id, 10, {})


def legacy_adam(**options):
    return legacy.FedAdam(
        initial_parameters=ndarrays_to_parameters([np.zeros((4, 3)), np.zeros(3)]),
        evaluate_fn=lambda _, arrays, config: (float(arrays[1].sum()), {"accuracy": 0.5}),
        **options,
    )


def serve(strategy, rounds):
    manager = SimpleClientManager()
    for number in range(6):
        manager.register(Site(str(number)))
    server = Server(client_manager=manager, strategy=strategy)
    server.set_max_workers(1)  # np.load is not always safe in threads on Python 3.11
    history, _ = server.fit(rounds, None)
    return history, parameters_to_ndarrays(server.parameters)


@pytest.mark.parametrize("evaluating", [1.0, 0.0])
def test_the_legacy_server_is_recorded_and_resumed(tmp_path, evaluating):
    def strategy(**given):
        return Defended(legacy_adam(fraction_evaluate=evaluating), seed=1, **given)

    serve(strategy(out=tmp_path), 2)
    history, model = serve(strategy(out=tmp_path, resume=True), 4)
    whole_history, whole = serve(strategy(), 4)
    np.testing.assert_array_equal(model[0], whole[0])
    np.testing.assert_array_equal(published(tmp_path)["0"], whole[0])
    assert history.losses_centralized == whole_history.losses_centralized
    records = RunFolder(tmp_path).records()
    assert [record["accuracy"] for record in records] == [0.5] * 4
    assert [record.get("evaluate_metrics") for record in records] == [
        pytest.approx({"loss": 1 / number}) if evaluating else None for number in (1, 2, 3, 4)
    ]


def test_inside_a_legacy_privacy_wrapper_too(tmp_path):
    def private(**given):
        start = ndarrays_to_parameters([np.zeros((4, 3)), np.zeros(3)])
        inner = Defended(legacy.FedAvg(initial_parameters=start), out=tmp_path, **given)
        return legacy.DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 1.0, 6)

    _, model = serve(private(), 2)
    np.testing.assert_array_equal(published(tmp_path)["0"], model[0])
    assert stored_in_private(tmp_path) == ["start.safetensors"]
    with pytest.raises(InputError, match="cannot be resumed"):
        serve(private(resume=True), 3)


def scalars(out, tag):
    """Read by TFRecord's layout: a length, its checksum, the event, and its checksum."""
    found = []
    for path in (out / "tensorboard").iterdir():
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return [value for _, value in sorted(found)]


def test_tensorboard_gets_each_round_once_whenever_it_is_switched_on(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for rounds in (1, 2, 3):
        result = train(Thorn(out=theirs, resume=True, tensorboard=rounds > 1), rounds)
        records = run_here(ours, rounds=rounds, tensorboard=rounds > 1, **TINY).records()
    losses = [result.evaluate_metrics_serverapp[number]["loss"] for number in (1, 2, 3)]
    assert scalars(theirs, "server_metrics/loss") == pytest.approx(losses)
    assert scalars(theirs, "clients/excluded")[-1] >= 1
    assert scalars(ours, "recalls/3") == pytest.approx([r["recalls"][3] for r in records])
