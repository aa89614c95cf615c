"""The server's loop with the real ClientApp, in one process."""

import gc
import json
import os
import time
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from flwr.app import Error, Message, MetricRecord, RecordDict

from fedthorn import InputError
from fedthorn.errors import RunError
from fedthorn.reporting.report import write_report
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.resuming import check_usable
from fedthorn.server_app.site_evaluation import median_figures
from fedthorn.strategies.defenses import DEFENSES
from fedthorn.tasks.federated_data import prepare
from tests.support import await_round, config, model_bytes, run_here

SMALL = {"clients": 10, "fraction_train": 0.8, "samples_per_client": 30, "local_epochs": 1}


def without_times(records):
    return [{key: value for key, value in r.items() if "seconds" not in key} for r in records]


@pytest.mark.parametrize("defense", DEFENSES)
def test_every_defense_learns_digits_with_its_defaults(tmp_path, defense):
    small = {"clients": 8, "samples_per_client": 48, "partition": "iid", "local_epochs": 1}
    folder = run_here(tmp_path, defense=defense, rounds=8, evaluate_every=8, **small)
    assert folder.summary()["accuracy"] > 0.5


def test_a_seed_fixes_the_run_whatever_the_node_ids_and_reply_order(tmp_path):
    first, again, other = (
        run_here(tmp_path / str(at), attack="dba", rounds=3, seed=seed, device="cpu", **SMALL)
        for at, seed in enumerate((1, 1, 2))
    )
    assert without_times(first.records()) == without_times(again.records())
    assert model_bytes(first) == model_bytes(again) != model_bytes(other)


@pytest.mark.parametrize(
    "protection",
    [
        {"defense": "foolsgold"},
        {"defense": "flame"},
        {"defense": "fltrust"},
        {"defense": "bucketing+centered-clipping"},
        {"defense": "fldetector(warmup=2)"},
        {"defense": "indicator(warmup=1, decoys=80, epochs=2)"},
        {"defense": "snowball(warmup=1, initial-epochs=3, tuning-epochs=1)"},
        {"defense": "fedavg", "gate": "default", "on_alarm": "foolsgold", "attack": "label-flip"},
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, protection):
    settings = SMALL | protection | {"device": "cpu"}
    whole = run_here(tmp_path / "whole", rounds=4, **settings)
    run_here(tmp_path / "parts", rounds=2, **settings)
    parts = run_here(tmp_path / "parts", rounds=4, **settings)
    assert model_bytes(parts) == model_bytes(whole)
    assert [r["clients"] for r in parts.records()] == [r["clients"] for r in whole.records()]


def test_a_round_that_fails_spares_the_one_that_a_slow_disk_is_still_writing(tmp_path, monkeypatch):
    def fail_third(client, number, answer):
        if number == 3:
            raise RunError("The engine is gone.")
        return answer

    whole = run_here(tmp_path / "whole", rounds=2, device="cpu", **SMALL)
    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.02))
    with pytest.raises(RunError, match="engine is gone"):
        run_here(tmp_path / "cut", fail_third, rounds=4, device="cpu", **SMALL)
    cut = RunFolder(tmp_path / "cut")
    assert (cut.summary()["status"], cut.summary()["rounds"]) == ("failed", 2)
    assert model_bytes(cut) == model_bytes(whole)


def test_resume_refuses_other_settings(tmp_path):
    folder = run_here(tmp_path, rounds=2, **SMALL)
    for change, message in [({"seed": 1}, "has seed=0"), ({"rounds": 1}, "already has 2 rounds")]:
        with pytest.raises(InputError, match=message):
            check_usable(folder, config(**SMALL | {"rounds": 2} | change), resume=True)


@pytest.mark.parametrize("settings", [{}, SMALL, SMALL | {"defense": "fedavg"}], ids=str)
def test_divergence_fails_the_run_and_keeps_the_last_good_model(tmp_path, settings):
    with pytest.raises(RunError, match="diverged"):
        run_here(tmp_path, learning_rate=1e6, rounds=5, **settings)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    model = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert max(abs(array).max() for array in model.values()) < 100


def test_a_failing_client_costs_only_its_turn(tmp_path):
    def tamper(client, round_, content):
        return Error(2, "out of memory") if (client, round_) == (3, 1) else content

    records = run_here(tmp_path, tamper, clients=5, rounds=2).records()
    assert [record["clients"][3]["status"] == "no-reply" for record in records] == [True, False]


def test_a_run_never_succeeds_on_a_handful_of_replies(tmp_path):
    def tamper(client, round_, content):
        return content if round_ == 1 or client < 2 else None

    with pytest.raises(RunError, match="Round 2 had 2 valid replies from 5"):
        run_here(tmp_path, tamper, clients=5, rounds=3)


@pytest.mark.parametrize(("share", "defined"), [(0, False), (0.7, True)])
def test_recall_is_undefined_without_an_attacker_and_a_majority_still_runs(
    tmp_path, share, defined
):
    summary = run_here(
        tmp_path, attack="cba", malicious_fraction=share, rounds=1, **SMALL
    ).summary()
    assert (summary["detection_recall"] is not None) == defined


def test_nothing_of_a_rounds_size_is_kept_from_round_to_round(tmp_path):
    held = {}

    def measure(client, round_, content):
        if round_ in (6, 26) and round_ not in held:  # at the round's first reply
            await_round(tmp_path, round_ - 1)
            time.sleep(1)  # the writing thread lets go of its arrays only after that
            gc.collect()
            held[round_] = tracemalloc.get_traced_memory()[0]
        elif round_ == 4 and not tracemalloc.is_tracing():
            tracemalloc.start()
        return content

    try:
        folder = run_here(
            tmp_path,
            measure,
            clients=3,
            samples_per_client=8,
            test_samples=20,
            attack="ipm(epsilon=0.1)",
            rounds=26,
        )
    finally:
        tracemalloc.stop()
    assert held[26] - held[6] < 3 * len(model_bytes(folder))


def test_each_class_has_its_recall_in_the_records_and_the_summary(tmp_path):
    folder = run_here(tmp_path, rounds=2, source_class=3, **SMALL)
    last, labels = folder.records()[-1], prepare(folder.config()).test.labels
    assert folder.summary()["recalls"] == last["recalls"]
    assert last["recalls"][3] == last["class_recall"]
    weighted = np.average(last["recalls"], weights=np.bincount(labels))
    assert weighted == pytest.approx(last["accuracy"])


def test_sites_outvote_a_liar_on_each_recall():
    def reply(recalls):
        metrics = MetricRecord({"accuracy": 0.5, "recalls": recalls})
        return Message(RecordDict({"metrics": metrics}), 1, "evaluate")

    claims = [
        [0.8, 0.1, -1.0],
        [0.9, 0.2, 0.7],
        [0.0, 1.0, 0.7],
        [1.0],
        [float("nan"), 9.0, -1.0],
        0.3,
    ]
    assert median_figures(map(reply, claims), 3)["recalls"] == [0.8, 0.2, None]


def test_attackers_with_nothing_to_poison_are_named(tmp_path):
    settings = {"attack": "cba", "clients": 3, "samples_per_client": 2, "rounds": 1, "seed": 1}
    folder = run_here(tmp_path, **settings)
    (attacker,) = folder.summary()["attackers"]
    assert 0 not in prepare(folder.config()).share(int(attacker)).labels
    page = write_report(tmp_path).read_text()
    assert f"1 of 1 attackers ({attacker}) held no examples of the source class" in page


def test_a_clients_words_are_not_taken_for_divergence(tmp_path):
    with pytest.raises(RunError, match="NaN in my disk") as failure:
        run_here(tmp_path, lambda *_: Error(2, "NaN in my disk"), clients=3, rounds=1)
    assert "diverged" not in str(failure.value)


def test_two_accomplices_among_small_sites_are_stopped_without_a_reference(tmp_path):
    setting = {"clients": 8, "fraction_train": 1.0, "partition": "iid", "rounds": 10}
    setting |= {"attack": "cba", "malicious_fraction": 0.25, "reference": 0}
    judged, plain = (
        run_here(tmp_path / limit, defense=f"thorn(limit={limit})", **setting).summary()
        for limit in ("auto", "none")
    )
    assert judged["attack_success"] < 0.1 < 0.4 < plain["attack_success"]


@pytest.mark.xfail(
    strict=True, reason="among three sites, thorn spares one with an input to itself"
)
def test_a_backdoor_among_three_sites_is_stopped(tmp_path):
    setting = {"clients": 3, "partition": "iid", "rounds": 10, "malicious_fraction": 0.25}
    runs = [run_here(tmp_path / str(n), attack="cba", seed=n, **setting) for n in range(3)]
    successes = [run.summary()["attack_success"] for run in runs]
    assert np.median(successes) < 0.15
    assert max(successes) < 0.3
    assert [run.summary()["detection_precision"] for run in runs] == [1, 1, 1]
